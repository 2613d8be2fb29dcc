"""The server-side interface of a method: what an author declares, overrides and can read.

`round_loop` calls the hooks in this order:

    prepare, then build_initial_arrays or, in a resumed run, restore
    each round: config, build_train_messages, check (each reply), aggregate, can_stop_early, state
    finish
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from flwr.app import ArrayRecord, Message
from flwr.serverapp.strategy import Strategy

from strategies.base_client import BaseClient
from strategies.runtime.arrays import WEIGHTS, Arrays, require_shapes, select_weight_shapes
from strategies.runtime.federation import Federation
from strategies.runtime.payloads import SPEC, TRAIN, Config, Reply
from strategies.runtime.result import Progress, TrainedModel
from strategies.settings import MethodSettings
from tasks.data.task import Task
from tasks.models.spec import ModelSpec
from tasks.training.site_data import SiteData


class MethodHooks(Strategy):
    """The hooks of every method. Subclass `Method`, which leaves only `aggregate` to be written."""

    # Declared by the author.
    Settings: type[MethodSettings] = MethodSettings
    client: type[BaseClient] = BaseClient
    uploads: tuple[str, ...] = (WEIGHTS,)  # the array prefixes that sites may send
    start_announcement: ClassVar[str] = ""  # shown before the rounds
    finish_announcement: ClassVar[str] = "Scoring the model"  # shown after them

    # Set before `prepare` is called.
    name: str  # for error messages
    settings: MethodSettings
    federation: Federation  # the sites, and further exchanges with them
    task: Task  # the classes, sensors, sample rate and window
    spec: ModelSpec  # the network's architecture
    server: SiteData  # the server's calibration set and test set
    arrays: Arrays  # what the current round broadcasts
    details: dict[str, Any]  # JSON values for the checkpoint and for result.json
    history_columns: dict[str, Any]  # further columns for the round's row in history.csv
    progress: Progress

    @property
    def rounds_done(self) -> int:
        """The number of completed rounds."""
        return len(self.progress.history)

    @classmethod
    def get_uploads(cls, settings: MethodSettings) -> tuple[str, ...]:
        """Returns `uploads`. Override it if they depend on the settings."""
        return cls.uploads

    def prepare(self) -> None:
        """Sets up a new or resumed run. Raises FedslimError if the method can't run on the task."""

    def build_initial_arrays(self) -> Arrays:
        """Returns what the first round broadcasts."""
        return {}

    def config(self, server_round: int) -> Config:
        """Returns the config that the round's messages carry."""
        return {"server-round": server_round, SPEC: self.spec}

    def build_train_messages(self, server_round: int, arrays: ArrayRecord, config: Config) -> list[Message]:
        """Builds the round's messages: by default a `train` message for every site."""
        return self.federation.build_messages(TRAIN, arrays, config)

    def check(self, reply: Reply) -> None:
        """Raises InvalidReplyError to drop a round's reply. By default it must hold exactly the weights."""
        require_shapes(reply.arrays, select_weight_shapes(self.arrays))

    @abstractmethod
    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        """Returns what the next round broadcasts. `replies` have passed `check`, and are sorted by site."""

    def can_stop_early(self, server_round: int) -> bool:
        """Returns whether `patience` may end the run after this round."""
        return True

    def state(self) -> Arrays:
        """Returns what a checkpoint must hold besides `arrays`, `spec` and `details`."""
        return {}

    def restore(self, state: Arrays) -> None:
        """Loads what `state` returned."""

    @abstractmethod
    def finish(self) -> TrainedModel:
        """Runs the steps after the last round, and returns the final model."""
