"""Predicts a class's prototype in a domain that lacks it, from a domain whose other classes are similar."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter

import numpy as np

from tasks.diagnosis.prototypes import MAX_GAP_RADIUS, MIN_RADIUS, RADIUS_MARGIN, Prototypes

TRANSFERRED_DOMAIN = -1  # the domain index of a transferred prototype
MAX_SHIFT_ERROR, MAX_MASKED_ERROR = 1.5 * MAX_GAP_RADIUS, 0.7
MASKED_RADIUS_FACTOR = 4  # a masked prototype's radius, as a multiple of its error
SLOPE_PRIOR = 0.5  # shrinks the mask towards 1 for a feature that hardly differs between classes


@dataclass(frozen=True)
class TransferredPrototype:
    """The predicted prototype of a class in a domain that lacks it."""

    prototype: Prototypes
    error: float  # the mean distance of the same prediction for the classes that both domains have
    mask: np.ndarray | None = None  # (sensors, features): multiplies a fingerprint before the comparison


def _transfer_by_shift(
    target: Prototypes, source: Prototypes, prototype: Prototypes, scale: np.ndarray
) -> TransferredPrototype:
    """Shifts `prototype` by the mean difference of the shared classes, as between machines of one type."""
    shift = (target.mean - source.mean).mean(0)
    distances = target.compute_distances(replace(source, mean=source.mean + shift), scale)
    error = float(distances.diagonal().mean())
    shifted = replace(prototype, mean=prototype.mean + shift, reach=np.array([error]))
    return TransferredPrototype(shifted, error)


def _transfer_by_mask(
    target: Prototypes, source: Prototypes, prototype: Prototypes, scale: np.ndarray
) -> TransferredPrototype:
    """Fits the attenuation of each feature in a noisier `source`, for use on the target's recordings."""
    clean, noisy = ((domain.mean - domain.mean.mean(0)) / scale for domain in (target, source))
    mask = np.clip(((clean * noisy).sum(0) + SLOPE_PRIOR) / (np.square(clean).sum(0) + SLOPE_PRIOR), 0, 1)
    residuals = (mask * clean - noisy)[:, prototype.present[0] > 0]
    error = float(np.sqrt(np.square(residuals).mean((1, 2))).mean()) * len(target) / (len(target) - 2)
    mean = prototype.mean - source.mean.mean(0) + mask * target.mean.mean(0)
    radius = np.clip([MASKED_RADIUS_FACTOR * error], MIN_RADIUS, MAX_GAP_RADIUS)
    return TransferredPrototype(replace(prototype, mean=mean, reach=radius), error, mask)


def transfer_prototypes(
    prototypes: Prototypes, scale: np.ndarray, healthy: np.ndarray
) -> list[TransferredPrototype]:
    """Returns the best shifted and the best masked prediction of each class that a domain lacks, by error.

    `scale` is (sensors, features). `healthy` is (classes,), and True for the healthy class.
    """
    by_domain = {
        domain: {
            label: prototypes[rows].merge(scale)
            for label in np.unique(prototypes.label)
            if (rows := (prototypes.domain == domain) & (prototypes.label == label)).any()
        }
        for domain in np.unique(prototypes.domain)
    }
    candidates: dict[tuple[int, int, bool], list[TransferredPrototype]] = defaultdict(list)
    for (domain, targets), sources in product(by_domain.items(), by_domain.values()):
        shared, missing = sorted(targets.keys() & sources.keys()), sorted(sources.keys() - targets.keys())
        if len(shared) < 2 or not missing:
            continue
        target = Prototypes.concatenate([targets[label] for label in shared])
        source = Prototypes.concatenate([sources[label] for label in shared])
        for label in missing:
            present = sources[label].present * target.present.min(0) * source.present.min(0)
            if not present.any():
                continue
            prototype = replace(sources[label], present=present, domain=np.array([TRANSFERRED_DOMAIN]))
            shifted = _transfer_by_shift(target, source, prototype, scale)
            distances = shifted.prototype.compute_distances(prototypes[prototypes.domain == domain], scale)
            if shifted.error < min(MAX_SHIFT_ERROR, distances.min() / RADIUS_MARGIN):
                candidates[domain, label, False].append(shifted)
            if len(shared) > 2 and not healthy[label]:  # a masked match is too weak to show health
                masked = _transfer_by_mask(target, source, prototype, scale)
                if masked.error < min(MAX_MASKED_ERROR, 0.9 * shifted.error):
                    candidates[domain, label, True].append(masked)
    get_error = attrgetter("error")
    return sorted((min(group, key=get_error) for group in candidates.values()), key=get_error)
