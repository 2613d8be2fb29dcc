"""A node's state while it handles a message, and its construction in a simulation."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Context

from fedslim_app.site.partial_data import allow_absent_sites
from fedslim_app.site.window_cache import WindowCache
from strategies.base_client import BaseClient
from strategies.registry import METHODS, get_method_name, get_settings_class, load_method_class
from strategies.runtime.node_count import fit_sites_to_nodes, require_node_count
from strategies.runtime.payloads import Config
from strategies.runtime.run_info import RunInfo
from strategies.runtime.storage import SiteStore
from strategies.settings import MethodSettings
from tasks.data.schema_negotiation import negotiate_task_locally
from tasks.data.task import DataSummary, Source, Splits
from tasks.data.windows import split_validation, summarise_splits
from tasks.errors import FedslimError, ShareableError
from tasks.settings import TrainingSettings
from tasks.sources.selection import open_source
from tasks.training.site_data import SiteData


@dataclass(frozen=True)
class Node:
    """The site `name` in one run.

    A lab's node runs each message in a new process. It caches its windows in `window_file`, which is valid
    while `recording_versions` is unchanged.
    """

    name: str
    settings: MethodSettings
    run: RunInfo
    source: Source
    cache: WindowCache
    state_directory: Path
    window_file: Path | None = None
    recording_versions: Sequence[object] = ()

    def load_splits(self) -> Splits:
        """Returns the site's splits for the agreed task, or at their native rate if there is none yet."""
        return self.source.get_splits(self.name, self.run.task)

    def build_summary(self) -> DataSummary:
        """Returns what the site reports of its recordings in the handshake."""
        return summarise_splits(self.name, split_validation(self.load_splits()), self.settings.seed)

    def build_client(self, config: Config) -> BaseClient:
        """Returns the client of the run's method. Training settings in `config` override the run's."""
        if self.run.task is None:
            raise ShareableError("The server has not agreed on a task with the sites.")
        client_class = load_method_class(self.run.strategy).client
        data = SiteData(self.name, self.run.task, self.settings, self.load_splits)
        if client_class.is_trainer:
            data = self.cache.load_windows(data, (self.run.run, self.recording_versions), self.window_file)
        return client_class(data, _override_training(self.settings, config), SiteStore(self.state_directory))


def _override_training(settings: MethodSettings, config: Config) -> MethodSettings:
    values = {"learning-rate" if key == "lr" else key: value for key, value in config.items()}
    overrides = {key: values[key] for key in TrainingSettings.list_keys() if key in values}
    return settings.replace(**TrainingSettings.from_mapping(overrides).model_dump(exclude_unset=True))


def parse_run_settings(run: RunInfo) -> MethodSettings:
    """Returns the server's settings, validated by the settings class of the run's method."""
    return get_settings_class(get_method_name(run.strategy)).from_mapping(run.settings)


def get_node_count(context: Context) -> int:
    """Returns the number of nodes in this node's simulation."""
    if "site" in context.node_config:
        raise ShareableError("This node belongs to a lab. List the lab's sites in `lab-sites`.")
    if not {"partition-id", "num-partitions"} <= context.node_config.keys():
        raise FedslimError("This node's config has neither `site` nor `partition-id` and `num-partitions`.")
    return int(context.node_config["num-partitions"])


def build_simulated_node(context: Context, run: RunInfo | None, cache: WindowCache) -> Node:
    """Returns the site whose index is the node's `partition-id`. `run` is None under a stock strategy."""
    node_count = get_node_count(context)
    run = run or cache.get_or_create(
        ("run", context.run_id, repr(context.run_config)), lambda: _derive_run_info(context)
    )
    settings = parse_run_settings(run)
    if settings.lab_sites:
        raise FedslimError("This is a lab's run. Use `fedslim run --lab` or `fedslim lab rehearse`.")
    source = cache.source or cache.get_or_create(("source", run.run), lambda: _open_run_source(settings, run))
    sites = source.list_sites() if run.sites is None else run.sites
    require_node_count(source.name, len(sites), node_count)
    index = int(context.node_config["partition-id"])
    return Node(sites[index], settings, run, source, cache, Path(run.state_folder, str(index)))


def _open_run_source(settings: MethodSettings, run: RunInfo) -> Source:
    if run.sites is None:
        return open_source(settings, run.owners)
    source = open_source(allow_absent_sites(settings), run.owners)
    source.has_test = run.server_has_test  # the parent run's test set may be absent
    return source


def _derive_run_info(context: Context) -> RunInfo:
    """Derives from the run config what a stock Flower strategy's `start` does not send."""
    fedavg = METHODS["fedavg"]
    settings = fit_sites_to_nodes(fedavg.settings.select(context.run_config), get_node_count(context))
    task = negotiate_task_locally(open_source(settings, check_leaks=True), settings)
    return RunInfo(run=uuid.uuid4().hex, strategy=fedavg.path, settings=settings.model_dump(), task=task)
