"""FedAvg: McMahan et al. 2017, Communication-Efficient Learning of Deep Networks from Decentralized Data."""

from collections.abc import Sequence

from strategies.baselines.settings import FedAvgSettings
from strategies.method import Method
from strategies.runtime.arrays import Arrays
from strategies.runtime.payloads import Reply


class FedAvg(Method):
    """Averages the sites' weights by window count."""

    Settings: type[FedAvgSettings] = FedAvgSettings
    settings: FedAvgSettings

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        return self.calibrated(self.mean_of(replies), server_round)

    def calibrated(self, weights: Arrays, server_round: int) -> Arrays:
        """Returns the weights, after `server-steps` on the calibration set if `use-calibration` is set."""
        if not self.settings.use_calibration:
            return weights
        windows = self.get_calibration_windows(labelled=True)
        return self.train_at_server(self.network(weights), windows, server_round, self.settings.server_steps)
