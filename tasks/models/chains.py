"""The branches that can be slimmed: chains of blocks whose channels can be gated and removed."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from tasks.features.fingerprint import ENVELOPE_BIN_COUNT, count_fingerprint_features
from tasks.models.spec import CNN_STRIDE, ModelSpec
from tasks.models.transforms import average_pool

INITIAL_GATE_LOGIT = 0.5  # a gate starts a little above the retention threshold, at sigmoid(0.5) = 0.62


class Block(nn.Module):
    """A linear map, BatchNorm, pooling, ReLU and, in a student, the gate of Eq. 13."""

    def __init__(self, linear: nn.Linear | nn.Conv2d, gated: bool, pooled: bool = False) -> None:
        super().__init__()
        width = len(linear.weight)
        self.linear = linear
        self.norm = nn.BatchNorm1d(width) if isinstance(linear, nn.Linear) else nn.BatchNorm2d(width)
        self.pooled = pooled
        self.gate = nn.Parameter(torch.full((width,), INITIAL_GATE_LOGIT)) if gated else None

    def forward(self, inputs: Tensor) -> Tensor:
        scale, shift = self.compute_scale_and_shift()
        mean, variance = self.norm.running_mean, self.norm.running_var
        outputs = functional.batch_norm(self.linear(inputs), mean, variance, scale, shift, self.training)
        if self.pooled:  # pooling first gives the same result, and halves the ReLU's work
            outputs = functional.max_pool2d(outputs, (1, 2))
        return outputs.relu_()

    def compute_scale_and_shift(self) -> tuple[Tensor, Tensor]:
        """Returns BatchNorm's weight and bias times the gate, which commutes with ReLU and pooling."""
        if self.gate is None:
            return self.norm.weight, self.norm.bias
        gate = self.gate.sigmoid()
        return self.norm.weight * gate, self.norm.bias * gate


class Chain(nn.Module):
    """A sequence of blocks. Its `width` features are `fixed_width` inputs, then the last block's channels."""

    def __init__(self, blocks: list[Block], fixed_width: int = 0) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*blocks)
        self.fixed_width = fixed_width
        self.width = fixed_width + (len(blocks[-1].linear.weight) if blocks else 0)


class CnnBranch(Chain):
    """Three Conv-BN-ReLU-Pool blocks, as height-one images: channels-last Conv2d is the fastest on a CPU."""

    STRIDE, FIRST_KERNEL = CNN_STRIDE, 64

    def __init__(self, spec: ModelSpec, widths: tuple[int, ...]) -> None:
        # A stride of 8 over samples is a stride of 1 over groups of 8, read as channels.
        in_channels = (self.STRIDE, *widths)
        kernels = (self.FIRST_KERNEL // self.STRIDE, 5, 3)
        blocks = []
        for depth, kernel in enumerate(kernels):
            padding = (0, kernel // 2 if depth else 0)
            conv = nn.Conv2d(in_channels[depth], widths[depth], (1, kernel), padding=padding, bias=False)
            blocks.append(Block(conv, spec.gated, pooled=depth < 2))
        super().__init__(blocks)

    def forward(self, samples: Tensor) -> Tensor:
        margin = (self.FIRST_KERNEL - self.STRIDE) // 2
        padded = functional.pad(samples, (margin, margin + -samples.shape[-1] % self.STRIDE))
        groups = padded.reshape(-1, 1, padded.shape[-1] // self.STRIDE, self.STRIDE).permute(0, 3, 1, 2)
        return average_pool(self.blocks(groups))


class DenseBranch(Chain):
    """Fully connected blocks on fixed features: a window's fingerprint, or a frame's symptoms.

    It maps (rows, fixed_width) to (rows, width), and its output starts with its input.
    """

    def __init__(self, spec: ModelSpec, widths: tuple[int, ...]) -> None:
        is_spectral = spec.model == "spectral"
        input_width = count_fingerprint_features(spec.bands) if is_spectral else spec.window
        sizes = pairwise((input_width, *widths))
        super().__init__([Block(nn.Linear(*size, bias=False), spec.gated) for size in sizes], input_width)
        # The number of leading features that neither shift with the speed nor are learned.
        self.speed_invariant_count = input_width - ENVELOPE_BIN_COUNT if is_spectral else 0

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([inputs, self.blocks(inputs)], 1) if len(self.blocks) else inputs
