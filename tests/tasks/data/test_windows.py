"""The spans that windows come from, and the noise that is added to them."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenario_helpers import load_scenario_splits

from tasks.data.task import Clip
from tasks.data.windows import count_distinct_windows, draw_windows
from tasks.signal.spans import Span, count_covered_samples

SPANS = st.lists(st.integers(0, 3000), min_size=2, max_size=10, unique=True).map(
    lambda edges: Span(tuple(zip(sorted(edges)[::2], sorted(edges)[1::2], strict=False)))
)


def list_sample_indices(span):
    return [index for start, stop in span.intervals for index in range(start, stop)]


@given(SPANS, st.lists(st.floats(0, 1), max_size=4))
def test_slice_fraction_partitions_span(span, fractions):
    parts = [span.slice_fraction(*bounds) for bounds in pairwise([0, *sorted(fractions), 1])]
    assert [index for part in parts for index in list_sample_indices(part)] == list_sample_indices(span)


@given(SPANS, st.integers(10, 300), st.integers(1, 40), st.integers(0, 99))
def test_split_validation_keeps_windows_inside_disjoint_intervals(span, window, count, seed):
    training, validation = span.split_validation(window)
    assert set(list_sample_indices(training)).isdisjoint(list_sample_indices(validation))
    assert bool(training.count_windows(window)) == bool(span.count_windows(window))
    for part in filter(len, (training, validation)):
        starts = part.sample_window_starts(window, count, np.random.default_rng(seed))
        assert all(any(low <= start <= high - window for low, high in part.intervals) for start in starts)
        covered_indices = {start + offset for start in starts for offset in range(window)}
        assert count_covered_samples(starts, window) == len(covered_indices)


def test_count_distinct_windows_keeps_generator_key():
    """The key holds the `repr` of a span, so a rename there would move every seed's windows."""
    clip = Clip("a/1.wav", "ok", None, {}, Span(((0, 9000), (9500, 12_000))), 10, "fast")
    assert [count_distinct_windows(clip, 1000, seed) for seed in (0, 1)] == [7.843, 8.644]


def test_draw_windows_adds_noise_at_snr_for_each_seed():
    source, splits = load_scenario_splits()
    clean, noisy, reseeded = (
        draw_windows(splits["site-2"].training, source.task, seed, snr_db).samples
        for seed, snr_db in ((0, None), (0, 3), (1, 3))
    )
    np.testing.assert_allclose(noisy.std(2), 1, atol=1e-4)
    assert (clean * noisy).mean() == pytest.approx((1 + 10**-0.3) ** -0.5, abs=0.005)
    assert abs((reseeded * noisy).mean()) < 0.05
