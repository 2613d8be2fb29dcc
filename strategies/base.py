"""Implements Flower's `Strategy` interface on a method's hooks. It imports no torch."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from strategies.hooks import MethodHooks
from strategies.round_loop import EvaluateFn, RoundLoop, compute_validation_metrics
from strategies.runtime.events import log_event
from strategies.runtime.federation import Federation
from strategies.runtime.flower_internals import get_run_config
from strategies.runtime.node_count import fit_sites_to_nodes, query_node_count
from strategies.runtime.payloads import confusions_in, from_record, read_replies, to_record
from strategies.runtime.result import MethodResult, Progress
from strategies.runtime.site_registry import RunOptions
from strategies.settings import normalize_settings
from strategies.signature import HasSettings, build_initializer
from tasks.data.task import SERVER
from tasks.models.spec import build_model_spec
from tasks.plugins import get_class_path
from tasks.process import process_settings
from tasks.training.site_data import SiteData


class BaseMethod(MethodHooks):
    """A method that `start` runs from the handshake to the final model. The keywords are its settings."""

    explicit_settings: dict[str, object]  # those that the constructor was given
    _expects_replies = True

    if TYPE_CHECKING:  # for editors; `__init_subclass__` gives the same signature at run time

        def __init__[**P](self: HasSettings[P], *args: P.args, **settings: P.kwargs) -> None: ...

    else:

        def __init__(self, **settings: object) -> None:
            self.name, self.explicit_settings = type(self).__name__, normalize_settings(settings)
            self.settings = self.Settings.resolve(self.explicit_settings, self.name)
            self.arrays, self.details, self.history_columns, self.progress = {}, {}, {}, Progress()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__init__ is BaseMethod.__init__ or hasattr(cls.__init__, "__signature__"):  # not the author's
            cls.__init__ = build_initializer(cls)  # type: ignore[method-assign]

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
        should_stop: Callable[[int, Result], bool] | None = None,
        *,
        context: Context | None = None,
        options: RunOptions | None = None,
    ) -> MethodResult:
        """Runs the handshake with the sites, the rounds, and the steps after them.

        The positional arguments are Flower's, and only `grid` is required. A setting that neither they nor
        the constructor gave comes from the run config, or else from the method's defaults.
        """
        with process_settings():
            self.connect(grid, context, options, rounds=num_rounds, deadline=timeout)
            if should_stop:
                self.federation.options = replace(self.federation.options, should_stop=should_stop)
            return self.run(
                initial_arrays, train_config or ConfigRecord(), evaluate_config or ConfigRecord(), evaluate_fn
            )

    def connect(
        self,
        grid: Grid,
        context: Context | None = None,
        options: RunOptions | None = None,
        **overrides: object,
    ) -> None:
        """Resolves the settings, negotiates the task with the sites, and calls `prepare`."""
        run_config = normalize_settings(context.run_config if context else get_run_config(grid))
        settings = self.Settings.select(run_config | self.explicit_settings | normalize_settings(overrides))
        if options is None and not settings.lab_sites:  # in a user's ServerApp
            settings = fit_sites_to_nodes(settings, query_node_count(grid, settings.deadline))
        self.settings, self.progress, self.details = settings, Progress(), {}
        self.federation = Federation(grid, settings, get_class_path(type(self)), options or RunOptions())
        self.federation.uploads = self.get_uploads(settings)
        self.connect_sites()
        self.task = task = self.federation.task
        self.spec = build_model_spec(settings, task)
        self.server = SiteData(
            SERVER, task, settings, partial(self.federation.source.get_splits, SERVER, task)
        )
        self.prepare()

    def connect_sites(self) -> None:
        """Makes the handshake. An override can pass its own to `federation.connect`."""
        self.federation.connect()

    def run(
        self,
        initial_arrays: ArrayRecord | None,
        train_config: ConfigRecord,
        evaluate_config: ConfigRecord,
        evaluate_fn: EvaluateFn | None,
    ) -> MethodResult:
        """Runs the rounds and the steps after them, with this class's client at the connected sites."""
        federation = self.federation
        federation.info = federation.info.replace(strategy=get_class_path(type(self)))
        federation.uploads = tuple(dict.fromkeys((*federation.uploads, *self.get_uploads(self.settings))))
        return RoundLoop(self, train_config, evaluate_config, evaluate_fn).run(
            initial_arrays, self.max_rounds
        )

    @property
    def max_rounds(self) -> int:
        """The number of rounds, unless the run stops early."""
        return self.settings.rounds

    def build_stage[Stage: BaseMethod](self, stage_class: type[Stage]) -> Stage:
        """Returns a prepared method whose `run` continues this run, with the same sites and history."""
        stage = stage_class()  # type: ignore[call-arg]  # mypy can't bind `P` through a variable
        for name in ("name", "settings", "federation", "task", "spec", "server", "details", "progress"):
            setattr(stage, name, getattr(self, name))
        stage.prepare()
        return stage

    def list_stages(self) -> list[str]:
        """Returns the stages that the finished run executed, if the method has several."""
        return []

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Returns the round's messages. It connects first if another strategy's `start` is the caller."""
        if not hasattr(self, "federation"):
            self.connect(grid)
        arrays = arrays or to_record(self.build_initial_arrays())
        self.arrays = from_record(arrays)
        messages = self.build_train_messages(server_round, arrays, {**config, **self.config(server_round)})
        self._expects_replies = bool(messages)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Returns the result of `aggregate` and the validation scores, or None twice if every site failed."""
        decoded = read_replies(replies)
        if self._expects_replies and not decoded:
            return None, None
        metrics = compute_validation_metrics(self, confusions_in(decoded).values())
        return to_record(self.aggregate(server_round, decoded)), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Returns no message: the training replies include validation counts, which saves an exchange."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Returns the validation scores in the replies, if any."""
        return compute_validation_metrics(self, confusions_in(read_replies(replies)).values()) or None

    def summary(self) -> None:
        """Logs the method's name and its explicit settings."""
        log_event({"kind": "stage", "text": f"{self.name} with {self.explicit_settings or 'its defaults'}"})
