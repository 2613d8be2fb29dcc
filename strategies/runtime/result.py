"""A run's progress through its rounds, and its result."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.serverapp.strategy import Result

from tasks.data.task import Task
from tasks.diagnosis.knowledge import DiagnosisParameters
from tasks.files import write_atomically
from tasks.models.stored import StoredNetwork
from tasks.scores import ConfusionMatrix

if TYPE_CHECKING:
    from tasks.models.network import Network


@dataclass
class Progress:
    """The history of the completed rounds, and the state of early stopping."""

    history: list[dict[str, Any]] = field(default_factory=list)  # a row for each round
    best_f1: float = -1.0
    stale_rounds: int = 0  # since `best_f1` last rose
    stopped: bool = False

    def record_score(self, macro_f1: float | None) -> None:
        """Updates `best_f1` and `stale_rounds` with a round's validation score, if it has one."""
        if macro_f1 is not None:
            self.stale_rounds = 0 if macro_f1 > self.best_f1 else self.stale_rounds + 1
            self.best_f1 = max(self.best_f1, macro_f1)


@dataclass
class TrainedModel:
    """What a method's `finish` returns. `network` is exported, and is scored unless there is `personal`."""

    network: Network | StoredNetwork
    validation: dict[str, ConfusionMatrix]  # by site, of that site's final model
    teacher: Network | None = None
    personal: dict[str, Network] = field(default_factory=dict)  # by site, where sites share no model
    knowledge: DiagnosisParameters | None = None  # for `unknown`, and for other machines

    def to_onnx(self, task: Task) -> bytes:
        """Returns `network` and `knowledge` as a serialised ONNX model."""
        from tasks.export.model_export import to_onnx

        return to_onnx(StoredNetwork.from_network(self.network), task, self.knowledge)


@dataclass(kw_only=True, repr=False)
class MethodResult(Result):
    """Flower's `Result`, whose `arrays` are the final model's weights, and the model itself."""

    model: TrainedModel
    task: Task

    def export(self, path: Path | str) -> None:
        """Writes the final model as an ONNX file, which `fedslim predict` and `fedslim.load` open."""
        write_atomically(Path(path), self.model.to_onnx(self.task))
