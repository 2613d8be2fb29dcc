"""Repartitioning recordings over any number of clients."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenario_helpers import assert_disjoint_spans, load_scenario_splits

from tasks.data.partition import assign_blocks, split_into_blocks
from tasks.data.task import Clip
from tasks.settings import DataSettings
from tasks.signal.spans import Span


def test_split_into_blocks_tiles_intervals_that_hold_window():
    clip = Clip("", "a", None, {}, Span(((10, 410), (500, 550), (600, 750))), 9)
    blocks = split_into_blocks([clip], 100, 2)
    assert [(block.start, block.stop) for block in blocks] == [(10, 210), (210, 410), (600, 750)]


@settings(max_examples=15)
@given(st.sampled_from(["iid", "dirichlet", "condition"]), st.integers(2, 24), st.integers(0, 99))
def test_assign_blocks_leaves_no_client_empty(partition, client_count, seed):
    clips = [Clip("", label, None, {}, Span(((0, 2100),)), 9, speed) for label in "abc" for speed in "xy"]
    blocks = split_into_blocks(clips, 256, client_count)
    owners = assign_blocks(blocks, DataSettings(partition=partition, seed=seed), client_count)
    assert set(owners) == set(range(client_count))
    assert sum(block.stop - block.start for block in blocks) == 6 * 2100
    if partition == "condition":
        pairs = {(owner, block.clip.condition) for owner, block in zip(owners, blocks, strict=True)}
        assert len(pairs) == client_count


@pytest.mark.parametrize(("client_count", "partition"), [(2, None), (300, None), (40, "dirichlet")])
def test_simulated_scenario_serves_any_client_count(client_count, partition):
    source, splits_by_site = load_scenario_splits(clients=client_count, partition=partition)
    assert len(source.list_sites()) == client_count
    assert all(splits.training for splits in splits_by_site.values())
    assert_disjoint_spans(splits_by_site)
