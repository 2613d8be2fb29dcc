"""Control: the textbook rules of envelope and order analysis, with no training.

It has the same speed, bearing and baseline as the other methods, and so the same symptoms. Each symptom
stands for a kind of fault, and a class is taken to be of that kind if its name says so.
"""

import re
from collections.abc import Sequence

import numpy as np
from flwr.app import ArrayRecord, Message

from strategies.base import BaseMethod
from strategies.baselines.settings import EnvelopeRuleSettings
from strategies.runtime.arrays import WEIGHTS, Arrays, add_prefix, select_prefix
from strategies.runtime.payloads import Config, Reply
from strategies.runtime.result import TrainedModel
from tasks.errors import FedslimError
from tasks.features.symptoms import SYMPTOMS
from tasks.models.spec import build_model_spec
from tasks.models.stored import StoredNetwork
from tasks.signal.tables import to_float32

# The first pattern that a class's name matches gives its symptoms.
RULES = {
    r"outer|\bor\b|bpfo": ("outer",),
    r"inner|\bir\b|bpfi": ("inner",),
    r"ball|roll|bsf": ("ball", "impacts"),  # a damaged ball's impacts often show no line
    r"volt|phase|electr|stator": ("electrical",),
    r"balanc": ("shaft",),
    r"align|loose|bent": ("harmonics",),
    r"\bbars?\b": ("modulation",),
}
LOGIT_SCALE = 8  # turns a symptom's share into a logit


def match_symptoms(class_name: str) -> tuple[str, ...]:
    """Returns the symptoms of the first rule that matches a fault's name, or none."""
    words = re.sub(r"[\W_]", " ", class_name.lower())
    return next((symptoms for pattern, symptoms in RULES.items() if re.search(pattern, words)), ())


class EnvelopeRule(BaseMethod):
    """Builds a linear map from symptoms to classes out of the class names, with no message to any site."""

    Settings = EnvelopeRuleSettings
    uploads = ()
    max_rounds = 1

    def prepare(self) -> None:
        spec = build_model_spec(self.settings, self.task, "symptoms")
        self.spec = spec.replace(widths=((),), head="linear")

    def build_train_messages(self, server_round: int, arrays: ArrayRecord, config: Config) -> list[Message]:
        return []

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        classes = self.task.classes
        matches = [("none",) if name == self.task.healthy else match_symptoms(name) for name in classes]
        weights = to_float32([[symptom in match for symptom in SYMPTOMS] for match in matches])
        if weights.any(1).sum() < 2:
            raise FedslimError(
                "envelope-rule goes by the classes' names, and needs names such as healthy, inner, "
                f"outer or ball. The classes are {', '.join(classes)}."
            )
        if unmatched := ", ".join(name for name, match in zip(classes, matches, strict=True) if not match):
            self.federation.warn(f"No rule fits the name of {unmatched}, so that is never the answer.")
        biases = np.where(weights.any(1), 0, -LOGIT_SCALE).astype(np.float32)
        return add_prefix(WEIGHTS, {"head.output.weight": LOGIT_SCALE * weights, "head.output.bias": biases})

    def finish(self) -> TrainedModel:
        return TrainedModel(StoredNetwork(self.spec, select_prefix(WEIGHTS, self.arrays)), {})
