"""RelationKD Eq. 2-9: class-balanced training, and the descriptors that a site uploads."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from strategies.runtime.arrays import Arrays, InvalidReplyError, add_prefix, require_shapes, select_prefix
from tasks.models.batch_inference import compute_features, compute_logits
from tasks.models.network import Network
from tasks.models.tensors import Windows

DESCRIPTORS = "descriptors"
EPSILON = 1e-6


def compute_class_weights(counts: Tensor, exponent: float) -> Tensor:
    """Eq. 2, of shape (class_count,). A class with no window gets zero, or it would dominate the sum."""
    weights = (counts + EPSILON) ** -exponent * (counts > 0)
    return weights / weights.sum()


def compute_balanced_cross_entropy(logits: Tensor, labels: Tensor, class_weights: Tensor) -> Tensor:
    """Returns the mean over the rows of each one's cross-entropy times its class's weight."""
    return (class_weights[labels] * functional.cross_entropy(logits, labels, reduction="none")).mean()


def compute_class_means(values: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Averages (row_count, width) to (class_count, width). A class with no row gets zeros."""
    members = functional.one_hot(labels, class_count).T.to(values.dtype)
    return members @ values / members.sum(1, keepdim=True).clamp(min=1)


def compute_cosine_similarities(rows: Tensor) -> Tensor:
    """Returns the cosine of each pair of rows, of shape (row_count, row_count). A zero row gives zeros."""
    unit = functional.normalize(rows, dim=1)
    return unit @ unit.T


@dataclass(frozen=True)
class Relations:
    """A head's logits for some windows, and the relations between their classes."""

    logits: Tensor  # (window_count, class_count)
    prototypes: Tensor  # Eq. 4: (class_count, feature_count)
    prototype_relation: Tensor  # Eq. 5: (class_count, class_count)
    sensitivity_relation: Tensor  # Eq. 6 and 7: (class_count, class_count)


def compute_relations(head: nn.Module, features: Tensor, present: Tensor, labels: Tensor) -> Relations:
    """Eq. 4-7 for `features` (window_count, feature_count) and sensor mask (window_count, sensor_count).

    The result is differentiable if `features` requires a gradient, which for Eq. 6 is of second order.
    """
    is_training = features.requires_grad
    with torch.enable_grad():
        inputs = features if is_training else features.detach().requires_grad_()
        logits = head(inputs, present)
        true_logit_sum = logits.gather(1, labels[:, None]).sum()
        (gradients,) = torch.autograd.grad(true_logit_sum, inputs, create_graph=is_training)
    prototypes = compute_class_means(functional.normalize(features, dim=1), labels, logits.shape[1])
    sensitivities = compute_class_means(functional.normalize(gradients, dim=1), labels, logits.shape[1])
    similarities = map(compute_cosine_similarities, (prototypes, sensitivities))
    return Relations(logits if is_training else logits.detach(), prototypes, *similarities)


@dataclass(frozen=True)
class Descriptors:
    """Algorithm 1's Z_k. A class that the site lacks or withholds has zeros."""

    outputs: Tensor  # Eq. 3: (anchor_count, class_count)
    prototype_relation: Tensor  # (class_count, class_count)
    sensitivity_relation: Tensor  # (class_count, class_count)
    counts: Tensor  # (class_count,)
    reliability: Tensor  # Eq. 8: (class_count,)
    dispersion: Tensor  # Eq. 9: (class_count,)

    def to_arrays(self) -> Arrays:
        """Returns the fields under the prefix DESCRIPTORS."""
        return add_prefix(DESCRIPTORS, {name: value.cpu().numpy() for name, value in vars(self).items()})

    @classmethod
    def from_arrays(
        cls, arrays: Arrays, anchor_count: int, class_count: int, window_count: int
    ) -> Descriptors:
        """Inverts `to_arrays`. Raises InvalidReplyError for a wrong shape or invalid class counts."""
        values = select_prefix(DESCRIPTORS, arrays)
        shapes = [(anchor_count, class_count), *[(class_count, class_count)] * 2, *[(class_count,)] * 3]
        require_shapes(values, dict(zip(cls.__dataclass_fields__, shapes, strict=True)))
        if (counts := values["counts"]).min() < 0 or counts.sum() > window_count:
            raise InvalidReplyError(f"sent the class counts {counts.tolist()} for {window_count} windows")
        return cls(**{name: torch.tensor(value, dtype=torch.float32) for name, value in values.items()})


def compute_descriptors(
    network: Network, windows: Windows, anchors: Windows, temperature: float
) -> Descriptors:
    """Eq. 3-9: the outputs on the server's `anchors`, and all else from the site's `windows`."""
    class_count, labels = network.spec.classes, windows.labels
    anchor_logits, features = compute_logits(network, anchors), compute_features(network, windows)
    relations = compute_relations(network.head, features, windows.present.float(), labels)
    counts = windows.count_labels(class_count).float()
    entropy = torch.special.entr((relations.logits / temperature).softmax(1)).sum(1, keepdim=True)
    mean_entropy = compute_class_means(entropy, labels, class_count)[:, 0]
    offsets = functional.normalize(features, dim=1) - relations.prototypes[labels]
    return Descriptors(
        outputs=(anchor_logits / temperature).softmax(1),
        prototype_relation=relations.prototype_relation,
        sensitivity_relation=relations.sensitivity_relation,
        counts=counts,
        reliability=(1 - mean_entropy / math.log(class_count)) * (counts > 0),
        dispersion=compute_class_means(offsets.square().sum(1, keepdim=True), labels, class_count)[:, 0],
    )
