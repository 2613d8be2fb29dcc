"""A network: a branch for each sensor, whose features a head fuses."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tasks.models.chains import CnnBranch, DenseBranch
from tasks.models.comparison import Cnn2dBranch, MobileNetBranch
from tasks.models.custom import CustomBranch
from tasks.models.heads import FittedHead, LearnedHead
from tasks.models.lt import LtBranch, SmallLtBranch
from tasks.models.spec import ModelSpec
from tasks.models.transforms import compute_tensor_fingerprints
from tasks.models.uniformer import UniFormerBranch

type Arrays = dict[str, NDArray[Any]]

BRANCHES: dict[str, Callable[[ModelSpec, tuple[int, ...]], nn.Module]] = {
    "spectral": DenseBranch,
    "symptoms": DenseBranch,
    "cnn": CnnBranch,
    "lt": LtBranch,
    "lt-small": SmallLtBranch,
    "cnn-2d": Cnn2dBranch,
    "mobilenet-v3": MobileNetBranch,
    "uniformer": UniFormerBranch,
}
_GLOBAL_GENERATOR_LOCK = threading.RLock()


@contextmanager
def seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Locks torch's global generators, seeded, and then restores them. Initialisers and dropout use them."""
    gpus = [device] if device.type == "cuda" else []
    with _GLOBAL_GENERATOR_LOCK, torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


class Network(nn.Module):
    """Maps standardised (windows, sensors, samples) to logits. An absent sensor is all zeros."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        branch = BRANCHES.get(spec.model, CustomBranch)
        self.branches = nn.ModuleList(branch(spec, widths) for widths in spec.widths)
        self.widths = [cast(int, branch.width) for branch in self.branches]
        self._cache: tuple[Tensor, int, Tensor] | None = None  # samples, their version, their fingerprints
        hidden = spec.hidden if spec.head == "hidden" else None
        self.head = (
            FittedHead(self.widths, spec.classes)
            if spec.head == "fitted"
            else LearnedHead(sum(self.widths), hidden, spec.classes)
        )

    def cache_fingerprints(self, samples: Tensor, fingerprints: Tensor) -> None:
        """Caches the `fingerprints` of the tensor `samples`, until that tensor is modified in place."""
        self._cache = samples, samples._version, fingerprints

    def _get_branch_inputs(self, samples: Tensor) -> Tensor:
        if self.spec.model != "spectral":
            return samples
        if self._cache and self._cache[0] is samples and self._cache[1] == samples._version:
            return self._cache[2]
        return compute_tensor_fingerprints(samples, self.spec.bands)

    def encode(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the features, (windows, sum(widths)), and the presence mask, (windows, sensors).

        An absent sensor's features are zero.
        """
        if self.training and len(samples) == 1:  # BatchNorm can't train on a single row
            features, present = self.encode(samples.expand(2, -1, -1))
            return features[:1], present[:1]
        inputs = self._get_branch_inputs(samples)
        if len(self.branches) == 1:
            return self.branches[0](inputs[:, 0]), samples.new_ones(samples.shape[0], 1)
        present = (samples.amax(-1) > 0).to(samples.dtype)
        parts = [self._encode_sensor(i, inputs[:, i], present[:, i]) for i in range(len(self.branches))]
        return torch.cat(parts, 1), present

    def _encode_sensor(self, sensor: int, samples: Tensor, present: Tensor) -> Tensor:
        if not self.training:
            return cast(Tensor, self.branches[sensor](samples) * present[:, None])
        # An absent sensor's zeros must stay out of the batch statistics.
        rows = present.nonzero()[:, 0]
        features = samples.new_zeros(len(samples), self.widths[sensor])
        if len(rows) < 2:
            return features
        return features.index_copy(0, rows, self.branches[sensor](samples[rows]).to(features.dtype))

    def forward(self, samples: Tensor) -> Tensor:
        return cast(Tensor, self.head(*self.encode(samples)))

    @property
    def uses_global_generator(self) -> bool:
        """Whether a forward pass draws from torch's global generator, as dropout does."""
        return any(isinstance(branch, CustomBranch) and branch.is_random for branch in self.branches)

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Returns the parameters and float buffers by name. BatchNorm's step counter is left out."""
        return {name: value for name, value in self.state_dict().items() if value.is_floating_point()}

    @property
    def parameter_count(self) -> int:
        """The number of values in `get_state_tensors`."""
        return sum(value.numel() for value in self.get_state_tensors().values())

    def to_arrays(self) -> Arrays:
        """Returns C-ordered NumPy copies of `get_state_tensors`."""
        tensors = self.get_state_tensors()
        return {name: np.array(value.cpu().numpy(), order="C") for name, value in tensors.items()}

    def load(self, arrays: Mapping[str, NDArray[Any]], *, allow_missing: bool = False) -> Network:
        """Copies `arrays` into the network. A missing name raises KeyError, unless `allow_missing`."""
        for name, value in self.get_state_tensors().items():
            if name in arrays or not allow_missing:
                value.copy_(torch.tensor(arrays[name]).view_as(value))
                if name.endswith("running_var"):  # a server optimiser or compression may overshoot zero
                    value.clamp_(min=0)
        return self


def build_network(spec: ModelSpec, device: torch.device, seed: int = 0) -> Network:
    """Builds a network with weights drawn from the seed, in eval mode."""
    with seed_global_generators(seed, device):
        network = Network(spec).to(device).eval()
    if spec.model not in BRANCHES:  # a user's network may rely on the contiguous layout, through `view`
        return network
    return network.to(memory_format=torch.channels_last)
