"""The round loop of every method. Unlike Flower's, it checkpoints, resumes and stops early."""

import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import Result

from strategies.checkpoint import load_checkpoint, save_checkpoint
from strategies.hooks import MethodHooks
from strategies.runtime.arrays import WEIGHTS, Arrays, add_prefix, select_weight_shapes, shapes_of
from strategies.runtime.payloads import confusions_in, from_record, read_replies, to_record
from strategies.runtime.replies import check_confusion_only
from strategies.runtime.result import MethodResult, TrainedModel
from tasks.errors import FedslimError
from tasks.scores import ConfusionMatrix, compute_pooled_scores

type EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]
HISTORY_SCORES = ("validation_accuracy", "validation_macro_f1", "validation_rare_recall")


def compute_validation_metrics(method: MethodHooks, confusions: Iterable[ConfusionMatrix]) -> MetricRecord:
    """Returns the defined scores of the summed matrices, as `validation_accuracy` and so on."""
    scores = compute_pooled_scores(confusions, method.task.rare_indices if hasattr(method, "task") else ())
    return MetricRecord(
        {f"validation_{key}": value for key, value in asdict(scores).items() if isinstance(value, float)}
    )


@dataclass
class RoundLoop:
    """Runs a connected method once. The configs and `evaluate_fn` are those of Flower's `Strategy.start`."""

    method: MethodHooks
    train_config: ConfigRecord
    evaluate_config: ConfigRecord
    evaluate_fn: EvaluateFn | None
    result: Result = field(default_factory=Result)

    def run(self, initial_arrays: ArrayRecord | None, max_rounds: int) -> MethodResult:
        """Runs the rounds, from the checkpoint if there is one, and then the method's `finish`."""
        method, progress, options = self.method, self.method.progress, self.method.federation.options
        start_time = time.monotonic()
        if options.checkpoint and options.checkpoint.exists():
            load_checkpoint(options.checkpoint, method)
            start_time -= progress.history[-1]["seconds"]
        else:
            method.arrays = self._build_first_broadcast(from_record(initial_arrays or ArrayRecord()))
        self._evaluate_at_server()
        if method.start_announcement:
            method.federation.announce(method.start_announcement)
        while not progress.stopped and method.rounds_done < max_rounds:
            row = self._run_round(method.rounds_done + 1)
            progress.history.append(row | {"seconds": round(time.monotonic() - start_time, 2)})
            self._evaluate_at_server()
            if options.should_stop and options.should_stop(method.rounds_done, self.result):
                progress.stopped = True
            if options.checkpoint:
                save_checkpoint(options.checkpoint, method)
            options.on_event({"kind": "round", "rounds": max_rounds, **progress.history[-1]})
        method.federation.announce(method.finish_announcement)
        return self._build_result(method.finish())

    def _build_first_broadcast(self, initial_weights: Arrays) -> Arrays:
        arrays = self.method.build_initial_arrays()
        if initial_weights and shapes_of(initial_weights) != select_weight_shapes(arrays):
            raise FedslimError(
                f"initial_arrays don't have the names and shapes of {self.method.name}'s model, "
                f"{self.method.spec.model}. Omit them to draw new weights."
            )
        return arrays | initial_weights

    def _run_round(self, server_round: int) -> dict[str, Any]:
        """Trains and evaluates, and returns the round's row of the history."""
        method, federation, progress = self.method, self.method.federation, self.method.progress
        federation.admit_new_nodes()
        broadcast = to_record(method.arrays)
        messages = method.configure_train(server_round, broadcast, self.train_config, federation.grid)
        replies = federation.send_and_receive(messages, method.check)
        # Sites validate before they train, so these scores describe the model that the round began with.
        metrics = compute_validation_metrics(method, confusions_in(read_replies(replies)).values())
        scores: dict[str, Any] = {key: metrics.get(key) for key in HISTORY_SCORES}
        record, train_metrics = method.aggregate_train(server_round, replies)
        if record is None:
            raise FedslimError(f"{method.name} produced no model in round {server_round}.")
        method.arrays, self.result.arrays = from_record(record), record
        if not all(np.isfinite(value).all() for value in method.arrays.values()):
            raise FedslimError(f"Training diverged in round {server_round}. Lower `learning-rate`.")
        if train_metrics is not None:
            self.result.train_metrics_clientapp[server_round] = train_metrics
        evaluation = self._evaluate_at_sites(server_round, record)
        progress.record_score(scores["validation_macro_f1"])
        is_stale = 0 < method.settings.patience <= progress.stale_rounds
        progress.stopped = is_stale and method.can_stop_early(server_round)
        return {"round": server_round, **scores, "sites": len(replies)} | evaluation | method.history_columns

    def _evaluate_at_sites(self, server_round: int, arrays: ArrayRecord) -> dict[str, Any]:
        """Runs Flower's evaluation exchange if the method configures one, and returns history columns."""
        method, grid = self.method, self.method.federation.grid
        messages = list(method.configure_evaluate(server_round, arrays, self.evaluate_config, grid))
        if not messages:
            return {}
        replies = method.federation.send_and_receive(messages, check_confusion_only)
        if (metrics := method.aggregate_evaluate(server_round, replies)) is not None:
            self.result.evaluate_metrics_clientapp[server_round] = metrics
        return {f"evaluate_{key}": value for key, value in (metrics or {}).items()}

    def _evaluate_at_server(self) -> None:
        server_round = self.method.rounds_done
        metrics = self.evaluate_fn(server_round, to_record(self.method.arrays)) if self.evaluate_fn else None
        if metrics is not None:
            self.result.evaluate_metrics_serverapp[server_round] = metrics

    def _build_result(self, model: TrainedModel) -> MethodResult:
        method, result = self.method, self.result
        if method.settings.int8:
            from tasks.export.int8 import round_to_int8

            for network in (model.network, *model.personal.values()):
                network.load(round_to_int8(network.to_arrays()))
        result.arrays = to_record(add_prefix(WEIGHTS, model.network.to_arrays()))
        final_metrics = compute_validation_metrics(method, model.validation.values())
        result.evaluate_metrics_clientapp.setdefault(method.rounds_done, MetricRecord()).update(final_metrics)
        return MethodResult(**vars(result), model=model, task=method.task)
