"""Each equation of RelationKD against numbers computed by plain arithmetic."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from strategies.relation_kd.distillation.descriptors import (
    Descriptors,
    compute_balanced_cross_entropy,
    compute_class_weights,
    compute_descriptors,
    compute_relations,
)
from strategies.relation_kd.distillation.fusion import (
    DistillationTargets,
    compute_distillation_loss,
    compute_fusion_weights,
    fuse_descriptors,
)
from strategies.relation_kd.distillation.student import compute_gate_penalty, compute_score_deficit
from strategies.relation_kd.settings import StudentSettings, TeacherSettings
from tasks.models.heads import LearnedHead
from tasks.models.network import Network
from tasks.models.slimming import select_channels
from tasks.models.spec import ModelSpec
from tasks.models.tensors import Windows
from tasks.scores import Scores
from tasks.training.loop import Batch

# Three classes, of which the last is absent. Features are the windows themselves.
FEATURES = torch.tensor([[3.0, 4.0], [1.0, 0.0], [0.0, 2.0]])
LABELS = torch.tensor([0, 0, 1])
# Hidden units: relu(x - y) and relu(y). Logits: (2 h1 + h2, h2, 0).
LOGITS = np.array([[4.0, 4, 0], [2, 0, 0], [2, 2, 0]])
COSINE = 0.4 / math.hypot(0.8, 0.4)  # prototypes (0.8, 0.4) and (0, 1)
# Gradients of the true logit: (0, 1) and (2, -2) for class 0, (0, 1) for class 1.
SENSITIVITY = (1 - 0.5**0.5) / math.hypot(0.5**0.5, 1 - 0.5**0.5)


@pytest.fixture
def toy_network():
    network = Network(ModelSpec(model="cnn", window=256, classes=3, widths=((1, 1, 2),), head="hidden"))
    network.branches[0] = nn.Identity()
    network.head = LearnedHead(2, 2, 3)
    network.head.load_state_dict(
        {
            "hidden.weight": torch.tensor([[1.0, -1], [0, 1]]),
            "hidden.bias": torch.zeros(2),
            "output.weight": torch.tensor([[2.0, 1], [0, 1], [0, 0]]),
            "output.bias": torch.zeros(3),
        }
    )
    return network.eval()


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def build_descriptors(
    counts, reliability=(0, 0, 0), dispersion=(0, 0, 0), outputs=((1, 0, 0),), relation=0.0
):
    values = (outputs, np.full((3, 3), relation), np.full((3, 3), -relation), counts, reliability, dispersion)
    return Descriptors(*(torch.tensor(np.array(value), dtype=torch.float32) for value in values))


def test_eq2_weights_skip_absent_classes():
    weights = compute_class_weights(torch.tensor([4, 16, 0]), 0.5)
    assert weights.tolist() == pytest.approx([2 / 3, 1 / 3, 0])
    loss = compute_balanced_cross_entropy(
        torch.tensor([[0.0, 0, 0], [0, math.log(2), 0]]), torch.tensor([0, 1]), weights
    )
    assert float(loss) == pytest.approx((2 / 3 * math.log(3) + 1 / 3 * math.log(2)) / 2)


def test_eq4_to_7_prototypes_and_relations(toy_network):
    actual = compute_relations(toy_network.head, FEATURES, torch.ones(3, 1), LABELS)
    np.testing.assert_allclose(actual.logits, LOGITS)
    np.testing.assert_allclose(actual.prototypes, [[0.8, 0.4], [0, 1], [0, 0]], atol=1e-6)
    for relation, between in (
        (actual.prototype_relation, COSINE),
        (actual.sensitivity_relation, SENSITIVITY),
    ):
        np.testing.assert_allclose(relation, [[1, between, 0], [between, 1, 0], [0, 0, 0]], atol=1e-6)


def test_eq3_8_9_outputs_reliability_and_dispersion(toy_network):
    windows = Windows(FEATURES[:, None], LABELS)
    actual = compute_descriptors(toy_network, windows, windows[1:2], temperature=2)
    softened = compute_softmax(LOGITS / 2)
    entropy = -(softened * np.log(softened)).sum(1) / math.log(3)
    np.testing.assert_allclose(actual.outputs, softened[1:2], atol=1e-6)
    np.testing.assert_allclose(actual.reliability, [1 - entropy[:2].mean(), 1 - entropy[2], 0], atol=1e-6)
    np.testing.assert_allclose(actual.dispersion, [0.2**2 + 0.4**2, 0, 0], atol=1e-6)
    assert actual.counts.tolist() == [2, 1, 0]


def test_eq10_fusion_weights():
    small, large = (
        build_descriptors([5, 5, 0], [0.9, 0.2, 0], [0.1, 0.3, 0]),
        build_descriptors([200, 0, 0], [0.6, 0, 0], [0.4, 0, 0]),
    )
    scores = [1 / math.log(math.e + 5) + 0.9 - 0.05, 1 / math.log(math.e + 200) + 0.6 - 0.2]
    share = compute_softmax(np.array(scores))
    alpha = compute_fusion_weights([small, large], TeacherSettings())
    np.testing.assert_allclose(alpha, [[share[0], 1, 0], [share[1], 0, 0]], atol=1e-6)


def test_eq11_fusion_by_anchor_class_or_by_column():
    first = build_descriptors([1, 1, 0], outputs=[[0.6, 0.3, 0.1]] * 3, relation=0.2)
    second = build_descriptors([1, 1, 0], outputs=[[0.2, 0.7, 0.1]] * 3, relation=0.8)
    alpha = torch.tensor([[0.75, 0.4, 0], [0.25, 0.6, 0]])
    fused = fuse_descriptors([first, second], alpha, torch.tensor([0, 2, -1]))
    by_column = np.array([0.75 * 0.6 + 0.25 * 0.2, 0.4 * 0.3 + 0.6 * 0.7, 0])
    np.testing.assert_allclose(fused.outputs, [[0.5, 0.4, 0.1], [0, 0, 0], by_column / 1.04], atol=1e-6)
    pair = (0.75 * 0.4 * 0.2 + 0.25 * 0.6 * 0.8) / (0.75 * 0.4 + 0.25 * 0.6)
    assert float(fused.prototype_relation[0, 1]) == pytest.approx(pair)
    assert float(fused.sensitivity_relation[1, 0]) == pytest.approx(-pair)
    assert fused.known_pairs.tolist() == [[True, True, False], [True, True, False], [False] * 3]


@given(st.lists(st.lists(st.integers(0, 500), min_size=3, max_size=3), min_size=1, max_size=6), st.randoms())
def test_fusion_is_normalised_and_order_independent(counts, random):
    sites = [
        build_descriptors(site_counts, [random.random()] * 3, [random.random()] * 3, relation=random.random())
        for site_counts in counts
    ]
    alpha, has_class = compute_fusion_weights(sites, TeacherSettings()), np.array(counts) > 0
    np.testing.assert_allclose(alpha.sum(0), has_class.any(0), atol=1e-6)
    assert ((alpha > 0).numpy() == has_class).all()
    forwards, backwards = (
        fuse_descriptors(sites, alpha, LABELS[:1]),
        fuse_descriptors(sites[::-1], alpha.flip(0), LABELS[:1]),
    )
    np.testing.assert_allclose(forwards.prototype_relation, backwards.prototype_relation, atol=1e-6)
    assert float(forwards.prototype_relation.max()) <= 1 + 1e-6


def test_eq12_and_14_losses(toy_network):
    targets = np.array([[0.5, 0.25, 0.25]] * 3)
    relation = torch.eye(3) + 0.1 * (1 - torch.eye(3))
    distillation_targets = DistillationTargets(
        torch.tensor(targets).float(), relation, relation, torch.ones(3, 3, dtype=torch.bool)
    )
    loss = compute_distillation_loss(
        toy_network,
        Batch(FEATURES[:, None], LABELS, torch.arange(3)),
        distillation_targets,
        TeacherSettings(),
    )
    supervised = -np.log(compute_softmax(LOGITS)[[0, 1, 2], [0, 0, 1]]).mean()
    divergence = (targets * np.log(targets / compute_softmax(LOGITS / 3))).sum(1).mean()
    relations = 0.5 * 2 * (COSINE - 0.1) ** 2 + 0.5 * 2 * (SENSITIVITY - 0.1) ** 2
    assert float(loss) == pytest.approx(supervised + 9 * divergence + relations, rel=1e-5)
    penalty = compute_gate_penalty([torch.tensor([0.5, 0.9]), torch.tensor([0.2])], 0.1, 2)
    assert float(penalty) == pytest.approx(0.1 * 1.6 + 2 * (0.25 + 0.09 + 0.16))


def test_eq15_keeps_gates_from_threshold_and_at_least_one():
    selected = select_channels([torch.tensor([0.7, 0.49, 0.5]), torch.tensor([0.1, 0.3])], 0.5)
    assert [channels.tolist() for channels in selected] == [[0, 2], [1]]


@pytest.mark.parametrize(
    ("accuracy", "rare", "deficit"), [(0.98, 0.88, 0), (0.97, 0.9, 0.01), (1.0, 0.8, 0.08)]
)
def test_eq16_tolerances(accuracy, rare, deficit):
    teacher, student = Scores(0.99, 0, 0, 0.9, []), Scores(accuracy, 0, 0, rare, [])
    assert compute_score_deficit(teacher, student, StudentSettings()) == pytest.approx(deficit)
