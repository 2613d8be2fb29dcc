"""Control: the server trains on its calibration set alone. Sites only score the model."""

from collections.abc import Sequence

from flwr.app import ArrayRecord, Message

from strategies.baselines.settings import CalibrationOnlySettings
from strategies.method import Method
from strategies.runtime.arrays import Arrays
from strategies.runtime.payloads import EVALUATE, Config, Reply
from strategies.runtime.replies import check_confusion_only


class ServerTraining(Method):
    """A method whose rounds ask the sites only for validation counts."""

    uploads: tuple[str, ...] = ()

    def build_train_messages(self, server_round: int, arrays: ArrayRecord, config: Config) -> list[Message]:
        return self.federation.build_messages(EVALUATE, arrays, config)

    def check(self, reply: Reply) -> None:
        check_confusion_only(reply)


class CalibrationOnly(ServerTraining):
    """Trains on the labelled calibration set for `server-steps` each round."""

    Settings = CalibrationOnlySettings
    settings: CalibrationOnlySettings

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        network, windows = self.network(self.arrays), self.get_calibration_windows(labelled=True)
        return self.train_at_server(network, windows, server_round, self.settings.server_steps)
