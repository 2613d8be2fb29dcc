"""fedslim's default method: one exchange of class statistics, and then optionally a teacher and a student."""

from collections.abc import Mapping, Sequence

from flwr.app import ArrayRecord, ConfigRecord, Message

from strategies.base import BaseMethod, EvaluateFn
from strategies.relation_kd import STATISTICS_STAGE
from strategies.relation_kd.settings import RelationKDSettings
from strategies.relation_kd.statistics.client import (
    STATISTICS,
    StatisticsClient,
    compute_server_record,
    parse_statistics,
)
from strategies.relation_kd.statistics.handshake import ParentStatistics, UpdateHandshake
from strategies.relation_kd.statistics.storage import SiteRecord, StoredStatistics
from strategies.relation_kd.withholding import (
    TooFewSamplesError,
    require_known_classes,
    warn_withheld_classes,
)
from strategies.runtime.arrays import WEIGHTS, Arrays, add_prefix
from strategies.runtime.payloads import TRAIN, Config, Reply
from strategies.runtime.result import MethodResult, TrainedModel
from tasks.data.task import SERVER, UNLABELLED
from tasks.diagnosis.pooling import AggregatedStatistics
from tasks.errors import FedslimError


class RelationKD(BaseMethod):
    """Names a fault that only one site has seen, on any site's machine.

    The first stage loads the statistics that a parent run stored, requests those of all other sites, and fits
    a model in closed form. The second is the paper's: it needs a calibration set or `share-weights`, and
    replaces the network with a student.
    """

    Settings = RelationKDSettings
    settings: RelationKDSettings
    client = StatisticsClient
    uploads = (STATISTICS,)
    start_announcement = "Gathering the sites' class statistics"

    parent: ParentStatistics | None = None  # set it before `start` to continue a finished run
    handshake: UpdateHandshake | None = None  # exists once a run with a parent has connected
    aggregated: AggregatedStatistics  # exists once the first stage has fitted its model

    def connect_sites(self) -> None:
        """Connects to the sites, and brings the parent's statistics up to date if there is one."""
        if self.parent:
            self.handshake = UpdateHandshake(self.federation, self.parent)
            self.handshake.wait_for_nodes()
        self.federation.connect(self.handshake)

    def prepare(self) -> None:
        self.loaded_records: Mapping[str, SiteRecord] = self.handshake.records if self.handshake else {}
        self.records: dict[str, SiteRecord] = {}  # all that the model was fitted to
        self.second_stage: BaseMethod | None = None
        if self._should_train_student():
            from strategies.relation_kd.distillation.strategy import SecondStage  # imports torch

            self.second_stage = self.build_stage(SecondStage)
        warn_withheld_classes(self.federation)

    def _should_train_student(self) -> bool:
        """`student=True` requires the second stage. Unset, it runs if the server has the data for it."""
        settings = self.settings
        is_feasible = settings.share_weights or bool(self.server.training_clips)
        requirement = "a calibration set (recordings under the site `server`) or `share-weights`"
        if settings.student and not is_feasible:
            raise FedslimError(f"student=true needs {requirement}.")
        if is_feasible and settings.student is not False:
            return True
        if keys := settings.get_student_keys():
            reason = "are off" if is_feasible else f"need {requirement}"
            self.federation.warn(f"`{'`, `'.join(keys)}` had no effect: the teacher and student {reason}.")
        return False

    def list_stages(self) -> list[str]:
        return [STATISTICS_STAGE, *(self.second_stage.list_stages() if self.second_stage else ())]

    @property
    def max_rounds(self) -> int:
        return 1

    def run(
        self,
        initial_arrays: ArrayRecord | None,
        train_config: ConfigRecord,
        evaluate_config: ConfigRecord,
        evaluate_fn: EvaluateFn | None,
    ) -> MethodResult:
        """Runs the first stage as the only round, or as one exchange before the second stage's rounds."""
        if self.second_stage is None:
            return super().run(None, train_config, evaluate_config, evaluate_fn)
        self.federation.announce(self.start_announcement)
        is_fitted = self._try_first_stage()
        result = self.second_stage.run(initial_arrays, train_config, evaluate_config, evaluate_fn)
        if is_fitted and self.second_stage.spec.model != "symptoms":
            result.model.knowledge = self.finish().knowledge
        return result

    def _try_first_stage(self) -> bool:
        """Returns False if a resumed run has too few statistics, since its window can no longer change."""
        try:
            self._run_first_stage()
        except TooFewSamplesError:
            if not (checkpoint := self.federation.options.checkpoint) or not checkpoint.exists():
                raise
            self.federation.warn(
                "The sites can share too few statistics at the checkpoint's rate and window, so the model "
                "can't answer `unknown`. A fresh run chooses a rate and a window that fit."
            )
            return False
        return True

    def _run_first_stage(self) -> None:
        self.aggregate(1, self.federation.ask(TRAIN, {}, {}, self.check, self._list_missing_sites()))

    def _list_missing_sites(self) -> list[str]:
        return [site for site in self.federation.sites if site not in self.loaded_records]

    def config(self, server_round: int) -> Config:
        return {}

    def build_train_messages(self, server_round: int, arrays: ArrayRecord, config: Config) -> list[Message]:
        """Requests the statistics of the sites for which none are loaded."""
        return self.federation.build_messages(TRAIN, arrays, config, self._list_missing_sites())

    def check(self, reply: Reply) -> None:
        parse_statistics(reply, self.task)

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        """Fits the model to the loaded statistics, those in `replies` and the server's."""
        federation, self.records = self.federation, dict(self.loaded_records)
        for reply in replies:
            summaries = federation.summaries[reply.site], federation.native_summaries[reply.site]
            self.records[reply.site] = SiteRecord(self.task, parse_statistics(reply, self.task), *summaries)
        self.history_columns["sites"] = len(self.records.keys() - {SERVER})
        if SERVER not in self.records and self._has_labelled_server_recordings():
            self.records[SERVER] = compute_server_record(self.server, federation.native_summaries[SERVER])
        self.aggregated = self.get_stored_statistics().aggregate(self.settings)
        require_known_classes(federation, self.aggregated.moments)
        return add_prefix(WEIGHTS, self.aggregated.network.weights)

    def _has_labelled_server_recordings(self) -> bool:
        splits = self.server.splits
        has_labels = any(clip.label != UNLABELLED for clip in splits.training)
        return bool(splits.test) or (has_labels and self.settings.calibration == "labelled")

    def get_stored_statistics(self) -> StoredStatistics:
        """Returns what a later run needs to continue this one."""
        return StoredStatistics(self.task, self.federation.info.server_has_test, self.records)

    def finish(self) -> TrainedModel:
        if not self.records:  # the run has resumed after its only round
            self._run_first_stage()
        for conflict in self.aggregated.find_label_conflicts():
            self.federation.warn(conflict)
        self.details["recall_elsewhere"] = self.aggregated.compute_cross_site_recall()
        return TrainedModel(self.aggregated.network, {}, knowledge=self.aggregated.fit_reliability())
