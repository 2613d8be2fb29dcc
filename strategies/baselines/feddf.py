"""FedDF (Lin et al. 2020): from the FedAvg mean, distil the sites' mean logits on the server's windows."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from strategies.baselines.fedavg import FedAvg
from strategies.runtime.arrays import Arrays
from strategies.runtime.payloads import Reply
from tasks.models.batch_inference import compute_logits
from tasks.models.network import Network
from tasks.training.loop import Batch

DISTILLATION_LEARNING_RATE = 1e-3


class FedDF(FedAvg):
    """FedAvg, followed in each round by `server-steps` of distillation on unlabelled calibration windows."""

    def prepare(self) -> None:
        self.windows = self.get_calibration_windows(labelled=False)

    def predict_ensemble(self, replies: Sequence[Reply]) -> Tensor:
        """Returns the softmax of the sites' mean logits, of shape (window_count, class_count).

        Each site's network sees only the sensors that the site has.
        """
        logits = [
            compute_logits(self.network(reply.arrays), self.windows.mask_sensors(torch.tensor(reply.sensors)))
            for reply in replies
        ]
        return torch.stack(logits).mean(0).softmax(1)

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        targets = self.predict_ensemble(replies)

        def compute_divergence(network: Network, batch: Batch) -> Tensor:
            log_probabilities = network(batch.samples).log_softmax(1)
            return functional.kl_div(log_probabilities, targets[batch.rows], reduction="batchmean")

        student, steps = self.network(self.mean_of(replies)), self.settings.server_steps
        weights = self.train_at_server(
            student, self.windows, server_round, steps, compute_divergence, DISTILLATION_LEARNING_RATE
        )
        return self.calibrated(weights, server_round)
