"""RelationKD at a site: class-balanced training, and the descriptors and moments that it uploads."""

from functools import partial

import torch
from torch import Tensor

from strategies.base_client import Action
from strategies.client import SiteClient
from strategies.relation_kd.distillation import descriptors
from strategies.relation_kd.distillation.head import MOMENTS_ACTION, upload_moments
from strategies.relation_kd.distillation.shareable import select_shareable_windows
from strategies.relation_kd.distillation.slimming import DISTIL, PLAN, TEACHER
from strategies.relation_kd.distillation.student import DistillationPlan, distil_student
from strategies.relation_kd.settings import PaperSettings
from strategies.runtime.arrays import WEIGHTS, add_prefix
from strategies.runtime.payloads import Request, Upload
from strategies.runtime.records import decode_model
from tasks.models.network import Network
from tasks.models.tensors import Windows
from tasks.training.loop import Batch, Loss

ANCHORS = "anchors"  # the calibration windows that the sites score


class RelationClient(SiteClient):
    """Trains the broadcast teacher with a class-balanced loss (Eq. 2), and uploads its descriptors."""

    settings: PaperSettings

    def actions(self) -> dict[str, Action]:
        return super().actions() | {MOMENTS_ACTION: partial(upload_moments, self), DISTIL: self.distil}

    def loss(self, network: Network, request: Request) -> Loss:
        counts = self.site.training.count_labels(self.class_count)
        weights = descriptors.compute_class_weights(counts, self.settings.balance_exponent)
        # Without the mask, a site also learns that the classes it lacks never occur.
        mask = -1e4 * (weights == 0) * self.settings.mask_absent_classes

        def compute_loss(network: Network, batch: Batch) -> Tensor:
            logits = network(batch.samples) + mask
            return descriptors.compute_balanced_cross_entropy(logits, batch.labels, weights)

        return compute_loss

    def on_train(self, request: Request) -> Upload:
        network = self.network(request)
        confusion = self.validate(network)
        window_count = self.train(network, request, self.loss(network, request))
        samples = torch.tensor(request.arrays[ANCHORS], dtype=torch.float32, device=self.site.device)
        # The local model has not learned from a sensor that the site lacks.
        anchors = Windows(samples, torch.zeros(len(samples))).mask_sensors(self.site.training.present.any(0))
        windows, temperature = select_shareable_windows(self.site), self.settings.temperature
        arrays = descriptors.compute_descriptors(network, windows, anchors, temperature).to_arrays()
        if self.settings.share_weights:
            arrays |= add_prefix(WEIGHTS, network.to_arrays())
        return Upload(arrays, window_count, confusion)

    def distil(self, request: Request) -> Upload:
        """Distils the student on the site's windows, for a server with no calibration set, and uploads it."""
        student, teacher = self.network(request), self.network(request, TEACHER, TEACHER)
        generator, plan = self.create_generator(request), decode_model(request.config, PLAN, DistillationPlan)
        window_count = distil_student(student, teacher, self.site.training, self.settings, generator, plan)
        return Upload(add_prefix(WEIGHTS, student.to_arrays()), window_count)
