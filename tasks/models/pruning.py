"""Unstructured pruning. Masks zero weights, but don't make a stored model any smaller."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tasks.models.network import Network


def get_prunable_weights(network: Network) -> dict[str, Tensor]:
    """Returns the weight matrices and kernels by name, without biases and normalisation."""
    return {name: weight for name, weight in network.named_parameters() if weight.dim() > 1}


def build_top_masks(scores: Mapping[str, Tensor], fraction: float) -> dict[str, Tensor]:
    """Returns boolean masks that keep the `fraction` of weights with the highest scores, over all layers."""
    flat = torch.cat([score.flatten() for score in scores.values()])
    flat_mask = torch.zeros_like(flat, dtype=torch.bool)
    flat_mask[flat.argsort(descending=True, stable=True)[: round(fraction * len(flat))]] = True
    masks = flat_mask.split([score.numel() for score in scores.values()])
    return {name: mask.view(scores[name].shape) for name, mask in zip(scores, masks, strict=True)}


@torch.no_grad()
def apply_masks(network: Network, masks: Mapping[str, Tensor]) -> None:
    """Zeroes, in place, each weight whose mask is False."""
    for name, mask in masks.items():
        network.get_parameter(name).mul_(mask)
