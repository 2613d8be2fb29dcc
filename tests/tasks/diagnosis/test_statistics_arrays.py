"""The stored form of a site's statistics, and its validation."""

import re

import numpy as np
import pytest

from tasks.diagnosis.prototypes import Prototypes
from tasks.diagnosis.statistics import FEATURE_COUNT, Statistics, create_empty_prototypes
from tasks.features.symptoms import SYMPTOMS
from tasks.models.discriminant import Moments

CLASSES = ("healthy", "worn")


@pytest.fixture
def arrays():
    """The statistics of a site that has the first of two sensors."""
    features, ones = np.random.default_rng(0).normal(size=(8, FEATURE_COUNT)), np.ones(2, np.float32)
    moments = Moments.from_features(features, np.arange(8) % 2, np.array([4, 4]))
    mean, present = np.stack([moments.means, 0 * moments.means], 1), np.array([[1.0, 0], [1, 0]])
    symptoms = np.zeros((2, 2, len(SYMPTOMS)))
    prototypes = Prototypes(np.arange(2), np.zeros(2, int), ones, 4 * ones, mean, present, ones, symptoms)
    variance = np.ones((2, FEATURE_COUNT), np.float32)
    return Statistics(CLASSES, {0: moments}, variance, prototypes, create_empty_prototypes(2)).to_arrays()


def test_from_arrays_round_trips_under_released_keys(arrays):
    columns = ("label", "domain", "recordings", "windows", "mean", "present", "reach", "symptoms")
    expected_keys = {f"{table}.{column}" for table in ("prototypes", "held_out") for column in columns}
    expected_keys |= {"variance", *(f"moments.0.{name}" for name in ("counts", "means", "root", "steps"))}
    assert arrays.keys() == expected_keys
    statistics = Statistics.from_arrays(CLASSES, 2, arrays)
    assert not statistics.prototypes.mean[:, 1].any()
    np.testing.assert_equal(statistics.to_arrays(), arrays)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("moments.0.counts", [4, 4, 4], "(3,)"),
        ("moments.0.counts", [4, -7], "-7"),
        ("prototypes.label", [0, 2], "2"),
        ("prototypes.label", [0, np.nan], "nan"),
        ("prototypes.windows", [4, 0], "0"),
        ("prototypes.recordings", [1, -3], "-3"),
        ("variance", np.full((2, FEATURE_COUNT), -5), "-5"),
        ("moments.2.counts", [4, 4], "(2,)"),
    ],
)
def test_from_arrays_names_invalid_array_and_value(arrays, name, value, expected):
    with pytest.raises(ValueError, match=f"'{name}'.* {re.escape(expected)};"):
        Statistics.from_arrays(CLASSES, 2, arrays | {name: np.array(value)})
