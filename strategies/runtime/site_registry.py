"""Connects the sites of a run: the handshake, the negotiated task, and which sites are absent."""

import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from strategies.runtime.arrays import Arrays
from strategies.runtime.events import Event, log_event
from strategies.runtime.flower_internals import NODE_UNAVAILABLE
from strategies.runtime.migration import restore_checkpoint_task
from strategies.runtime.payloads import SUMMARY, Config, get_site_sort_key, to_record
from strategies.runtime.records import encode_models
from strategies.runtime.replies import read_summary
from strategies.runtime.run_info import RUN_INFO, RunInfo
from strategies.runtime.storage import read_arrays
from strategies.runtime.transport import Traffic, exchange_messages, wait_until
from strategies.settings import MethodSettings
from tasks.data.partition import PartitionedSource
from tasks.data.schema_negotiation import describe_classes
from tasks.data.task import SERVER, DataSummary, Source, Task
from tasks.data.windows import summarise_splits
from tasks.errors import FedslimError
from tasks.name_lists import split_names
from tasks.sources.selection import open_server_source

STARTUP_GRACE_SECONDS = 10  # the wait for nodes is announced only after this time
JOIN_TIMEOUT_SECONDS = 90  # a killed node can rejoin after 60 s


@dataclass(frozen=True)
class RunOptions:
    """Where a run stores its state and sends its events. By default it logs them and leaves no file."""

    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # a resumed run keeps its token
    checkpoint: Path | None = None  # written after each round, and resumed from if it exists
    state_directory: Path | None = None  # for the stores of simulated sites
    source: Source | None = None  # the server's recordings, if they are open already
    on_event: Callable[[Event], None] = log_event
    traceback: Path | None = None  # the file for an exception at a simulated site
    should_stop: Callable[[int, Result], bool] | None = None  # as in Flower's `Strategy.start`


class Handshake(Protocol):
    """Replaces the default exchange of summaries and the task negotiation. No site can join after it."""

    action: str

    def build_config(self, site: str) -> Config:
        """Returns the config of the message to `site`, which is "" for every simulated node."""

    def accept_reply(self, node_id: int, summary: DataSummary, message: Message) -> None:
        """Processes a site's reply. Raising FedslimError rejects the site."""

    def negotiate_task(self, server_summary: DataSummary) -> tuple[Task, dict[str, DataSummary]]:
        """Returns the task, and each site's summary in the terms of that task."""


class SiteRegistry:
    """The sites of one run, by name, and their common task. `strategy` is the method's `module:Class`."""

    task: Task

    def __init__(self, grid: Grid, settings: MethodSettings, strategy: str, options: RunOptions) -> None:
        self.grid, self.settings, self.options = grid, settings, options
        self.source = source = options.source or open_server_source(settings)
        self.expected_sites = list(split_names(settings.lab_sites)) or source.list_sites()
        if (state_directory := options.state_directory) is None:
            state_directory = Path(tempfile.mkdtemp(prefix="fedslim-"))
            weakref.finalize(self, shutil.rmtree, state_directory, ignore_errors=True)
        self.info = RunInfo(
            run=options.token,
            strategy=strategy,
            settings=settings.model_dump(mode="json", exclude_defaults=True),
            state_folder="" if settings.lab_sites else str(state_directory),
            traceback="" if settings.lab_sites else str(options.traceback or ""),
            server_has_test=source.has_test,
            owners=tuple(source.owners) if isinstance(source, PartitionedSource) else None,
        )
        self.nodes: dict[str, int] = {}  # the node id of each connected site
        self.summaries: dict[str, DataSummary] = {}  # in the terms of the task
        self.native_summaries: dict[str, DataSummary] = {}  # from before the task was negotiated
        self.optional_sites: set[str] = set()  # count as present without a node
        self.uploads: tuple[str, ...] = ()  # the array prefixes that the run's stages have declared
        self.traffic = Traffic()
        self.notes: list[str] = []
        self._handshake: Handshake | None = None
        self._contacted_node_ids: set[int] = set()

    @property
    def sites(self) -> list[str]:
        """The connected sites, sorted by name."""
        return sorted(self.nodes, key=get_site_sort_key)

    @property
    def quorum(self) -> int:
        """The minimum number of sites with which the run continues."""
        return min(self.settings.min_sites or len(self.expected_sites), len(self.expected_sites))

    @property
    def digests(self) -> dict[str, str]:
        """The digest of the recordings of each site, and of the server."""
        return {summary.site: summary.digest for summary in self._list_summaries()}

    def announce(self, stage: str) -> None:
        """Reports to the user that a stage has begun."""
        self.options.on_event({"kind": "stage", "text": stage})

    def warn(self, note: str) -> None:
        """Reports a warning to the user, unless it is a repeat, and keeps it for the result."""
        if note not in self.notes:
            self.notes.append(note)
            self.options.on_event({"kind": "note", "text": note})

    def build_config_record(self, config: Mapping[str, Any]) -> ConfigRecord:
        """Returns `config` and the run info as a ConfigRecord."""
        return ConfigRecord(encode_models({**config, RUN_INFO: self.info}))

    def build_content(self, arrays: Arrays | ArrayRecord, config: Mapping[str, Any]) -> RecordDict:
        """Returns the content of a request."""
        record = arrays if isinstance(arrays, ArrayRecord) else to_record(arrays, packed=True)
        return RecordDict({"arrays": record, "config": self.build_config_record(config)})

    def connect(self, handshake: Handshake | None = None) -> None:
        """Waits for the sites, collects their summaries, and sets `task`."""
        self._handshake = handshake
        server_summary = summarise_splits(SERVER, self.source.get_splits(SERVER, None), self.settings.seed)
        self.native_summaries[SERVER] = server_summary
        # Wait even if the quorum is met: a site that joins later can't add a class.
        timeout = min(JOIN_TIMEOUT_SECONDS, self.settings.deadline)
        if not self._wait_for_nodes(len(self.expected_sites), min(STARTUP_GRACE_SECONDS, timeout)):
            self._register_new_nodes()  # a simulation with the wrong node count fails here
            self.announce(f"Waiting for {', '.join(self._list_absent_sites()[:5])} to connect")
            self._wait_for_nodes(len(self.expected_sites), timeout - STARTUP_GRACE_SECONDS)
        self._register_quorum()
        if handshake:
            self.task, self.summaries = handshake.negotiate_task(server_summary)
        else:
            self._negotiate_task()
        labels = [label for summary in self.native_summaries.values() for label in summary.windows]
        for note in describe_classes(self.task, labels):
            self.warn(note)
        for summary in self._list_summaries():
            for note in summary.notes:
                self.warn(f"{summary.site}: {note}")

    def admit_new_nodes(self) -> None:
        """Registers the nodes that have connected since the last call. One that fails gets a warning."""
        if self._handshake is None:
            previous_sites = set(self.nodes)
            self._register_new_nodes(is_late=True)
            for site in self.nodes.keys() - previous_sites:
                self.warn(f"{site} joined late.")

    def list_new_nodes(self) -> dict[int, str]:
        """Maps each node id that has had no handshake to its registered site, or in a simulation to ""."""
        nodes = [node for node in self.grid.get_nodes() if node.node_id not in self._contacted_node_ids]
        return {
            node.node_id: node.name for node in nodes if not node.name or node.name in self.expected_sites
        }

    def _list_summaries(self) -> list[DataSummary]:
        sites = sorted(self.summaries, key=get_site_sort_key)
        return [*(self.summaries[site] for site in sites), self.native_summaries[SERVER]]

    def _negotiate_task(self) -> None:
        task = self.source.negotiate_task(self._list_summaries())
        if (checkpoint := self.options.checkpoint) and checkpoint.exists():
            task = restore_checkpoint_task(task, read_arrays(checkpoint)[1])
        self.task, self.info = task, self.info.replace(task=task)
        # A site with other spellings or another rate repeats the handshake, in the terms of the task.
        if mismatched := [site for site, summary in self.summaries.items() if not summary.matches_task(task)]:
            for site in mismatched:
                self._contacted_node_ids.remove(self.nodes.pop(site))
                del self.summaries[site]
            self._register_quorum()

    @property
    def _present_sites(self) -> set[str]:
        return self.nodes.keys() | self.optional_sites

    def _list_absent_sites(self) -> list[str]:
        present_sites = self._present_sites
        return [site for site in self.expected_sites if site not in present_sites]

    def _wait_for_nodes(self, site_count: int, timeout: float) -> bool:
        def has_enough_nodes() -> bool:
            new_nodes = (site or node_id for node_id, site in self.list_new_nodes().items())
            return len({*self._present_sites, *new_nodes}) >= site_count

        return wait_until(has_enough_nodes, timeout)

    def _register_quorum(self) -> None:
        for attempt in range(self.settings.retries + 1):
            if attempt:
                absent = self._list_absent_sites()
                self.warn(f"Waiting for {', '.join(absent)}, without which the run can't start.")
                self._wait_for_nodes(self.quorum, self.settings.deadline)
            self._register_new_nodes()
            if len(self._present_sites) >= self.quorum:
                break
        if absent := self._list_absent_sites():
            self._report_failures([f"{site} is not connected" for site in absent], len(self._present_sites))
            self.warn(f"The model will lack any class that only {' or '.join(absent)} holds.")

    def _register_new_nodes(self, *, is_late: bool = False) -> None:
        new_nodes, handshake = self.list_new_nodes(), self._handshake
        contents = {
            site: self.build_content({}, handshake.build_config(site) if handshake else {})
            for site in set(new_nodes.values())
        }
        action = handshake.action if handshake else SUMMARY
        messages = [Message(contents[site], node_id, action) for node_id, site in new_nodes.items()]
        replies = exchange_messages(self.grid, messages, self.settings.deadline, self.traffic)
        for node_id, reply in replies.items():
            if reply.has_error() and reply.error.code == NODE_UNAVAILABLE:
                continue  # the node gets another handshake when it reconnects
            self._contacted_node_ids.add(node_id)
            try:
                self._register_site(node_id, read_summary(reply, new_nodes[node_id]), reply)
            except FedslimError as error:
                if new_nodes[node_id] in self.optional_sites:
                    self.warn(f"{error} Its stored statistics serve instead.")
                elif is_late:
                    self.warn(f"A node could not join. {error}")
                else:
                    raise

    def _register_site(self, node_id: int, summary: DataSummary, message: Message) -> None:
        site = summary.site
        if self.nodes.get(site, node_id) != node_id and self.nodes[site] in self.grid.get_node_ids():
            raise FedslimError(f"Two nodes both call themselves {site}.")
        if self._handshake:
            self._handshake.accept_reply(node_id, summary, message)
        if self.info.task and not summary.matches_task(self.info.task):
            raise FedslimError(f"{site} has other classes, sensors or another rate than the run.")
        self.nodes[site], self.summaries[site] = node_id, summary
        self.native_summaries.setdefault(site, summary)

    def _report_failures(
        self, failures: Sequence[str], site_count: int, lost_classes: Sequence[str] = ()
    ) -> None:
        """Warns of `failures`. Raises instead if `site_count` is below the quorum or a class is lost."""
        causes = "; ".join(failures[:5])
        if site_count < self.quorum:
            raise FedslimError(
                f"{causes}. The run needs {self.quorum} sites (`min-sites`) and has {site_count}."
            )
        if lost_classes:
            raise FedslimError(
                f"{causes}. No other site has {', '.join(lost_classes)}, so the run stops here."
            )
        self.warn(f"{causes}. Going on without.")
