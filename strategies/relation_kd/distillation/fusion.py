"""RelationKD Eq. 10-12: rare-fault-aware fusion, and the distillation loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from strategies.relation_kd.distillation.descriptors import Descriptors, compute_relations
from strategies.relation_kd.settings import TeacherSettings
from tasks.data.windows import NO_LABEL
from tasks.models.network import Network
from tasks.training.loop import Batch


@dataclass(frozen=True)
class DistillationTargets:
    """The targets of distillation: from the sites (Eq. 12), or from the teacher (Eq. 14)."""

    outputs: Tensor  # (window_count, class_count): softened probabilities, or zeros for no target
    prototype_relation: Tensor  # (class_count, class_count)
    sensitivity_relation: Tensor  # (class_count, class_count)
    known_pairs: Tensor  # a mask of the relations' entries that have a target

    def to(self, device: torch.device) -> DistillationTargets:
        """Returns a copy on `device`."""
        return DistillationTargets(*(value.to(device) for value in vars(self).values()))


def _normalize_sum(weights: Tensor, dim: int) -> Tensor:
    return weights / weights.sum(dim, keepdim=True).clamp(min=1e-30)


def compute_fusion_weights(sites: Sequence[Descriptors], settings: TeacherSettings) -> Tensor:
    """Eq. 10: alpha, of shape (site_count, class_count). A column sums to 1, or to 0 if no site has it."""
    counts = torch.stack([site.counts for site in sites])
    scores = (
        settings.scarcity_weight / (math.e + counts).log()
        + settings.reliability_weight * torch.stack([site.reliability for site in sites])
        - settings.dispersion_weight * torch.stack([site.dispersion for site in sites])
    )
    return scores.masked_fill(counts == 0, -math.inf).softmax(0).nan_to_num(0)


def fuse_descriptors(
    sites: Sequence[Descriptors], alpha: Tensor, anchor_labels: Tensor
) -> DistillationTargets:
    """Eq. 11, with `outputs` of shape (anchor_count, class_count).

    A site's output is weighted by its alpha for the anchor's label. For an unlabelled anchor, each class's
    probability is weighted by the alpha of that class.
    """
    outputs = torch.stack([site.outputs for site in sites])
    by_anchor = (alpha[:, anchor_labels.clamp(min=0), None] * outputs).sum(0)
    by_column = _normalize_sum((alpha[:, None] * outputs).sum(0), 1)
    pairs = _normalize_sum(alpha[:, :, None] * alpha[:, None], 0)
    return DistillationTargets(
        outputs=torch.where((anchor_labels == NO_LABEL)[:, None], by_column, by_anchor),
        prototype_relation=(pairs * torch.stack([site.prototype_relation for site in sites])).sum(0),
        sensitivity_relation=(pairs * torch.stack([site.sensitivity_relation for site in sites])).sum(0),
        known_pairs=pairs.sum(0) > 0,
    )


def compute_distillation_loss(
    network: Network, batch: Batch, targets: DistillationTargets, settings: TeacherSettings
) -> Tensor:
    """Eq. 12, and the first four terms of Eq. 14. `batch.rows` indexes `targets.outputs`."""
    outputs, is_labelled = targets.outputs[batch.rows], batch.labels != NO_LABEL
    # In the relations, an unlabelled window counts under its target's most probable class.
    labels = torch.where(is_labelled, batch.labels, outputs.argmax(1))
    relations = compute_relations(network.head, *network.encode(batch.samples), labels)
    supervised = (functional.cross_entropy(relations.logits, labels, reduction="none") * is_labelled).sum()
    softened = (relations.logits / settings.temperature).log_softmax(1)
    divergence = functional.kl_div(softened, outputs, reduction="batchmean")
    in_batch = torch.bincount(labels, minlength=outputs.shape[1]) > 0
    pair_mask = targets.known_pairs & in_batch[:, None] & in_batch

    def sum_errors(relation: Tensor, target: Tensor) -> Tensor:
        return ((relation - target).square() * pair_mask).sum()

    return (
        settings.label_weight * supervised / is_labelled.sum().clamp(min=1)
        + settings.output_weight * settings.temperature**2 * divergence
        + settings.prototype_weight * sum_errors(relations.prototype_relation, targets.prototype_relation)
        + settings.sensitivity_weight
        * sum_errors(relations.sensitivity_relation, targets.sensitivity_relation)
    )
