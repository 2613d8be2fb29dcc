"""Class moments of features, and the linear discriminant that follows from them in closed form.

Heads from class statistics are prior work (CCVR, FedNCM, Fed3R). Here each site's offset is removed from its
class means, and the between-site scatter is added to the covariance, so the head ignores site differences.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from pydantic import Field

from tasks.settings import Section

# Noised copies pad a class to MIN_CLASS_ROWS rows, and add at least MIN_COPY_FRACTION of its rows.
MIN_CLASS_ROWS, MIN_COPY_FRACTION = 100, 0.02
NOISE_RANGE_DB = (0.0, 30.0)  # the SNR of noised copies and of augmentation
HALF_WEIGHT_WINDOWS = 10  # a class mean over n windows has the weight n / (n + HALF_WEIGHT_WINDOWS)
OFFSET_PRIOR = 0.5  # the ridge penalty on a site's offset, in units of one class's weight
SHRINKAGE = 0.01  # of the scatter, towards equal variances
ABSENT_CLASS_LOGIT = -1e4  # for a class that no site has moments of


class HeadSettings(Section):
    """The settings of the discriminant."""

    noised_copies: bool = Field(default=True, description="Moments also cover noised copies of windows")
    site_offsets: bool = Field(default=True, description="Remove what a site adds to all of its classes")
    site_spread: float = Field(
        default=3.0, ge=0, description="Weight of differences between sites in the scatter"
    )
    variance_inflation: float = Field(
        default=1.0, ge=0, description="Extra variance for features that are learned or shift with the speed"
    )


def count_noised_copies(row_count: int) -> int:
    """Returns how many noised copies to add to a class of `row_count` windows."""
    return max(MIN_CLASS_ROWS - row_count, math.ceil(MIN_COPY_FRACTION * row_count)) if row_count else 0


@dataclass(frozen=True)
class Moments:
    """The class moments of one sensor's features at one site."""

    counts: np.ndarray  # (classes,): real windows, without the noised copies
    means: np.ndarray  # (classes, features)
    root: np.ndarray  # int8: the flattened lower triangle of the pooled covariance's Cholesky factor
    steps: np.ndarray  # (features,): the quantisation step of each column of that factor

    @classmethod
    def from_features(cls, features: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> Moments:
        """Computes the moments of (rows, features). `counts` is stored as given, since rows may be copies."""
        features, members = features.astype(np.float64), np.arange(len(counts))[:, None] == labels
        means = members @ features / members.sum(1, keepdims=True).clip(min=1)
        residuals = features - means[labels]
        return cls.from_covariance(counts, means, residuals.T @ residuals / max(len(residuals), 1))

    @classmethod
    def from_covariance(cls, counts: np.ndarray, means: np.ndarray, covariance: np.ndarray) -> Moments:
        """Quantises a within-class `covariance` of (features, features)."""
        # Eight bits keep the upload small, and a factor stays a valid covariance however it is rounded.
        root = np.linalg.cholesky(covariance + (1e-9 * covariance.trace() + 1e-12) * np.eye(len(covariance)))
        steps = np.abs(root).max(0) / 127
        rounded = np.rint(root / steps)[np.tril_indices(len(root))].astype(np.int8)
        return cls(counts.astype(np.int32), means.astype(np.float32), rounded, steps.astype(np.float32))

    @staticmethod
    def get_shapes(classes: int, features: int) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each array of `to_arrays`, in the order of the fields."""
        triangle = features * (features + 1) // 2
        return {"counts": (classes,), "means": (classes, features), "root": (triangle,), "steps": (features,)}

    @cached_property
    def covariance(self) -> np.ndarray:
        """The pooled within-class covariance, as (features, features)."""
        root = np.zeros((self.means.shape[1],) * 2)
        root[np.tril_indices(len(root))] = self.root
        root *= self.steps
        return root @ root.T

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the fields under their stored keys."""
        return {"counts": self.counts, "means": self.means, "root": self.root, "steps": self.steps}


class LinearHead(NamedTuple):
    """One sensor's discriminant: logits = features @ weights.T + biases."""

    weights: np.ndarray  # (classes, features)
    biases: np.ndarray  # (classes,)
    known: np.ndarray  # (classes,): True for a class that it was fitted on


def _fit_class_means(site_means: np.ndarray, weights: np.ndarray, *, site_offsets: bool) -> np.ndarray:
    """Fits site mean = class mean + site offset by alternating least squares, and returns the class means.

    `site_means` is (sites, classes, features), and `weights` is (sites, classes).
    """
    class_sums, site_sums = (np.einsum(f"sc,scf->{axis}f", weights, site_means) for axis in "cs")
    offsets = np.zeros_like(site_sums)
    for _ in range(30 if site_offsets else 1):
        means = (class_sums - weights.T @ offsets) / weights.sum(0).clip(min=1e-12)[:, None]
        offsets = (site_sums - weights @ means) / (weights.sum(1) + OFFSET_PRIOR)[:, None]
    return means


def fit_discriminant(
    sites: Sequence[Moments], settings: HeadSettings, invariant_count: int = 0
) -> LinearHead:
    """Fits a shrinkage LDA with equal priors to one sensor's moments from several sites.

    If `invariant_count` is not 0, the features from that index on get extra variance. They are learned or
    depend on the speed, so their training variance underestimates that on new classes and speeds.
    """
    counts = np.array([site.counts for site in sites], np.float64)
    site_means = np.array([site.means for site in sites], np.float64)
    # Overlapping windows are correlated, so the weight saturates with their count.
    weights, is_known = counts / (counts + HALF_WEIGHT_WINDOWS), counts.sum(0) > 0
    means = _fit_class_means(site_means, weights, site_offsets=settings.site_offsets)
    residuals = ((site_means - means) * np.sqrt(weights)[:, :, None]).reshape(-1, means.shape[1])
    scatter = settings.site_spread * residuals.T @ residuals
    for site, weight in zip(sites, weights.sum(1), strict=True):
        scatter += weight * site.covariance
    scatter /= weights.sum()
    mean_variance = max(scatter.diagonal()[: invariant_count or None].mean(), 1e-9)
    ridge = np.full(len(scatter), SHRINKAGE * mean_variance)
    if invariant_count:
        ridge[invariant_count:] += settings.variance_inflation * means[is_known, invariant_count:].var(0)
    centre = means[is_known].mean(0)  # keeps logits small, and changes no probability
    coefficients = np.linalg.solve((1 - SHRINKAGE) * scatter + np.diag(ridge), (means - centre).T).T
    return LinearHead(coefficients, -(coefficients * (means + centre)).sum(1) / 2, is_known)


def build_head_weights(
    heads: Sequence[LinearHead | None], widths: Sequence[int], class_count: int
) -> dict[str, np.ndarray]:
    """Returns the state of a `FittedHead`. `heads` has each sensor's discriminant, or None without data."""
    known = np.array([head.known if head else np.zeros(class_count, bool) for head in heads])
    fallback = np.where(known.any(0), -math.log(class_count), ABSENT_CLASS_LOGIT)
    state = {"known": known, "fallback": fallback} if len(heads) > 1 else {}
    for sensor, (head, width) in enumerate(zip(heads, widths, strict=True)):
        weights = head.weights * head.known[:, None] if head else np.zeros((class_count, width))
        biases = np.where(known[sensor], head.biases if head else 0, ABSENT_CLASS_LOGIT)
        state |= {f"sensors.{sensor}.weight": weights, f"sensors.{sensor}.bias": biases}
    return {f"head.{name}": value.astype(np.float32) for name, value in state.items()}
