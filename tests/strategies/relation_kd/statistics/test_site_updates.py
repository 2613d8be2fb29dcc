"""Adding new recordings to a site's stored summary and statistics."""

import numpy as np

from strategies.relation_kd.statistics.site_updates import merge_summaries
from tasks.data.task import DataSummary
from tasks.diagnosis.merging import merge_statistics
from tasks.diagnosis.statistics import FEATURE_COUNT, Statistics, create_empty_prototypes
from tasks.models.discriminant import Moments


def test_merge_summaries_converts_distinct_windows_to_stored_duration():
    stored = DataSummary(
        site="north",
        windows={"worn": 5},
        distinct_windows={"worn": 3},
        sensors=("x",),
        sample_rate=8000,
        window=1000,
    )
    added = stored.replace(
        windows={"worn": 2, "loose": 7}, distinct_windows={"loose": 4}, sensors=("y", "x"), sample_rate=4000
    )
    merged = merge_summaries(stored, added)
    assert (merged.windows, merged.distinct_windows) == ({"worn": 7, "loose": 7}, {"worn": 3, "loose": 8})
    assert (merged.sensors, merged.sample_rate) == (("x", "y"), 8000)


def test_merge_statistics_matches_moments_of_union():
    random = np.random.default_rng(0)
    features, labels = random.normal(size=(900, FEATURE_COUNT)), np.arange(900) % 2
    features[600:] += 1 + labels[600:, None]

    def describe_rows(rows):
        moments = Moments.from_features(features[rows], labels[rows], np.bincount(labels[rows]))
        return Statistics(
            ("a", "b"),
            {0: moments},
            np.ones((1, FEATURE_COUNT)),
            create_empty_prototypes(1),
            create_empty_prototypes(1),
        )

    merged = merge_statistics([describe_rows(slice(600)), describe_rows(slice(600, None))]).moments[0]
    expected_means = np.array([features[labels == label].mean(0) for label in (0, 1)])
    assert merged.counts.tolist() == [450, 450]
    np.testing.assert_allclose(merged.means, expected_means, atol=1e-5)
    expected_covariance = np.cov((features - expected_means[labels]).T, bias=True)
    np.testing.assert_allclose(merged.covariance, expected_covariance, atol=0.03)
