"""The decision's rules, on synthetic prototypes and symptoms."""

from dataclasses import replace

import numpy as np
import pytest

from tasks.diagnosis.decision import Reason, classify_evidence
from tasks.diagnosis.evidence import Evidence
from tasks.diagnosis.knowledge import fit_diagnosis_parameters
from tasks.diagnosis.prototypes import Prototypes
from tasks.diagnosis.statistics import FEATURE_COUNT
from tasks.features.symptoms import SYMPTOMS

FINGERPRINT_RAMP = np.linspace(0, 2, FEATURE_COUNT, dtype=np.float32)
HEALTHY, SEEN_HERE, SEEN_ELSEWHERE = range(3)


def encode_symptom(symptom):
    return np.array([name == symptom for name in SYMPTOMS], np.float32)


@pytest.fixture
def knowledge():
    """The baseline's machine has had an electrical fault, and a distant one a modulated fault."""
    ones = np.ones(3, np.float32)
    prototypes = Prototypes(
        label=np.arange(3),
        domain=np.array([0, 0, 1]),
        recordings=ones,
        windows=100 * ones,
        mean=np.array([[FINGERPRINT_RAMP + offset] for offset in (0, 1, 9)]),
        present=ones[:, None],
        reach=0 * ones,
        symptoms=np.array([[encode_symptom(name)] * 2 for name in ("none", "electrical", "modulation")]),
    )
    parameters = fit_diagnosis_parameters(
        prototypes, prototypes.domain, np.ones((1, FEATURE_COUNT)), np.eye(3)[HEALTHY]
    )
    return parameters.add_baseline(prototypes[[HEALTHY]], np.zeros(1))


@pytest.mark.parametrize(
    ("symptom", "label", "reason"),
    [
        ("electrical", SEEN_HERE, Reason.FINGERPRINT),
        ("change", SEEN_HERE, Reason.FINGERPRINT),
        ("modulation", SEEN_ELSEWHERE, Reason.SYMPTOMS),
    ],
)
def test_classify_evidence_prefers_match_unless_only_new_class_fits(knowledge, symptom, label, reason):
    one = np.ones((1, 1), np.float32)
    evidence = Evidence(
        np.eye(3)[[SEEN_HERE]],
        (FINGERPRINT_RAMP + 0.6)[None, None],
        one,
        100 * one,
        0 * one,
        encode_symptom(symptom)[None],
        True,
    )
    decision = classify_evidence(knowledge, evidence)
    assert (decision.label[0], decision.reason[0]) == (label, reason)


def test_classify_evidence_confidence_ignores_excluded_class(knowledge):
    """The recording sounds like the baseline, but is far too loud to be healthy."""
    one = np.ones((1, 1), np.float32)
    wide = replace(knowledge, radius=0 * knowledge.radius + 1.5)
    without_healthy = replace(wide, prototypes=wide.prototypes + 50 * (wide.label == HEALTHY)[:, None, None])
    evidence = Evidence(
        np.eye(3)[[SEEN_HERE]], (FINGERPRINT_RAMP - 0.3)[None, None], one, 100 * one, 20 * one
    )
    decision, reference = classify_evidence(wide, evidence), classify_evidence(without_healthy, evidence)
    assert decision.label[0] == SEEN_HERE
    assert decision.confidence[0] == pytest.approx(reference.confidence[0], abs=1e-3)
    assert decision.confidence[0] < 0.9
