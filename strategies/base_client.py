"""The base class of every method's client. It imports no torch."""

from collections.abc import Callable
from typing import Any, ClassVar

from flwr.client import NumPyClient
from numpy.typing import NDArray

from strategies.runtime.arrays import COUNTS, WEIGHTS, select_prefix
from strategies.runtime.payloads import SPEC, Request, Upload
from strategies.runtime.records import decode_model
from strategies.runtime.storage import SiteStore
from strategies.settings import MethodSettings
from tasks.diagnosis.evaluation import ConfusionCounts, TestSet
from tasks.diagnosis.knowledge import DiagnosisParameters
from tasks.models.spec import ModelSpec
from tasks.models.stored import StoredNetwork
from tasks.training.site_data import SiteData

type Parameters = list[NDArray[Any]]
type Action = Callable[[Request], Upload]
TEST_ACTION, KNOWLEDGE = "evaluate.test", "knowledge"


class BaseClient(NumPyClient):
    """Handles one message at a site. State that a later message needs belongs in `store`."""

    is_trainer: ClassVar[bool] = False  # if True, the node caches the windows between messages

    def __init__(self, site: SiteData, settings: MethodSettings, store: SiteStore) -> None:
        self.site, self.settings, self.store = site, settings, store
        self.class_count = len(site.task.classes)

    @property
    def examples(self) -> int:
        """The number of training windows."""
        return sum(clip.window_count for clip in self.site.training_clips)

    def actions(self) -> dict[str, Action]:
        """Returns the handler for each of Flower's named actions that this client answers."""
        return {TEST_ACTION: self.score_test_set}

    def score_test_set(self, request: Request) -> Upload:
        """Scores the final model on the recordings that the site held out, and uploads only counts."""
        spec = decode_model(request.config, SPEC, ModelSpec)
        network = StoredNetwork(spec, select_prefix(WEIGHTS, request.arrays))
        knowledge = select_prefix(KNOWLEDGE, request.arrays)
        parameters = DiagnosisParameters(**knowledge) if knowledge else None
        counts_by_site = TestSet(self.site).compute_confusion_counts(network, parameters)
        total = sum(counts_by_site.values(), ConfusionCounts.create_empty(self.class_count))
        return Upload({f"{COUNTS}/recordings": total.recordings.astype("int32")}, confusion=total.windows)
