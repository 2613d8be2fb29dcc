"""Computes a site's reply to each type of message."""

from dataclasses import replace

from fedslim_app.site.log import SiteLog
from fedslim_app.site.node import Node
from strategies.registry import DEFAULT_STRATEGY, METHODS, load_method_class
from strategies.relation_kd.statistics.client import (
    KNOWN_SUMMARIES,
    PARENT_TASK,
    RECORDED_RATES,
    RESAMPLED_SUMMARY,
    compute_summary_key,
    exclude_counted_recordings,
)
from strategies.relation_kd.statistics.task_extension import extend_task
from strategies.runtime.arrays import COUNTS, Arrays, get_prefixes
from strategies.runtime.payloads import ARRAY_NAMES, EVALUATE, NOTES, SUMMARY, TRAIN, UPDATE, Config, Request
from strategies.runtime.records import decode_model
from tasks.data.labels import find_class
from tasks.data.task import DataSummary, Task
from tasks.errors import FedslimError, ShareableError

type ReplyData = tuple[Arrays, int, Config]  # as from `NumPyClient.fit`, but with the arrays' names


def handle_request(node: Node, action: str, request: Request, log: SiteLog) -> ReplyData:
    """Returns everything that leaves the site in reply to a message of type `action`."""
    if action == SUMMARY:
        return {}, 0, {"summary": _redact_summary(node.build_summary(), log)}
    if action == UPDATE:
        return _handle_update(node, request.config, log)
    return _call_client(node, action, request, log)


def _redact_summary(summary: DataSummary, log: SiteLog) -> DataSummary:
    return summary.replace(notes=log.redact_notes(summary.notes))


def _handle_update(node: Node, config: Config, log: SiteLog) -> ReplyData:
    """Returns the site's summary, and its statistics too unless the parent run has stored them."""
    node = replace(node, source=exclude_counted_recordings(node.source, config))
    summary = node.build_summary().replace(notes=())
    if compute_summary_key(summary) in config[KNOWN_SUMMARIES]:
        return {}, 0, {"summary": summary}
    parent_task = decode_model(config, PARENT_TASK, Task)
    task = extend_task(parent_task, summary, config[RECORDED_RATES])
    node = replace(node, run=node.run.replace(task=task, strategy=METHODS[DEFAULT_STRATEGY].path))
    length_error = ShareableError(
        f"Its recordings are too short for the earlier run's windows of {task.window} samples at "
        f"{task.get_window_rate(summary.sample_rate):g} Hz. Start a fresh run, "
        "which chooses a window that fits every site."
    )
    try:
        resampled = node.build_summary()
    except FedslimError as error:  # the same recordings were readable at their native rate and window
        raise length_error from error
    site_classes = {find_class(label, task.classes, task.healthy) for label in summary.distinct_windows}
    if len(resampled.distinct_windows) < len(site_classes):
        raise length_error
    arrays, example_count, metrics = _call_client(node, TRAIN, Request({}, {}), log)
    metrics |= {"summary": summary, RESAMPLED_SUMMARY: _redact_summary(resampled, log)}
    return arrays, example_count, metrics


def _call_client(node: Node, action: str, request: Request, log: SiteLog) -> ReplyData:
    client = node.build_client(request.config)
    parameters = list(request.arrays.values())
    config = request.config | {ARRAY_NAMES: "\n".join(request.arrays)}
    if action == TRAIN:
        parameters, example_count, fit_metrics = client.fit(parameters, config)
        metrics: Config = {ARRAY_NAMES: config[ARRAY_NAMES], **fit_metrics}
        arrays = dict(zip(metrics.pop(ARRAY_NAMES).splitlines(), parameters, strict=True))
    elif action == EVALUATE:
        loss, example_count, metrics = client.evaluate(parameters, config)
        arrays, metrics = {}, {"loss": loss, **metrics}
    elif handler := client.actions().get(action):
        upload = handler(request)
        arrays, example_count, metrics = upload.arrays, client.examples, upload.to_metrics()
    else:
        raise ShareableError(f"{type(client).__name__} has no action {action!r}.")
    declared = load_method_class(node.run.strategy).get_uploads(node.settings)
    if undeclared := get_prefixes(arrays) - {*declared, COUNTS}:
        raise ShareableError(
            f"Its client made {', '.join(sorted(undeclared))}, which the method does not declare, "
            "so nothing is sent."
        )
    if NOTES in metrics:
        metrics[NOTES] = list(log.redact_notes(metrics[NOTES]))
    return arrays, example_count, {**metrics, "site": node.name, "sensors": client.site.sensors}
