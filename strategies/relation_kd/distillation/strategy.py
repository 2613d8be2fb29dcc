"""RelationKD's teacher and student at the server: as published, and as the second stage of our default."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Message

from strategies.method import Method
from strategies.relation_kd import STUDENT_STAGES
from strategies.relation_kd.distillation import fusion
from strategies.relation_kd.distillation.client import ANCHORS, RelationClient
from strategies.relation_kd.distillation.descriptors import DESCRIPTORS, Descriptors
from strategies.relation_kd.distillation.head import fit_head
from strategies.relation_kd.distillation.moments import MOMENTS
from strategies.relation_kd.distillation.slimming import StudentTrainer
from strategies.relation_kd.distillation.student import STUDENT_HIDDEN, STUDENT_WIDTHS, fit_to_budget
from strategies.relation_kd.settings import PaperSettings, RelationKDSettings
from strategies.relation_kd.withholding import warn_withheld_classes
from strategies.runtime.arrays import WEIGHTS, Arrays, require_shapes, shapes_of
from strategies.runtime.payloads import Config, Reply, to_record
from strategies.runtime.result import TrainedModel
from tasks.models.network import Network
from tasks.models.spec import ModelSpec, build_model_spec

MAX_ANCHORS = 200


class PaperRelationKD(Method):
    """Algorithm 1: sites upload descriptors, and the server trains a teacher and slims a student."""

    Settings: type[PaperSettings] = PaperSettings
    settings: PaperSettings
    client = RelationClient
    uploads: tuple[str, ...] = (DESCRIPTORS,)
    finish_announcement = "Distilling and slimming the student"

    @classmethod
    def get_uploads(cls, settings: Any) -> tuple[str, ...]:
        return (*cls.uploads, WEIGHTS) if settings.share_weights else cls.uploads

    def list_stages(self) -> list[str]:
        return list(STUDENT_STAGES)

    def prepare(self) -> None:
        self.spec = self.spec.replace(head="hidden")  # behind a linear head, Eq. 6 is constant
        self.student_spec = fit_to_budget(self.build_student_spec(), self.settings.max_parameters)
        if not self.settings.share_weights:
            hint = ", or let sites upload weights with --set share-weights=true"
            self.get_calibration_windows(labelled=False, hint=hint)
        window_count = len(self.server.training)
        self.anchor_rows = torch.linspace(0, window_count - 1, min(window_count, MAX_ANCHORS)).round().long()
        warn_withheld_classes(self.federation)

    def build_student_spec(self) -> ModelSpec:
        """Returns the student's architecture before slimming."""
        model = "symptoms" if self.spec.model == "symptoms" else self.settings.student_model
        widths = (STUDENT_WIDTHS[model],) * len(self.spec.widths)
        return build_model_spec(self.settings, self.task, model).replace(widths=widths, hidden=STUDENT_HIDDEN)

    def build_train_messages(self, server_round: int, arrays: ArrayRecord, config: Config) -> list[Message]:
        anchors = self.server.training.samples[self.anchor_rows].cpu().numpy().astype(np.float16)
        record = ArrayRecord({**arrays, **to_record({ANCHORS: anchors})})
        return super().build_train_messages(server_round, record, config)

    def _read_descriptors(self, reply: Reply) -> Descriptors:
        anchor_count, class_count = len(self.anchor_rows), len(self.task.classes)
        return Descriptors.from_arrays(reply.arrays, anchor_count, class_count, reply.examples)

    def check(self, reply: Reply) -> None:
        self._read_descriptors(reply)
        weights = {name: value for name, value in reply.arrays.items() if not name.startswith(DESCRIPTORS)}
        require_shapes(weights, shapes_of(self.arrays) if self.settings.share_weights else {})

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        """Fuses the descriptors (Eq. 10 and 11), and trains the teacher on the result (Eq. 12)."""
        descriptors = [self._read_descriptors(reply) for reply in replies]
        alpha = fusion.compute_fusion_weights(descriptors, self.settings)
        sites = [reply.site for reply in replies]
        self.details["fusion_weights"] = dict(zip(sites, alpha.tolist(), strict=True))
        weights = self.mean_of(replies) if self.settings.share_weights else self.arrays
        if not len(windows := self.server.training):
            return weights
        fused = fusion.fuse_descriptors(descriptors, alpha, windows.labels[self.anchor_rows].cpu())
        outputs = torch.zeros(len(windows), len(self.task.classes))
        outputs[self.anchor_rows] = fused.outputs
        targets = replace(fused, outputs=outputs).to(self.server.device)
        loss = partial(fusion.compute_distillation_loss, targets=targets, settings=self.settings)
        teacher = self.network(weights)
        return self.train_at_server(teacher, windows, server_round, self.settings.server_steps, loss)

    def finalize_network(self, network: Network) -> Network:
        """Returns a teacher or student in the form in which it is checked and exported."""
        return network

    def finish(self) -> TrainedModel:
        teacher = self.finalize_network(self.network(self.arrays))
        return StudentTrainer(self, self.settings, teacher, self.student_spec, self.finalize_network).run()


class SecondStage(PaperRelationKD):
    """The teacher and student of `RelationKD`, for a fault that only one site has seen.

    The paper's method distils on the server's windows, so it barely learns a class that has none there. Here
    the teacher and the student each get a head solved from the sites' class moments, which needs no window.
    """

    Settings = RelationKDSettings
    settings: RelationKDSettings
    uploads = (DESCRIPTORS, MOMENTS)
    start_announcement = (
        "Training the teacher. Its rare recall can stay low until its head is solved, after the rounds"
    )
    finish_announcement = "Slimming the student, and solving its head for every class that the sites know"

    def build_student_spec(self) -> ModelSpec:
        spec = super().build_student_spec()
        return spec.replace(head="fitted") if self.settings.fitted_head else spec

    def finalize_network(self, network: Network) -> Network:
        return fit_head(self, network, self.settings) if self.settings.fitted_head else network
