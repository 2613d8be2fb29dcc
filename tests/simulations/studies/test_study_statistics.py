import math
import statistics

import pytest

from simulations.studies.statistics import (
    NO_VARIANCE,
    TOO_FEW_SEEDS,
    PairedTest,
    apply_holm_correction,
    compute_mean_and_std,
    run_paired_test,
)


def index_by_seed(*values):
    return dict(enumerate(values))


def test_compute_mean_and_std_uses_sample_standard_deviation():
    assert compute_mean_and_std(index_by_seed(0.2, 0.4, 0.9)) == pytest.approx((0.5, math.sqrt(0.26 / 2)))
    assert compute_mean_and_std(index_by_seed(0.7)) == (0.7, None)
    assert compute_mean_and_std({}) == (None, None)


def test_run_paired_test_matches_closed_form_for_four_degrees_of_freedom():
    values, reference = (
        index_by_seed(0.91, 0.95, 0.90, 0.97, 0.93),
        index_by_seed(0.89, 0.96, 0.85, 0.92, 0.91),
    )
    differences = [values[seed] - reference[seed] for seed in values]
    t = statistics.mean(differences) / (statistics.stdev(differences) / math.sqrt(5))
    x = t / math.sqrt(4 + t * t)
    test = run_paired_test(values, reference)
    assert test.difference == pytest.approx(0.026)
    assert test.p == pytest.approx(1 - x * (3 - x * x) / 2)
    assert run_paired_test(reference, values).p == pytest.approx(test.p)


def test_run_paired_test_pairs_by_seed():
    test = run_paired_test({3: 0.9, 0: 0.5, 1: 0.7, 2: 0.1}, {0: 0.4, 1: 0.5, 3: 0.6, 4: 0.0})
    t = 0.2 / (0.1 / math.sqrt(3))
    assert (test.difference, test.p) == pytest.approx((0.2, 1 - t / math.sqrt(2 + t * t)))


@pytest.mark.parametrize(
    ("values", "reference", "skip_reason"),
    [
        (index_by_seed(0.9, 0.8), index_by_seed(0.1, 0.3), TOO_FEW_SEEDS),
        ({0: 0.9}, {1: 0.1}, TOO_FEW_SEEDS),
        (index_by_seed(1, 1, 1), index_by_seed(0, 0, 0), NO_VARIANCE),
        (index_by_seed(0.3, 0.8, 0.9), index_by_seed(0.2, 0.7, 0.8), NO_VARIANCE),  # equal but for rounding
    ],
)
def test_run_paired_test_reports_skip_reason(values, reference, skip_reason):
    test = run_paired_test(values, reference)
    assert (test.p, test.skip_reason) == (None, skip_reason)


def test_apply_holm_correction_keeps_order_and_ignores_skipped_tests():
    family = [PairedTest(0, p) for p in (0.04, None, 0.01, 0.03, 0.6, 0.7)]
    corrected = [test.corrected_p for test in apply_holm_correction(family)]
    assert corrected == pytest.approx([0.12, None, 0.05, 0.12, 1.0, 1.0])
