"""PruneFL (Jiang et al. 2022): masked FedAvg, whose masks are reselected from summed squared gradients."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from strategies.baselines.fedavg import FedAvg
from strategies.baselines.settings import FedPruningSettings
from strategies.client import SiteClient
from strategies.runtime.arrays import WEIGHTS, Arrays, add_prefix, require_shapes, select_prefix, shapes_of
from strategies.runtime.payloads import Reply, Request, Upload
from tasks.models.pruning import apply_masks, build_top_masks, get_prunable_weights

MASKS, IMPORTANCE = "masks", "importance"
FIXED_FRACTION = 0.7  # of the unmasked weights, kept by magnitude; the remainder is selected by importance


def _to_tensors(arrays: Arrays, device: torch.device | None = None) -> dict[str, Tensor]:
    return {name: torch.tensor(value, device=device) for name, value in arrays.items()}


def choose_masks(weights: Arrays, importance: Arrays, density: float) -> Arrays:
    """Returns a boolean mask for each array in `importance`. Together they keep the fraction `density`."""
    magnitudes = _to_tensors({name: np.abs(weights[name]) for name in importance})
    fixed = build_top_masks(magnitudes, FIXED_FRACTION * density)
    scores = {name: torch.tensor(importance[name]).masked_fill(fixed[name], torch.inf) for name in importance}
    return {name: mask.numpy() for name, mask in build_top_masks(scores, density).items()}


def _accumulate_square(total: Tensor, gradient: Tensor) -> None:
    total.addcmul_(gradient, gradient)


class MaskedClient(SiteClient):
    """Uploads the unmasked weights and, while the masks change, each weight's mean squared gradient."""

    settings: FedPruningSettings

    def on_train(self, request: Request) -> Upload:
        network, masks = self.network(request), select_prefix(MASKS, request.arrays)
        confusion, mask_tensors = self.validate(network), _to_tensors(masks, self.site.device)
        totals = {}
        if request.round <= self.settings.compression_rounds:
            # Pruned weights have gradients too, and may regrow.
            for name, weight in get_prunable_weights(network).items():
                totals[name] = torch.zeros_like(weight)
                weight.register_hook(partial(_accumulate_square, totals[name]))
        window_count = self.train(network, request, after_step=lambda: apply_masks(network, mask_tensors))
        weights = network.to_arrays()
        weights |= {name: weights[name][mask] for name, mask in masks.items()}
        importance = {
            name: np.ascontiguousarray(totals[name].cpu().numpy() / window_count) for name in totals
        }
        arrays = add_prefix(WEIGHTS, weights) | add_prefix(IMPORTANCE, importance)
        return Upload(arrays, window_count, confusion)


class FedPruning(FedAvg):
    """FedAvg with masks whose density falls geometrically to `size-ratio` in the first half of the rounds."""

    Settings = FedPruningSettings
    settings: FedPruningSettings
    client = MaskedClient
    uploads = (WEIGHTS, IMPORTANCE)

    def build_initial_arrays(self) -> Arrays:
        prunable = get_prunable_weights(self.untrained())
        masks = {name: np.ones(weight.shape, bool) for name, weight in prunable.items()}
        return super().build_initial_arrays() | add_prefix(MASKS, masks)

    def check(self, reply: Reply) -> None:
        masks = select_prefix(MASKS, self.arrays)
        weights = select_prefix(WEIGHTS, self.arrays) | {name: mask[mask] for name, mask in masks.items()}
        importance = masks if self.rounds_done < self.settings.compression_rounds else {}
        expected = add_prefix(WEIGHTS, weights) | add_prefix(IMPORTANCE, importance)
        require_shapes(reply.arrays, shapes_of(expected))

    def can_stop_early(self, server_round: int) -> bool:
        return server_round > self.settings.compression_rounds

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        masks, weights = select_prefix(MASKS, self.arrays), select_prefix(WEIGHTS, self.mean_of(replies))
        for name, mask in masks.items():
            dense = np.zeros(mask.shape, np.float32)
            dense[mask] = weights[name]
            weights[name] = dense
        weights = select_prefix(WEIGHTS, self.calibrated(add_prefix(WEIGHTS, weights), server_round))
        if server_round <= self.settings.compression_rounds:
            importance = self.mean_of(replies, [select_prefix(IMPORTANCE, reply.arrays) for reply in replies])
            density = self.settings.size_ratio ** (server_round / self.settings.compression_rounds)
            masks = choose_masks(weights, select_prefix(WEIGHTS, importance), density)
        weights |= {name: weights[name] * mask for name, mask in masks.items()}
        return add_prefix(WEIGHTS, weights) | add_prefix(MASKS, masks)
