"""RelationKD Eq. 13-16: the gated student, its size budget, and the preservation check."""

from collections.abc import Sequence

import torch
from torch import Tensor

from strategies.relation_kd.distillation.descriptors import compute_relations
from strategies.relation_kd.distillation.fusion import DistillationTargets, compute_distillation_loss
from strategies.relation_kd.settings import PaperSettings, StudentSettings
from tasks.data.windows import NO_LABEL
from tasks.errors import FedslimError
from tasks.models import slimming
from tasks.models.batch_inference import compute_features, compute_logits
from tasks.models.network import Network
from tasks.models.spec import ModelSpec
from tasks.models.tensors import Windows
from tasks.scores import Scores
from tasks.settings import Section
from tasks.training.loop import Batch, train_network

STUDENT_WIDTHS = {"spectral": (32, 12), "symptoms": (16, 8), "cnn": (12, 24, 48)}
STUDENT_HIDDEN = 32
MIN_BANDS = 8
TARGET_BUDGET_FRACTION = 0.85  # below 1, so that the retention threshold can be relaxed within the budget
ADJUSTMENT_INTERVAL, MULTIPLIER_STEP, MAX_MULTIPLIER = 10, 2.0, 1e4  # of the sparsity weight


class DistillationPlan(Section):
    """One call of `distil_student`, as it is also sent to a site."""

    steps: int
    budget: int  # the maximum parameter count
    final_spec: ModelSpec  # the student before slimming, with the head that counts towards `budget`


def count_min_parameters(spec: ModelSpec) -> int:
    """Returns the parameter count with one channel in each block and no gates."""
    widths = tuple((1,) * len(branch) for branch in spec.widths)
    return slimming.count_spec_parameters(spec.replace(widths=widths, gated=False))


def fit_to_budget(spec: ModelSpec, budget: int | None) -> ModelSpec:
    """Narrows the hidden layer, and then drops bands, until closing gates can reach `budget` parameters."""
    while budget and (size := count_min_parameters(spec)) > budget:
        if spec.head == "hidden" and spec.hidden > 4:
            spec = spec.replace(hidden=spec.hidden // 2)
        elif spec.model == "spectral" and spec.bands > MIN_BANDS:
            spec = spec.replace(bands=spec.bands - MIN_BANDS)
        else:
            raise FedslimError(f"max-parameters={budget} is too small: this task needs at least {size:,}.")
    return spec


def compute_teacher_targets(teacher: Network, windows: Windows, temperature: float) -> DistillationTargets:
    """Returns the targets of Eq. 14. An unlabelled window counts under the teacher's predicted class."""
    predictions, features = compute_logits(teacher, windows).argmax(1), compute_features(teacher, windows)
    labels = torch.where(windows.labels == NO_LABEL, predictions, windows.labels)
    relations = compute_relations(teacher.head, features, windows.present.float(), labels)
    has_class = torch.bincount(labels, minlength=teacher.spec.classes) > 0
    outputs, pairs = (relations.logits / temperature).softmax(1), has_class[:, None] & has_class
    return DistillationTargets(outputs, relations.prototype_relation, relations.sensitivity_relation, pairs)


def compute_gate_penalty(gates: Sequence[Tensor], sparsity_weight: float, binary_weight: float) -> Tensor:
    """Returns the last two terms of Eq. 14, for gate values in [0, 1]."""
    values = torch.cat(list(gates))
    return sparsity_weight * values.sum() + binary_weight * (values * (1 - values)).sum()


def distil_student(
    student: Network,
    teacher: Network,
    windows: Windows,
    settings: PaperSettings,
    generator: torch.Generator,
    plan: DistillationPlan,
) -> int:
    """Trains the student in place on Eq. 14, and returns how many windows passed through the optimiser.

    The sparsity weight rises for as long as the open gates exceed the budget.
    """
    targets = compute_teacher_targets(teacher, windows, settings.temperature)
    gates = [block.gate for block in slimming.get_blocks(student) if block.gate is not None]
    weights = [value for name, value in student.named_parameters() if not name.endswith(".gate")]
    multiplier, step = 1.0, 0

    def compute_loss(network: Network, batch: Batch) -> Tensor:
        loss = compute_distillation_loss(network, batch, targets, settings)
        if not gates:
            return loss
        sparsity_weight = multiplier * settings.sparsity_weight
        return loss + compute_gate_penalty(
            slimming.compute_gates(network), sparsity_weight, settings.binary_weight
        )

    def adjust_multiplier() -> None:
        nonlocal multiplier, step
        step += 1
        if gates and step % ADJUSTMENT_INTERVAL == 0:
            channels = slimming.select_channels(slimming.compute_gates(student), settings.retention_threshold)
            size = slimming.count_spec_parameters(slimming.build_slimmed_spec(plan.final_spec, channels))
            is_too_large = size > TARGET_BUDGET_FRACTION * plan.budget
            multiplier = min(multiplier * MULTIPLIER_STEP, MAX_MULTIPLIER) if is_too_large else 1.0

    rate = settings.student_learning_rate
    groups = [(weights, rate), (gates, settings.gate_learning_rate)]
    return train_network(
        student, windows, settings, generator, steps=plan.steps, learning_rate=rate, loss=compute_loss,
        groups=groups, after_step=adjust_multiplier,
    ).window_count  # fmt: skip


def compute_score_deficit(teacher: Scores, student: Scores, settings: StudentSettings) -> float:
    """Eq. 16: sums how far accuracy and rare recall fall below their tolerances. Zero passes the check."""
    checks = (
        (teacher.accuracy or 0, student.accuracy or 0, settings.accuracy_tolerance),
        (teacher.rare_recall or 0, student.rare_recall or 0, settings.rare_tolerance),
    )
    return sum(max(round(reference - tolerance - score, 9), 0) for reference, score, tolerance in checks)
