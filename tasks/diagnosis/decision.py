"""Weighs a recording's evidence, and answers with a class or with `unknown`. It also runs into an ONNX graph.

A fingerprint that matches a prototype settles the answer: that fault has been recorded on such a machine.
Otherwise the symptoms decide, and the fingerprint only chooses among classes that they can't tell apart.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tasks.array_api import Array
from tasks.diagnosis.evidence import Evidence
from tasks.diagnosis.knowledge import BASELINE_DOMAIN, DiagnosisParameters
from tasks.diagnosis.prototypes import (
    INFINITE_DISTANCE,
    MAX_MERGE_DISTANCE,
    SAMPLING_NOISE,
    compute_squared_distances,
)
from tasks.features.fingerprint import BAND_COUNT
from tasks.features.symptoms import CHANGE, NONE, RACES, scale_to_unit_interval
from tasks.models.stored import softmax
from tasks.signal.tables import make_range

UNKNOWN = "unknown"
MAX_MACHINE_DISTANCE = 5.0  # the distance beyond which a fingerprint is another machine's
LOUD_DB, STOPPED_DB = 8, -20  # against the baseline's level
MIN_GROUP_PROBABILITY, MIN_SYMPTOM_FIT = 0.6, 0.25  # from these values, symptoms name a class
MAX_HEALTHY_SYMPTOM_SHARE = 0.3  # above it, only a matching fingerprint is healthy
# Log odds against a class that this machine has shown, when the recording matches none of those.
SEEN_CLASS_LOG_ODDS = -2.0


class Reason(IntEnum):
    """Why an answer is what it is. The exported file returns the number."""

    FINGERPRINT = 0
    SYMPTOMS = 1
    LIKE_BASELINE = 2
    UNKNOWN_CLASS = 3
    UNKNOWN_MACHINE = 4
    NOT_RUNNING = 5
    LOUD = 6
    AMBIGUOUS = 7
    LIKELIEST = 8  # from a model that can't answer `unknown`


@dataclass(frozen=True)
class Decision:
    probabilities: Array
    label: Array  # -1 for unknown
    confidence: Array  # 0 for unknown
    reason: Array


def _normalised(weights: Array) -> Array:
    return weights / np.sum(weights, 1, keepdims=True)


def _any(conditions: Array) -> Array:
    return np.max(conditions.astype(np.float32), 1, keepdims=True) > 0


def _closest(distances: Array, allowed: Array) -> Array:
    """Returns the distance to the nearest class that has not been ruled out."""
    return np.min(distances + INFINITE_DISTANCE * (~allowed).astype(np.float32), 1, keepdims=True)


def _from_symptoms(
    knowledge: DiagnosisParameters, evidence: Evidence, fit: Array, hint: Array
) -> tuple[Array, Array]:
    """Returns each class's probability, and that of its group. `hint` is the fingerprint's, as log odds."""
    group = knowledge.group[int(evidence.against_baseline)]
    together, weights = np.equal(group[:, None], group[None]).astype(np.float32), np.exp(hint)
    # Where no symptom is specific, or no class has it, the fingerprint has a say between groups.
    vague = np.maximum(
        evidence.symptoms[:, CHANGE:],
        1 - scale_to_unit_interval(np.max(fit, 1, keepdims=True), 0, MIN_SYMPTOM_FIT),
    )
    odds = (fit + 0.02) * weights / (weights @ together) * np.exp(vague * hint)
    known = (np.sum(knowledge.profiles[int(evidence.against_baseline)], 1) > 0).astype(np.float32)
    probabilities = _normalised(odds * np.maximum(known, 0.1))
    return probabilities, probabilities @ together


def classify_evidence(knowledge: DiagnosisParameters, evidence: Evidence) -> Decision:
    healthy, classes = knowledge.healthy, knowledge.healthy.shape[0]
    numbers = make_range(evidence.probabilities, classes)
    masks, masked = np.take(knowledge.masks, knowledge.mask.astype(np.int64), 0), knowledge.mask > 0
    squares = compute_squared_distances(
        evidence.fingerprint,
        evidence.present,
        knowledge.prototypes,
        knowledge.sensors,
        masks,
        knowledge.scale,
    )
    of_a_site = ~(np.equal(knowledge.domain, BASELINE_DOMAIN) | masked)
    nearest = np.sqrt(np.min(squares + INFINITE_DISTANCE * (~of_a_site).astype(np.float32), 1, keepdims=True))
    # A masked prototype says less, so it counts only on a known machine, and where the network agrees.
    of_class = np.equal(knowledge.label[:, None], numbers).astype(np.float32)
    backed = (evidence.probabilities @ np.swapaxes(of_class, 0, 1) > 0.5) & (nearest < MAX_MACHINE_DISTANCE)
    beyond_noise = np.maximum(squares - SAMPLING_NOISE / evidence.windows, 0)
    beyond_noise = beyond_noise + INFINITE_DISTANCE * (masked & ~backed).astype(np.float32)
    excess = beyond_noise / np.square(knowledge.radius)
    by_class = np.min(excess[:, :, None] + INFINITE_DISTANCE * (1 - of_class), 1)
    matching = beyond_noise + INFINITE_DISTANCE * (excess > 1).astype(np.float32)
    distances = np.sqrt(np.min(matching[:, :, None] + INFINITE_DISTANCE * (1 - of_class), 1))
    network = np.log(evidence.probabilities + 1e-9)
    network = network - np.max(network, 1, keepdims=True)

    compared = evidence.present * knowledge.level[0]
    rise = (evidence.level - knowledge.level[1]) * compared
    has_baseline = _any(compared > 0)
    loud, stopped = _any(rise > LOUD_DB), has_baseline & ~_any((rise > STOPPED_DB) & (compared > 0))
    allowed = (by_class < 1) & ~(loud & (healthy > 0))
    odds = np.maximum(network, -3) - 3 * np.minimum(by_class, 1)
    # With nothing else to go by, the network's opinion is passed on. It says little about another machine.
    probabilities, named = (evidence.probabilities + 1 / classes) / 2, nearest < 0
    reason = np.where(
        has_baseline | (nearest < MAX_MACHINE_DISTANCE),
        Reason.UNKNOWN_CLASS.value,
        Reason.UNKNOWN_MACHINE.value,
    )

    if (found := evidence.symptoms) is not None:
        profiles = np.swapaxes(knowledge.profiles[int(evidence.against_baseline)], 0, 1)
        fit = np.square(found @ np.sqrt(profiles))
        hint = (
            1 - scale_to_unit_interval(nearest, MAX_MACHINE_DISTANCE - 1, MAX_MACHINE_DISTANCE + 1)
        ) * np.maximum(network, -1.5) + SEEN_CLASS_LOG_ODDS * knowledge.seen
        probabilities, of_group = _from_symptoms(knowledge, evidence, fit, hint)
        best = np.equal(np.argmax(probabilities, 1).astype(np.float32)[:, None], numbers)
        clear_line = np.sum(found[:, RACES], 1, keepdims=True) > 0.5
        # A class that sounded different when this machine had it must fit the symptoms better.
        explained = _any(best & (fit > MIN_SYMPTOM_FIT + 0.2 * knowledge.seen) & (healthy < 1))
        if evidence.against_baseline:
            calm = found[:, NONE : NONE + 1] > 0.5
            specific = ~calm & (found[:, CHANGE:] + found[:, NONE : NONE + 1] < 0.5)
            probabilities = np.where(
                calm,
                _normalised(probabilities + healthy * np.max(probabilities, 1, keepdims=True)),
                probabilities,
            )
            allowed = allowed & (calm | (healthy < 1))
        else:  # without a baseline, a machine's own noise can't be told from a fault's
            calm, specific = nearest < 0, clear_line
        # A line at a race's order outweighs a match with a class that has never shown one.
        misfit = (fit < 0.1) & (np.sum(profiles, 0) > 0)
        allowed = allowed & ~(clear_line & misfit)
        # A class that is new to this machine and has these symptoms outweighs a distant match, or a misfit.
        rival = _any((fit > MIN_GROUP_PROBABILITY) & (knowledge.seen + healthy < 1)) & _any(
            knowledge.seen[None] > 0
        )
        distant = _closest(distances, allowed) > MAX_MERGE_DISTANCE
        allowed = allowed & ~(rival & (distant | (specific & misfit)))
        odds = odds + np.log(fit + 0.1)
        sure = _any(best & (of_group > MIN_GROUP_PROBABILITY))
        like_baseline = (
            calm
            & ~_any(found[:, NONE + 1 : CHANGE] > MAX_HEALTHY_SYMPTOM_SHARE)
            & ~loud
            & _any(healthy[None] > 0)
        )
        named = (specific & explained & sure) | like_baseline
        reason = np.where(
            specific & explained, np.where(sure, Reason.SYMPTOMS.value, Reason.AMBIGUOUS.value), reason
        )
        reason = np.where(like_baseline, Reason.LIKE_BASELINE.value, reason)
        probabilities = knowledge.reliability * probabilities + (1 - knowledge.reliability) / classes

    matched = _any(allowed) & ~stopped
    # Validation spans lie close to their prototypes. Nothing has checked a match from farther off.
    doubt = 0.01 + 0.3 * scale_to_unit_interval(_closest(distances, allowed), 0.7, 1.6)
    probabilities = np.where(
        matched,
        (1 - doubt) * softmax(odds + 12 * allowed.astype(np.float32)) + doubt / classes,
        probabilities,
    )
    named = (named & ~stopped) | matched
    # White noise is level in every band, and hum or a tone leaves nearly all of them empty.
    bands = evidence.fingerprint[:, :, :BAND_COUNT]
    lifeless = (np.max(bands, 2) - np.min(bands, 2) < 0.5) | (
        np.mean((bands > np.max(bands, 2, keepdims=True) - 3).astype(np.float32), 2) < 0.12
    )
    not_running = stopped | ~_any(~lifeless & (evidence.present > 0))
    excuse = np.where(
        not_running,
        Reason.NOT_RUNNING.value,
        np.where(
            loud & (np.min(by_class + INFINITE_DISTANCE * (1 - healthy), 1, keepdims=True) < 1),
            Reason.LOUD.value,
            reason,
        ),
    )
    reason = np.where(matched, Reason.FINGERPRINT.value, np.where(named, reason, excuse))
    label = np.where(named[:, 0], np.argmax(probabilities, 1), -1)
    return Decision(
        probabilities, label, np.max(probabilities, 1) * named[:, 0].astype(np.float32), reason[:, 0]
    )
