"""Structured pruning: selects the channels that fit a size budget, and builds the smaller network."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from itertools import islice
from typing import cast

import torch
from torch import Tensor, nn

from tasks.models.chains import Block, Chain
from tasks.models.network import Network, build_network
from tasks.models.spec import ModelSpec


def get_blocks(network: nn.Module) -> list[Block]:
    """Returns the blocks of a network or a branch, in the order of sensor and then depth."""
    return [module for module in network.modules() if isinstance(module, Block)]


def compute_gates(network: Network) -> list[Tensor]:
    """Returns the gate values m of Eq. 13, as one tensor of (channels,) for each gated block."""
    return [block.gate.sigmoid() for block in get_blocks(network) if block.gate is not None]


@cache
def count_spec_parameters(spec: ModelSpec) -> int:
    """Returns the `parameter_count` of a network of `spec`."""
    return build_network(spec, torch.device("cpu")).parameter_count


def build_slimmed_spec(spec: ModelSpec, channels: Sequence[Tensor]) -> ModelSpec:
    """Returns the ungated spec whose blocks have only `channels`, one tensor of indices for each block."""
    counts = map(len, channels)
    widths = tuple(tuple(islice(counts, len(branch_widths))) for branch_widths in spec.widths)
    return spec.replace(widths=widths, gated=False)


def select_channels(scores: Sequence[Tensor], threshold: float, min_count: int = 1) -> list[Tensor]:
    """Returns each block's sorted indices with score >= `threshold` (Eq. 15), and at least `min_count`."""

    def select_block(score: Tensor) -> Tensor:
        count = max(int((score >= threshold).sum()), min_count)
        return score.argsort(descending=True, stable=True)[:count].sort().values

    return list(map(select_block, scores))


def find_min_threshold(spec: ModelSpec, scores: Sequence[Tensor], budget: int, min_count: int = 1) -> float:
    """Returns the lowest threshold for `select_channels` that leaves at most `budget` parameters, or inf."""
    candidates = [*torch.cat(list(scores)).unique().tolist(), float("inf")]

    def is_within_budget(threshold: float) -> bool:
        channels = select_channels(scores, threshold, min_count)
        return count_spec_parameters(build_slimmed_spec(spec, channels)) <= budget

    return float(candidates[min(bisect_left(candidates, True, key=is_within_budget), len(candidates) - 1)])


@torch.no_grad()
def prune_channels(network: Network, channels: Sequence[Tensor]) -> Network:
    """Returns a smaller network with only `channels` of each block, and the gates folded into BatchNorm."""
    device = next(network.parameters()).device
    slimmed = build_network(build_slimmed_spec(network.spec, channels), device)
    block_channels = iter(channels)
    columns, offset = [], 0
    for source_branch, target_branch in zip(network.branches, slimmed.branches, strict=True):
        chain = cast(Chain, source_branch)
        inputs: Tensor | slice = slice(None)
        for source, target in zip(get_blocks(chain), get_blocks(target_branch), strict=True):
            outputs = next(block_channels)
            _copy_block(source, target, inputs, outputs)
            inputs = outputs
        fixed_columns = torch.arange(chain.fixed_width, device=device)
        columns += [offset + fixed_columns, offset + chain.fixed_width + outputs]
        offset += chain.width
    state = network.head.state_dict()
    first_layer = "hidden.weight" if "hidden.weight" in state else "output.weight"
    slimmed.head.load_state_dict(state | {first_layer: state[first_layer][:, torch.cat(columns)]})
    return slimmed


def _copy_block(source: Block, target: Block, inputs: Tensor | slice, outputs: Tensor) -> None:
    target.linear.weight.copy_(source.linear.weight[outputs][:, inputs])
    scale, shift = source.compute_scale_and_shift()
    state = source.norm.state_dict() | {"weight": scale, "bias": shift}
    target.norm.load_state_dict({key: item[outputs] if item.dim() else item for key, item in state.items()})
