"""The scores of a confusion matrix, against known values."""

import numpy as np
import pytest

from tasks.scores import compute_scores


def test_compute_scores_matches_known_values():
    scores = compute_scores(np.array([[8, 2, 0], [1, 3, 0], [0, 0, 0]]), [1, 2])
    assert scores.accuracy == pytest.approx(11 / 14) and scores.rare_recall == 0.75
    assert scores.macro_precision == pytest.approx((8 / 9 + 3 / 5) / 2)
    assert scores.macro_f1 == pytest.approx((16 / 19 + 6 / 9) / 2)
    assert scores.recall == [0.8, 0.75, None]
