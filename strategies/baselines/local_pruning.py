"""The first paper's "Pruning": each site alone, with its smallest weights zeroed from halfway on."""

import torch

from strategies.baselines.local import Local, LocalClient
from strategies.runtime.payloads import Request, Upload
from strategies.settings import CompressionSettings
from tasks.models.network import Network
from tasks.models.pruning import apply_masks, build_top_masks, get_prunable_weights


class PruningClient(LocalClient):
    """Keeps the largest `size-ratio` of the weights in the second half of the rounds."""

    settings: CompressionSettings

    def train_local_network(self, network: Network, request: Request) -> Upload:
        if request.round <= self.settings.rounds // 2:
            return super().train_local_network(network, request)
        # Weights that are already zero stay the smallest, so the masks need not be stored.
        with torch.no_grad():
            magnitudes = {name: weight.abs() for name, weight in get_prunable_weights(network).items()}
        masks = build_top_masks(magnitudes, self.settings.size_ratio)
        apply_masks(network, masks)
        window_count = self.train(network, request, after_step=lambda: apply_masks(network, masks))
        return Upload(trained_windows=window_count)


class LocalPruning(Local):
    """`Local` with magnitude pruning at each site."""

    Settings = CompressionSettings
    settings: CompressionSettings
    client = PruningClient

    def can_stop_early(self, server_round: int) -> bool:
        return server_round > self.settings.rounds // 2
