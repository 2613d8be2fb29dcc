"""The first paper's "FedSlim", read as network slimming (Liu et al. 2017) inside FedAvg.

Sites put an L1 penalty on BatchNorm scales. Halfway, the server removes the channels with the smallest
scales, and the remaining rounds fine-tune the smaller network.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from strategies.baselines.fedavg import FedAvg
from strategies.baselines.settings import FedSlimmingSettings
from strategies.client import SiteClient
from strategies.runtime.arrays import WEIGHTS, Arrays, add_prefix
from strategies.runtime.payloads import Reply, Request
from tasks.errors import FedslimError
from tasks.models import slimming
from tasks.models.network import Network
from tasks.models.spec import SLIMMABLE_MODELS
from tasks.training.loop import Batch, Loss, compute_cross_entropy

SCALE_PENALTY = 1e-4
MIN_CHANNELS = 4  # in each block


def get_batch_norm_scales(network: Network) -> list[Tensor]:
    """Returns the absolute BatchNorm scales of each block, each of shape (channel_count,)."""
    return [block.norm.get_parameter("weight").abs() for block in slimming.get_blocks(network)]


def compute_sparse_loss(network: Network, batch: Batch) -> Tensor:
    """Returns the cross-entropy plus the L1 penalty on the BatchNorm scales."""
    cross_entropy = compute_cross_entropy(network, batch)
    return cross_entropy + SCALE_PENALTY * torch.cat(get_batch_norm_scales(network)).sum()


class SparseScalesClient(SiteClient):
    """Penalises the BatchNorm scales until the server has removed channels."""

    settings: FedSlimmingSettings

    def loss(self, network: Network, request: Request) -> Loss:
        is_slimmed = request.round > self.settings.compression_rounds
        return compute_cross_entropy if is_slimmed else compute_sparse_loss


class FedSlimming(FedAvg):
    """FedAvg that keeps `size-ratio` of the channels, or `max-parameters`, after half of the rounds."""

    Settings = FedSlimmingSettings
    settings: FedSlimmingSettings
    client = SparseScalesClient

    def prepare(self) -> None:
        if self.settings.model not in SLIMMABLE_MODELS:
            raise FedslimError(
                f"fed-slimming can't remove channels from {self.settings.model}, which is no plain "
                f"chain of blocks. Use {' or '.join(SLIMMABLE_MODELS)}."
            )
        channels = [torch.arange(MIN_CHANNELS)] * sum(map(len, self.spec.widths))
        size = slimming.count_spec_parameters(slimming.build_slimmed_spec(self.spec, channels))
        if (budget := self.settings.max_parameters) and size > budget:
            raise FedslimError(f"max-parameters={budget} is too small: fed-slimming needs at least {size:,}.")

    def can_stop_early(self, server_round: int) -> bool:
        return server_round > self.settings.compression_rounds

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        weights = super().aggregate(server_round, replies)
        if server_round != self.settings.compression_rounds:
            return weights
        network = self.network(weights)
        scales = [scale.detach() for scale in get_batch_norm_scales(network)]
        if budget := self.settings.max_parameters:
            threshold = slimming.find_min_threshold(self.spec, scales, budget, MIN_CHANNELS)
        else:
            threshold = float(torch.cat(scales).quantile(1 - self.settings.size_ratio))
        slimmed = slimming.prune_channels(network, slimming.select_channels(scales, threshold, MIN_CHANNELS))
        self.spec = slimmed.spec
        return add_prefix(WEIGHTS, slimmed.to_arrays())
