"""The fitted parameters of the decision: each class's prototypes and symptom profile."""

from dataclasses import dataclass, replace

import numpy as np

from tasks.array_api import Array
from tasks.diagnosis.carry_over import transfer_prototypes
from tasks.diagnosis.prototypes import MAX_GAP_RADIUS, MIN_RADIUS, RADIUS_MARGIN, Prototypes
from tasks.features.symptoms import BALL, IMPACTS, NONE, SYMPTOMS
from tasks.signal.tables import to_float32

BASELINE_DOMAIN = -2  # the domain index of a baseline's prototype
PROTOTYPE_BYTES = 16_000  # the prototypes' budget in an exported file
MAX_RADIUS = 3.5  # other machines lie farther off than this
MIN_GROUP_SIMILARITY = 0.85  # the cosine similarity above which two symptom profiles form one group
PRIOR_RELIABILITY = 0.85  # the assumed accuracy of answers from symptoms, before cross-validation
MAX_TRANSFER_DOMAINS = 24  # with more, each class has been recorded on enough machines


@dataclass(frozen=True)
class DiagnosisParameters:
    """What the decision needs besides the network. A model file returns it as the output `knowledge`.

    Every field is a float32 array, and is stored under its name.
    """

    scale: Array  # (sensors, features): the standard deviation of a single window
    prototypes: Array  # (prototypes, sensors, features): mean fingerprints
    sensors: Array  # (prototypes, sensors): 1 where the prototype has the sensor
    radius: Array  # (prototypes,): the distance within which a fingerprint matches
    label: Array  # (prototypes,): class indices
    domain: Array  # (prototypes,): a domain index, TRANSFERRED_DOMAIN or BASELINE_DOMAIN
    masks: Array  # (masks, sensors, features): each feature's attenuation at a noisy site; the first is ones
    mask: Array  # (prototypes,): indices into `masks`
    profiles: Array  # (2, classes, symptoms): without a baseline, and with one
    group: Array  # (2, classes): classes with the same index have the same symptoms
    healthy: Array  # (classes,): 1 for the healthy class
    reliability: Array  # (1,): the accuracy of answers from symptoms
    # These two describe one machine, and are zeros until a baseline is given.
    level: Array  # (2, sensors): 1 where the baseline has the sensor, and its level in dB
    seen: Array  # (classes,): 1 for a class that was recorded on that machine, at that speed

    def add_baseline(self, baseline: Prototypes, level: np.ndarray) -> DiagnosisParameters:
        """Returns a copy with one machine's healthy prototypes, and its `level` in dB for each sensor."""
        known = self.to_prototypes()
        distances, healthy = baseline.compute_distances(known, self.scale), self.healthy[known.label] > 0
        matching_domains = known.domain[((distances < 1.5 * self.radius) & healthy).any(0)]
        seen = known.label[np.isin(known.domain, matching_domains) & (known.domain >= 0)]
        added = {
            "prototypes": round_to_float16(baseline.mean),
            "sensors": baseline.present,
            "radius": _compute_radii(baseline.reach, np.where(healthy, np.inf, distances).min(1).clip(max=2)),
            "label": np.full(len(baseline), self.healthy.argmax() if self.healthy.any() else -1),
            "domain": np.full(len(baseline), BASELINE_DOMAIN),
            "mask": np.zeros(len(baseline)),
        }
        return replace(
            self,
            **{key: to_float32(np.concatenate([getattr(self, key), value])) for key, value in added.items()},
            level=to_float32([baseline.present.max(0), level]),
            seen=to_float32(np.isin(np.arange(len(self.healthy)), seen)),
        )

    def drop_fingerprints(self, sensor_count: int) -> DiagnosisParameters:
        """Returns a copy in which only symptoms decide, for sensors or a rate that the prototypes lack."""
        scale, zeros = np.tile(self.scale[:1], (sensor_count, 1)), np.zeros((2, sensor_count), np.float32)
        # One prototype stays, which has no sensor and so matches nothing.
        placeholder = {name: getattr(self, name)[:1] for name in ("radius", "label", "domain", "mask")}
        placeholder |= {"prototypes": 0 * scale[None], "masks": 1 + 0 * scale[None], "sensors": zeros[:1]}
        return replace(self, scale=scale, level=zeros, **placeholder)

    def select_sensors(self, sensors: slice) -> DiagnosisParameters:
        """Returns a copy with only these sensors."""
        names = "prototypes", "sensors", "masks", "level"
        by_sensor = {name: getattr(self, name)[:, sensors] for name in names}
        return replace(self, scale=self.scale[sensors], **by_sensor)

    def to_prototypes(self) -> Prototypes:
        """Returns the prototypes for computing distances: without sampling noise, and masked ones absent."""
        infinite, present = np.full(len(self.label), np.inf), self.sensors * (self.mask == 0)[:, None]
        label, domain = self.label.astype(int), self.domain.astype(int)
        return Prototypes(label, domain, infinite, infinite, self.prototypes, present, self.radius, infinite)


def round_to_float16(values: np.ndarray) -> np.ndarray:
    """Rounds float32 `values` to float16 precision, so that an exported file stores them exactly."""
    return values.astype(np.float16).astype(np.float32)


def _compute_radii(reach: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """Returns radii that cover `reach` with a margin, and half of the `gap` to the nearest other class."""
    radii = np.maximum(RADIUS_MARGIN * reach, np.clip(gap / 2, MIN_RADIUS, MAX_GAP_RADIUS))
    return radii.clip(max=MAX_RADIUS)


def compute_symptom_profiles(
    prototypes: Prototypes, sites: np.ndarray, healthy: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `DiagnosisParameters.profiles`, with equal weight for each site, and its `group`."""
    class_count = len(healthy)
    by_site = np.zeros((class_count, sites.max(initial=0) + 1, 2, len(SYMPTOMS)))
    np.add.at(by_site, (prototypes.label, sites), prototypes.symptoms * prototypes.recordings[:, None, None])
    profiles = (by_site / by_site.sum(3, keepdims=True).clip(min=1e-9)).sum(1).swapaxes(0, 1)
    # A class that was never measured against a baseline keeps the symptoms that it has without one.
    profiles[1] = np.where(profiles[1].any(1, keepdims=True), profiles[1], profiles[0])
    profiles[1, healthy > 0] = np.eye(len(SYMPTOMS))[NONE]
    profiles /= profiles.sum(2, keepdims=True).clip(min=1e-9)
    # A damaged ball strikes the races intermittently, so its impacts often show no line.
    profiles[..., BALL] = np.maximum(profiles[..., BALL], profiles[..., IMPACTS])
    groups, are_both_faults = np.tile(np.arange(class_count), (2, 1)), np.outer(healthy == 0, healthy == 0)
    for group, vectors in zip(groups, profiles, strict=True):
        unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)
        for first, second in np.argwhere((unit @ unit.T > MIN_GROUP_SIMILARITY) & are_both_faults):
            group[group == group[second]] = group[first]
    return round_to_float16(profiles), groups.astype(np.float32)


def fit_diagnosis_parameters(
    prototypes: Prototypes, sites: np.ndarray, scale: np.ndarray, healthy: np.ndarray
) -> DiagnosisParameters:
    """Clusters all sites' `prototypes`, adds transferred ones, and computes radii and symptom profiles.

    `sites` has each prototype's site index, and no two sites may share a domain index. `healthy` is
    (classes,), and True for the healthy class.
    """
    profiles, groups = compute_symptom_profiles(prototypes, sites, healthy)
    max_count = PROTOTYPE_BYTES // (2 * scale.shape[1] * int(prototypes.present.sum(1).max(initial=1)))
    table, transfers = prototypes.cluster(max_count, scale), []
    if len(np.unique(prototypes.domain)) <= MAX_TRANSFER_DOMAINS:
        transfers = transfer_prototypes(prototypes, scale, healthy)[: max(max_count - len(table), 4)]
    masked = [item for item in transfers if item.mask is not None]
    table = Prototypes.concatenate([table, *(item.prototype for item in transfers if item.mask is None)])
    gaps = np.where(table.label[:, None] == table.label, np.inf, table.compute_distances(table, scale))
    radius = [*_compute_radii(table.reach, gaps.min(1, initial=np.inf))]
    radius += [item.prototype.reach[0] for item in masked]
    mask = [*[0] * len(table), *range(1, len(masked) + 1)]
    table = Prototypes.concatenate([table, *(item.prototype for item in masked)])
    return DiagnosisParameters(
        scale=scale,
        prototypes=round_to_float16(table.mean),
        sensors=table.present.astype(np.float32),
        radius=to_float32(radius),
        label=table.label.astype(np.float32),
        domain=table.domain.astype(np.float32),
        masks=round_to_float16(np.array([np.ones_like(scale), *(item.mask for item in masked)], np.float32)),
        mask=to_float32(mask),
        profiles=profiles,
        group=groups,
        healthy=healthy.astype(np.float32),
        reliability=to_float32([PRIOR_RELIABILITY]),
        level=np.zeros((2, len(scale)), np.float32),
        seen=np.zeros(len(healthy), np.float32),
    )
