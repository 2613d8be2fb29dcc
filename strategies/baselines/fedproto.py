"""FedProto (Tan et al. 2022): sites share class prototypes, pull their features to them, predict by them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from strategies.baselines.local import FINAL_MODEL, Local, LocalClient
from strategies.relation_kd.distillation.descriptors import compute_class_means
from strategies.relation_kd.distillation.moments import replace_head
from strategies.relation_kd.distillation.shareable import select_shareable_windows
from strategies.relation_kd.withholding import warn_withheld_classes
from strategies.runtime.arrays import Arrays, require_shapes, shapes_of
from strategies.runtime.payloads import Reply, Request, Upload
from tasks.models.batch_inference import compute_features
from tasks.models.discriminant import LinearHead
from tasks.models.network import Network
from tasks.models.spec import ModelSpec
from tasks.training.loop import Batch, Loss

PROTOTYPES = "prototypes"
MEANS, MASK = f"{PROTOTYPES}/means", f"{PROTOTYPES}/held"  # each has shape (class_count, feature_count)
PROTOTYPE_WEIGHT = 1.0


def _expand_sensor_mask(network: Network, sensor_mask: Tensor) -> Tensor:
    """Repeats a mask of shape (window_count, sensor_count) to (window_count, feature_count)."""
    return sensor_mask.repeat_interleave(torch.tensor(network.widths, device=sensor_mask.device), dim=1)


class PrototypeClient(LocalClient):
    """Trains a local network towards the global prototypes, and uploads its class means."""

    def loss(self, network: Network, request: Request) -> Loss:
        means, mask = (torch.tensor(request.arrays[name], device=self.site.device) for name in (MEANS, MASK))

        def compute_loss(network: Network, batch: Batch) -> Tensor:
            features, present = network.encode(batch.samples)
            error = (
                (features - means[batch.labels]) * mask[batch.labels] * _expand_sensor_mask(network, present)
            )
            cross_entropy = functional.cross_entropy(network.head(features, present), batch.labels)
            return cross_entropy + PROTOTYPE_WEIGHT * error.square().mean()

        return compute_loss

    def train_local_network(self, network: Network, request: Request) -> Upload:
        window_count = self.train(network, request, self.loss(network, request))
        windows = select_shareable_windows(self.site)
        feature_mask = _expand_sensor_mask(network, windows.present.float())
        coverage = compute_class_means(feature_mask, windows.labels, self.class_count)
        means = compute_class_means(compute_features(network, windows), windows.labels, self.class_count)
        means = means / coverage.clamp(min=1e-9)
        return Upload({MEANS: means.cpu().numpy(), MASK: (coverage > 0).cpu().numpy()}, window_count)

    def finalize_network(self, network: Network, request: Request) -> Network:
        """Makes the nearest prototype a linear head: 2 f.p - |p|^2 ranks classes as the distance does."""
        means, masks = (torch.tensor(request.arrays[name]).split(network.widths, 1) for name in (MEANS, MASK))
        heads = [
            LinearHead(2 * mean.numpy(), -mean.square().sum(1).numpy(), mask[:, 0].numpy())
            if present
            else None
            for mean, mask, present in zip(means, masks, self.site.training.present.any(0), strict=True)
        ]
        return replace_head(network, heads)


class FedProto(Local):
    """Broadcasts the unweighted mean of the sites' class prototypes, and no weights."""

    client = PrototypeClient
    uploads = (PROTOTYPES, FINAL_MODEL)

    def build_initial_arrays(self) -> Arrays:
        shape = (len(self.task.classes), sum(self.untrained().widths))
        warn_withheld_classes(self.federation)
        return {MEANS: np.zeros(shape, np.float32), MASK: np.zeros(shape, bool)}

    def check(self, reply: Reply) -> None:
        require_shapes(reply.arrays, shapes_of(self.arrays))

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        site_counts = np.sum([reply.arrays[MASK] for reply in replies], 0)
        total = np.sum([reply.arrays[MEANS] * reply.arrays[MASK] for reply in replies], 0)
        return {MEANS: (total / np.maximum(site_counts, 1)).astype(np.float32), MASK: site_counts > 0}

    def get_final_spec(self) -> ModelSpec:
        return self.spec.replace(head="fitted")
