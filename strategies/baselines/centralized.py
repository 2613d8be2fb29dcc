"""Control, for simulations only: the sites' raw windows are pooled with the server's and trained on there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from strategies.base_client import Action
from strategies.baselines.calibration_only import ServerTraining
from strategies.client import SiteClient
from strategies.relation_kd.distillation import descriptors
from strategies.runtime.arrays import RAW_WINDOWS, Arrays, require_shapes
from strategies.runtime.payloads import Reply, Request, Upload
from tasks.models.network import Network
from tasks.models.tensors import Windows
from tasks.training.loop import Batch, count_steps

SEND_WINDOWS = "query.windows"
SAMPLES, LABELS = f"{RAW_WINDOWS}/samples", f"{RAW_WINDOWS}/labels"


class PoolingClient(SiteClient):
    """Uploads the site's raw training windows."""

    def actions(self) -> dict[str, Action]:
        return super().actions() | {SEND_WINDOWS: self.send_windows}

    def send_windows(self, request: Request) -> Upload:
        """Uploads samples of shape (window_count, sensor_count, window), and their labels."""
        windows = self.site.training
        return Upload({SAMPLES: windows.samples.cpu().numpy(), LABELS: windows.labels.cpu().numpy()})


class Centralized(ServerTraining):
    """Trains on the pooled windows of all sites, with a class-balanced loss."""

    client = PoolingClient
    uploads = (RAW_WINDOWS,)

    def prepare(self) -> None:
        def check(reply: Reply) -> None:
            shape = (reply.examples, len(self.spec.widths), self.spec.window)
            require_shapes(reply.arrays, {SAMPLES: shape, LABELS: shape[:1]})

        uploads = [reply.arrays for reply in self.federation.ask(SEND_WINDOWS, {}, {}, check)]
        calibration = self.server.training.labelled
        samples, labels = (
            torch.cat([*(torch.from_numpy(arrays[name]).to(values.device) for arrays in uploads), values])
            for name, values in ((SAMPLES, calibration.samples), (LABELS, calibration.labels))
        )
        self.windows = Windows(samples, labels)

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        windows, class_count = self.windows, len(self.task.classes)
        steps = count_steps(self.settings.local_epochs, len(windows), self.settings.batch_size)
        weights = descriptors.compute_class_weights(windows.count_labels(class_count), 1) * class_count

        def compute_loss(network: Network, batch: Batch) -> Tensor:
            return descriptors.compute_balanced_cross_entropy(network(batch.samples), batch.labels, weights)

        return self.train_at_server(self.network(self.arrays), windows, server_round, steps, compute_loss)
