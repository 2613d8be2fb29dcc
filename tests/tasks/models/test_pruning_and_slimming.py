"""Structured and unstructured pruning."""

import pytest
import torch
from helpers import randomise_weights
from network_helpers import build_task, build_task_network, generate_windows

from tasks.models.pruning import build_top_masks
from tasks.models.slimming import find_min_threshold, get_blocks, prune_channels, select_channels
from tasks.models.spec import build_model_spec
from tasks.settings import ModelSettings

SCORES = [torch.tensor([0.6, 0.9, 0.3]), torch.tensor([0.4, 0.8])]


@pytest.mark.parametrize("model", ["spectral", "cnn"])
def test_prune_channels_equals_closing_gates(model):
    task = build_task(sensor_count=2)
    gated = randomise_weights(build_task_network(task, {"gated": True}, model=model))
    channels = [torch.arange(1, len(block.gate), 3) for block in get_blocks(gated)]
    slimmed, samples = prune_channels(gated, channels), generate_windows(task)
    for block, indices in zip(get_blocks(gated), channels, strict=True):
        block.gate.data[~torch.isin(torch.arange(len(block.gate)), indices)] = -100
    torch.testing.assert_close(slimmed(samples), gated(samples), atol=1e-5, rtol=1e-4)
    assert slimmed.parameter_count < 0.7 * gated.parameter_count


@pytest.mark.parametrize(("threshold", "expected"), [(0.5, [[0, 1], [1]]), (0.95, [[1], [1]])])
def test_select_channels_keeps_at_least_one_per_block(threshold, expected):
    assert [indices.tolist() for indices in select_channels(SCORES, threshold)] == expected


def test_find_min_threshold_fills_budget():
    spec = build_model_spec(ModelSettings(), build_task()).replace(widths=((3, 2),), head="fitted")
    # Two first-layer units and one second-layer unit: 2 x 124 + (2 + 4) + 121 x 10 + 10.
    assert find_min_threshold(spec, SCORES, 1474) == pytest.approx(0.6)
    assert find_min_threshold(spec, SCORES, 1473) == pytest.approx(0.8)


def test_build_top_masks_ranks_across_layers():
    masks = build_top_masks(dict(zip("ab", SCORES, strict=True)), 0.6)
    assert {name: mask.tolist() for name, mask in masks.items()} == {
        "a": [True, True, False],
        "b": [False, True],
    }
