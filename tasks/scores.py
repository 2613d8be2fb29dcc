"""Classification scores from confusion matrices, which can be summed across sites."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

type ConfusionMatrix = NDArray[np.int64]  # rows are true classes, columns are predictions


def compute_confusion_matrix(
    labels: NDArray[np.int64], predicted: NDArray[np.int64], class_count: int
) -> ConfusionMatrix:
    """Returns the counts (class_count, class_count) of true `labels` against `predicted` class indices."""
    return np.bincount(labels * class_count + predicted, minlength=class_count**2).reshape(
        class_count, class_count
    )


@dataclass(frozen=True)
class Scores:
    """Fractions from 0 to 1, or None without samples. Macro averages cover only the classes with samples."""

    accuracy: float | None
    macro_precision: float | None
    macro_f1: float | None
    rare_recall: float | None
    recall: list[float | None]


def _compute_mean(values: NDArray[np.float64]) -> float | None:
    return float(values.mean()) if len(values) else None


def compute_scores(confusion: ConfusionMatrix, rare: Sequence[int] = ()) -> Scores:
    """Returns the scores of `confusion`. `rare_recall` averages the class indices in `rare`."""
    correct, actual, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    has_samples = actual > 0
    recall = correct / np.maximum(actual, 1)
    return Scores(
        accuracy=float(correct.sum() / actual.sum()) if has_samples.any() else None,
        macro_precision=_compute_mean((correct / np.maximum(predicted, 1))[has_samples]),
        macro_f1=_compute_mean((2 * correct / np.maximum(actual + predicted, 1))[has_samples]),
        rare_recall=_compute_mean(recall[[index for index in rare if has_samples[index]]]),
        recall=[
            float(value) if is_present else None
            for value, is_present in zip(recall, has_samples, strict=True)
        ],
    )


def compute_pooled_scores(confusions: Iterable[ConfusionMatrix], rare: Sequence[int] = ()) -> Scores:
    """Returns the scores of the sum of `confusions`."""
    matrices = list(confusions)
    return compute_scores(np.sum(matrices, 0), rare) if matrices else Scores(None, None, None, None, [])
