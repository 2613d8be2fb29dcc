"""Classifier heads: `features` of (rows, total width) and `present` of (rows, sensors) in, logits out."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class LearnedHead(nn.Module):
    """A linear layer, after a hidden ReLU layer if `hidden_width` is given."""

    def __init__(self, input_width: int, hidden_width: int | None, class_count: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(input_width, hidden_width) if hidden_width else None
        self.output = nn.Linear(hidden_width or input_width, class_count)

    def forward(self, features: Tensor, present: Tensor) -> Tensor:
        return self.output(self.hidden(features).relu() if self.hidden else features)


class FittedHead(nn.Module):
    """One linear discriminant for each sensor. It sums the log probabilities of the sensors present."""

    known: Tensor
    fallback: Tensor

    def __init__(self, widths: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.widths = list(widths)
        self.sensors = nn.ModuleList(nn.Linear(width, class_count) for width in widths)
        if len(widths) > 1:
            # A sensor contributes `fallback` for each class that it was not fitted on.
            self.register_buffer("known", torch.ones(len(widths), class_count))
            self.register_buffer("fallback", torch.zeros(class_count))

    def forward(self, features: Tensor, present: Tensor) -> Tensor:
        if len(self.widths) == 1:
            return self.sensors[0](features)
        parts = zip(self.sensors, features.split(self.widths, 1), strict=True)
        log_probs = torch.stack([linear(part) for linear, part in parts], 1).log_softmax(2)
        return (torch.where(self.known > 0, log_probs, self.fallback) * present[:, :, None]).sum(1)
