"""Mean and standard deviation over seeds, and paired t-tests with Holm's correction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

type ValuesBySeed = Mapping[int, float]

MIN_SEED_COUNT = 3  # two seeds leave one degree of freedom
ALPHA = 0.05  # the significance level
ROUNDING_TOLERANCE = 1e-12  # scores are ratios of counts, so a smaller difference is a rounding error
TOO_FEW_SEEDS, NO_VARIANCE = "too few seeds", "no variance"


def compute_mean_and_std(values: ValuesBySeed) -> tuple[float | None, float | None]:
    """Returns the mean and the sample standard deviation. Each is None if it has too few values."""
    sample = list(values.values())
    return (
        float(np.mean(sample)) if sample else None,
        float(np.std(sample, ddof=1)) if len(sample) > 1 else None,
    )


@dataclass(frozen=True)
class PairedTest:
    """The result of a t-test of the mean `difference` from a reference."""

    difference: float | None
    p: float | None = None
    corrected_p: float | None = None
    skip_reason: str = ""  # TOO_FEW_SEEDS or NO_VARIANCE, if there is no p


def run_paired_test(values: ValuesBySeed, reference: ValuesBySeed) -> PairedTest:
    """Runs a two-sided t-test over the seeds that `values` and `reference` share."""
    differences = [value - reference[seed] for seed, value in values.items() if seed in reference]
    mean = float(np.mean(differences)) if differences else None
    if len(differences) < MIN_SEED_COUNT:
        return PairedTest(mean, skip_reason=TOO_FEW_SEEDS)
    if np.ptp(differences) < ROUNDING_TOLERANCE:
        return PairedTest(mean, skip_reason=NO_VARIANCE)
    return PairedTest(mean, float(stats.ttest_1samp(differences, 0).pvalue))


def apply_holm_correction(family: Sequence[PairedTest]) -> list[PairedTest]:
    """Returns the tests, in order, with `corrected_p` set. Skipped tests don't count towards the family."""
    ranking = sorted((test.p, index) for index, test in enumerate(family) if test.p is not None)
    corrected_tests, corrected_p = list(family), 0.0
    for rank, (p, index) in enumerate(ranking):
        corrected_p = min(1.0, max(corrected_p, (len(ranking) - rank) * p))
        corrected_tests[index] = replace(family[index], corrected_p=corrected_p)
    return corrected_tests
