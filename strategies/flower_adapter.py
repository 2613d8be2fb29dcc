"""Runs any Flower `Strategy` against fedslim's sites: the stock ones, and a user's own."""

import random
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp import strategy as stock

from strategies.baselines.fedavg import FedAvg
from strategies.baselines.settings import FlowerSettings, parse_options
from strategies.runtime.arrays import WEIGHTS, Arrays, add_prefix
from strategies.runtime.attributes import restore_attributes, serialize_attributes
from strategies.runtime.federation import Federation
from strategies.runtime.migration import migrate_strategy_state
from strategies.runtime.payloads import (
    Config,
    Reply,
    from_record,
    read_content_config,
    read_replies,
    repack_content,
    to_record,
)
from strategies.runtime.run_info import RUN_INFO
from tasks.errors import FedslimError
from tasks.plugins import list_constructor_parameters, load_class
from tasks.process import process_settings
from tasks.randomness import derive_seed

type ConfigureFn = Callable[[int, ArrayRecord, ConfigRecord, Grid], Iterable[Message]]
# The built-in names skip Flower's evaluation exchange, because training replies include validation counts.
NO_EVALUATION = {"fraction_evaluate": 0.0}
_GLOBAL_GENERATOR_LOCK = threading.Lock()


def start_arguments(grid: Grid, context: Context | None = None, **settings: Any) -> dict[str, Any]:
    """Makes the handshake, and returns the initial arrays and the configs for a Flower strategy's `start`.

    Use it as `FedAdam().start(grid, **start_arguments(grid), num_rounds=10)`.
    """
    method = FedAvg(**settings)
    with process_settings():
        method.connect(grid, context)
        arrays = to_record(method.build_initial_arrays())
    configs = {key: method.federation.build_config_record({}) for key in ("train_config", "evaluate_config")}
    return {"initial_arrays": arrays, **configs}


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seeds Python's generator, with which Flower samples sites, and restores it and NumPy's on exit."""
    with _GLOBAL_GENERATOR_LOCK:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed()  # from the operating system, because Flower draws privacy noise with it
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


class _OrderedGrid:
    """A Grid whose node ids are sorted by site, so that a seed samples the same sites on every engine."""

    def __init__(self, federation: Federation) -> None:
        self._federation = federation

    def get_node_ids(self) -> list[int]:
        return [self._federation.nodes[site] for site in self._federation.sites]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._federation.grid, name)


def _unpack_messages(messages: list[Message]) -> list[Message]:
    for message in messages:
        message.content = repack_content(message.content, packed=False)
    return messages


class FlowerAdapter(FedAvg):
    """Delegates sampling and aggregation to a Flower strategy, and adds validation and checkpoints."""

    Settings = FlowerSettings
    settings: FlowerSettings
    strategy_path: ClassVar[str] = ""  # module:Class; if empty, the method's `name` is that path
    default_options: ClassVar[Mapping[str, Any]] = {}

    def prepare(self) -> None:
        options = {**self.default_options, **parse_options(self.settings.strategy_options)}
        try:
            self.strategy = self._create_strategy(self.strategy_path or self.name, options)
        except (TypeError, ValueError) as error:
            raise FedslimError(f"{self.name} does not take these strategy-options: {error}") from error

    def _create_strategy(self, path: str, options: dict[str, Any]) -> stock.Strategy:
        strategy_class = load_class(path, stock.Strategy)  # type: ignore[type-abstract]
        name, site_count = strategy_class.__name__, len(self.federation.sites)
        if issubclass(strategy_class, stock.FedXgbBagging | stock.FedXgbCyclic):
            raise FedslimError(
                f"{name} can't run here: it merges XGBoost trees, and the sites train networks."
            )
        if "eta_l" in options:
            raise FedslimError("Flower never sends `eta_l` to the sites. Set `learning-rate` instead.")
        parameters = list_constructor_parameters(strategy_class)
        defaults = {"num_sampled_clients": site_count, "client_learning_rate": self.settings.learning_rate}
        options = {key: value for key, value in defaults.items() if key in parameters} | options
        if "strategy" in parameters:  # a wrapper, such as Flower's for differential privacy
            inner_options = dict(options.get("strategy", {}))
            inner_path = inner_options.pop("class", "flwr.serverapp.strategy:FedAvg")
            options["strategy"] = self._create_strategy(inner_path, inner_options)
        strategy = strategy_class(**options)
        min_count = max(
            getattr(strategy, f"min_{key}_nodes", 0) for key in ("available", "train", "evaluate")
        )
        if isinstance(strategy, stock.Bulyan):
            min_count = max(min_count, 4 * strategy.num_malicious_nodes + 3)
        if min_count > site_count:
            raise FedslimError(
                f"With these options {name} needs {min_count} sites, and there are {site_count}."
            )
        return strategy

    def _configure_messages(
        self, configure: ConfigureFn, seed_key: str, server_round: int, arrays: ArrayRecord, config: Config
    ) -> list[Message]:
        grid, record = cast(Grid, _OrderedGrid(self.federation)), self.federation.build_config_record(config)
        with _seed_global_generators(derive_seed(self.settings.seed, seed_key, server_round)):
            messages = list(configure(server_round, arrays, record, grid))
        for message in messages:
            if RUN_INFO not in read_content_config(message.content):  # the strategy has ignored `record`
                message.content[RUN_INFO] = self.federation.build_config_record({})
        return messages

    def build_train_messages(self, server_round: int, arrays: ArrayRecord, config: Config) -> list[Message]:
        return self._configure_messages(
            self.strategy.configure_train, "sampling", server_round, arrays, config
        )

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        messages = list(replies)
        averaged = self.average_unoptimized_arrays(read_replies(messages))  # before the strategy empties them
        with _seed_global_generators(derive_seed(self.settings.seed, "aggregating", server_round)):
            record, metrics = self.strategy.aggregate_train(server_round, _unpack_messages(messages))
        if record is None:
            return None, metrics
        # Loading them into a network casts the weights to float32 and clamps negative variances.
        weights = add_prefix(WEIGHTS, self.network(from_record(record) | averaged).to_arrays())
        return to_record(self.calibrated(weights, server_round)), metrics

    def average_unoptimized_arrays(self, replies: Sequence[Reply]) -> Arrays:
        """Returns the weighted mean of the arrays for which the strategy's result is overridden."""
        return {}

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        configure, entries = self.strategy.configure_evaluate, {**config, **self.config(server_round)}
        return self._configure_messages(configure, "evaluating", server_round, arrays, entries)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        # Flower would divide by zero if only sites with no validation window replied.
        messages = [message for message in replies if Reply(message).examples]
        return self.strategy.aggregate_evaluate(server_round, _unpack_messages(messages))

    def state(self) -> Arrays:
        return serialize_attributes(self.strategy)

    def restore(self, state: Arrays) -> None:
        has_momentum = isinstance(self.strategy, stock.FedAvgM)
        state = migrate_strategy_state(state, self.federation.warn, has_momentum=has_momentum)
        restore_attributes(self.strategy, state)


class FedAdam(FlowerAdapter):
    """Flower's FedAdam. BatchNorm's running statistics are averaged, because an optimiser would lag them."""

    strategy_path, default_options = "flwr.serverapp.strategy:FedAdam", NO_EVALUATION | {"eta": 0.02}

    def average_unoptimized_arrays(self, replies: Sequence[Reply]) -> Arrays:
        return {name: value for name, value in self.mean_of(replies).items() if ".running_" in name}


class FedYogi(FedAdam):
    """Flower's FedYogi, with BatchNorm's running statistics averaged."""

    strategy_path = "flwr.serverapp.strategy:FedYogi"


class FedMedian(FlowerAdapter):
    """Flower's FedMedian."""

    strategy_path, default_options = "flwr.serverapp.strategy:FedMedian", NO_EVALUATION


class Krum(FlowerAdapter):
    """Flower's Krum."""

    strategy_path, default_options = "flwr.serverapp.strategy:Krum", NO_EVALUATION


class PrivateFedAvg(FlowerAdapter):
    """Flower's FedAvg with server-side differential privacy and a fixed clipping norm."""

    strategy_path = "flwr.serverapp.strategy:DifferentialPrivacyServerSideFixedClipping"
    default_options = {"noise_multiplier": 0.01, "clipping_norm": 10.0, "strategy": NO_EVALUATION}  # noqa: RUF012
