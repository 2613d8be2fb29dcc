"""The end of Algorithm 1: distil, slim, check at the sites, and relax until the check is met."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property

from strategies.method import Method
from strategies.relation_kd.distillation.student import (
    DistillationPlan,
    compute_score_deficit,
    count_min_parameters,
    distil_student,
)
from strategies.relation_kd.settings import PaperSettings
from strategies.runtime.arrays import WEIGHTS, add_prefix, require_shapes, select_prefix, shapes_of
from strategies.runtime.payloads import SPEC, Reply
from strategies.runtime.result import TrainedModel
from tasks.models.network import Network, build_network
from tasks.models.slimming import compute_gates, find_min_threshold, prune_channels, select_channels
from tasks.models.spec import ModelSpec
from tasks.randomness import derive_seed
from tasks.scores import ConfusionMatrix, Scores, compute_pooled_scores
from tasks.training.loop import torch_generator

TEACHER, PLAN, DISTIL = "teacher", "plan", "train.distil"
THRESHOLD_STEP = 0.05  # of each relaxation; Table 3
SITE_EXCHANGES = 2  # for each stage of distillation, when the sites do it


@dataclass
class StudentTrainer:
    """Distils a gated student from the teacher, and removes its closed channels."""

    method: Method
    settings: PaperSettings
    teacher: Network
    final_spec: ModelSpec  # the student before slimming, with the head that counts towards the budget
    finalize_network: Callable[[Network], Network]  # gives a slimmed student that head

    @cached_property
    def budget(self) -> int:
        """The student's maximum parameter count."""
        scaled_size = int(self.settings.size_ratio * self.teacher.parameter_count)
        return self.settings.max_parameters or max(scaled_size, count_min_parameters(self.final_spec))

    def run(self) -> TrainedModel:
        """Returns the first student that passes Eq. 16, or else the closest, and records the check."""
        method, settings = self.method, self.settings
        teacher_scores = self._score(method.evaluate_at_sites(self.teacher))
        spec = self.final_spec.replace(head="hidden", gated=True)
        gated = build_network(spec, method.server.device, derive_seed(settings.seed, "student"))
        self._distil(gated, settings.student_steps, "gated")
        gates = [gate.detach() for gate in compute_gates(gated)]
        min_threshold = find_min_threshold(self.final_spec, gates, self.budget)

        candidates: list[tuple[float, float, TrainedModel]] = []
        for attempt in range(settings.relaxations + 1):
            threshold = max(settings.retention_threshold - THRESHOLD_STEP * attempt, min_threshold)
            student = prune_channels(gated, select_channels(gates, threshold))
            self._distil(student, max(settings.student_steps // 2, 1) * (attempt + 1), str(attempt))
            student = self.finalize_network(student)
            validation = method.evaluate_at_sites(student)
            deficit = compute_score_deficit(teacher_scores, self._score(validation), settings)
            candidates.append((deficit, min(threshold, 1), TrainedModel(student, validation, self.teacher)))
            if not deficit:
                break
        deficit, threshold, model = min(candidates, key=lambda candidate: candidate[0])
        student_scores = self._score(model.validation)
        method.details["gates"] = [gate.tolist() for gate in gates]
        method.details["preservation"] = {
            "met": not deficit and teacher_scores.accuracy is not None,
            "attempts": len(candidates),
            "threshold": threshold,
            "budget": self.budget,
            "teacher": asdict(teacher_scores),
            "student": asdict(student_scores),
        }
        self._report_check(deficit, teacher_scores, student_scores)
        return model

    def _score(self, confusions: dict[str, ConfusionMatrix]) -> Scores:
        return compute_pooled_scores(confusions.values(), self.method.task.rare_indices)

    def _distil(self, student: Network, steps: int, stage: str) -> None:
        """Trains the student in place: on the calibration set, or without one by FedAvg at the sites."""
        federation, settings, teacher = self.method.federation, self.settings, self.teacher
        plan = DistillationPlan(steps=steps, budget=self.budget, final_spec=self.final_spec)
        if len(windows := self.method.server.training):
            generator = torch_generator(settings.seed, "student", stage)
            window_count = distil_student(student, teacher, windows, settings, generator, plan)
            federation.traffic.trained_windows += window_count
            return

        def check(reply: Reply) -> None:
            require_shapes(reply.arrays, shapes_of(add_prefix(WEIGHTS, student.to_arrays())))

        plan = plan.replace(steps=max(steps // SITE_EXCHANGES, 1))
        for index in range(SITE_EXCHANGES):
            arrays = add_prefix(WEIGHTS, student.to_arrays()) | add_prefix(TEACHER, teacher.to_arrays())
            config = {"attempt": f"{stage}.{index}", PLAN: plan, SPEC: student.spec, TEACHER: teacher.spec}
            replies = federation.ask(DISTIL, arrays, config, check)
            student.load(select_prefix(WEIGHTS, self.method.mean_of(replies)))

    def _report_check(self, deficit: float, teacher: Scores, student: Scores) -> None:
        warn = self.method.federation.warn
        if teacher.accuracy is None or student.accuracy is None:
            warn("The preservation check could not be made: no site has a validation window.")
        elif deficit:
            rare_recall = ""
            if teacher.rare_recall is not None:
                rare_recall = f", and rare recall {student.rare_recall:.1%} against {teacher.rare_recall:.1%}"
            warn(
                f"The preservation check was NOT met within {self.budget:,} parameters: on the sites' "
                f"validation windows the student's accuracy is {student.accuracy:.1%} against the teacher's "
                f"{teacher.accuracy:.1%}{rare_recall}. Raise `max-parameters` for a closer match."
            )
