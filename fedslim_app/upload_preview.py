"""Computes what a lab's site would send in a run of the default method, with the site's handlers."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flwr.app import Context, RecordDict

from fedslim_app.hosting.host import LOOPBACK
from fedslim_app.lab.bundles import SiteBundle
from fedslim_app.lab.config import SiteConfig
from fedslim_app.lab.node import build_lab_node
from fedslim_app.site.handlers import handle_request
from fedslim_app.site.log import SiteLog
from fedslim_app.site.window_cache import WindowCache
from strategies.registry import DEFAULT_STRATEGY, METHODS
from strategies.relation_kd.settings import RelationKDSettings
from strategies.relation_kd.statistics.task_extension import extend_task
from strategies.runtime.arrays import Arrays
from strategies.runtime.payloads import SUMMARY, TRAIN, Request
from strategies.runtime.run_info import RunInfo
from tasks.data.labels import is_healthy_label
from tasks.data.task import SERVER, TEST, Task
from tasks.errors import FedslimError
from tasks.manifests.manifest import read_manifest, read_site_directory
from tasks.process import disable_flower_logging, process_settings
from tasks.readers.listing import format_plain_table

ARRAY_DESCRIPTIONS = {
    "variance": "Each feature's variance within a recording",
    "counts": "Windows of each class",
    "means": "Each class's mean fingerprint, which includes its average spectrum",
    "root": "The fingerprints' covariance, pooled over the classes",
    "steps": "The scale of that covariance's rounded values",
    "label": "The class of each group of similar recordings",
    "domain": "Which groups share a machine, speed and condition",
    "recordings": "Recordings in each group",
    "windows": "Samples behind each group, in windows",
    "mean": "Each group's mean fingerprint",
    "present": "Which sensors it has",
    "reach": "How far its recordings lie from that mean",
    "symptoms": "Its mean symptoms, without a baseline and with one",
}
CAVEAT = (
    "A last reply holds only confusion counts on the held-out recordings. The numbers differ if the sites "
    "agree on another rate or window, or if the server has the test set. A run with a student or another "
    "strategy sends more."
)


@dataclass(frozen=True)
class PreviewedReply:
    """One reply of a site: the `message` that it answers, its metrics as `fields`, and its arrays."""

    site: str
    message: str
    fields: dict[str, Any]
    arrays: Arrays


def _is_single_site(path: Path) -> bool:
    """Returns whether `path` is laid out as LABEL/files, and not as SITE/LABEL/files."""
    try:
        relative_paths = [entry.path.relative_to(path) for entry in read_site_directory(path, path.name)]
    except FedslimError:  # reading it as several sites will report the cause
        return False
    return any(len(file.parts) == 2 or is_healthy_label(file.parts[0]) for file in relative_paths)


def _list_site_configs(path: Path) -> list[SiteConfig]:
    if (bundle := SiteBundle(path)).exists():
        return [bundle.read_config()]
    if _is_single_site(path):
        return [SiteConfig(site=path.resolve().name, server=LOOPBACK, data=str(path))]
    return [
        SiteConfig(site=site, server=LOOPBACK, data=str(path / site if path.is_dir() else path))
        for site in sorted({entry.site for entry in read_manifest(path)} - {SERVER, TEST})
    ]


def _compute_replies(config: SiteConfig, overrides: Mapping[str, object]) -> Iterator[PreviewedReply]:
    site_settings = {"data": config.data, "scenario": config.scenario, "lab-sites": config.site}
    settings = RelationKDSettings.resolve({**overrides, **site_settings}, DEFAULT_STRATEGY)
    run = RunInfo(
        run="0" * 32,
        strategy=METHODS[DEFAULT_STRATEGY].path,
        settings=settings.model_dump(mode="json"),
        server_has_test=config.data is None,
    )
    context = Context(0, 0, config.model_dump(exclude_none=True), RecordDict(), {})
    node, log = build_lab_node(context, run, WindowCache()), SiteLog(config.site, None, private=True)
    summary = handle_request(node, SUMMARY, Request({}, {}), log)[2]["summary"]
    yield PreviewedReply(config.site, "summary", summary.model_dump(mode="json"), {})
    empty_task = Task(
        classes=(), sensors=summary.sensors, sample_rate=summary.sample_rate, window=summary.window
    )
    task = extend_task(empty_task.replace(healthy=settings.healthy), summary, [summary.sample_rate])
    node = replace(node, run=run.replace(task=task))
    arrays, example_count, metrics = handle_request(node, TRAIN, Request({}, {}), log)
    yield PreviewedReply(config.site, "statistics", {"num-examples": example_count, **metrics}, arrays)


def preview_uploads(path: Path, overrides: Mapping[str, object]) -> list[PreviewedReply]:
    """Returns each site's replies under the settings `overrides`. Nothing is sent or stored.

    `path` is a site's bundle, its LABEL/files directory, or the manifest or directory of several sites.
    """
    # The last digits depend on the process's settings. A temporary state leaves a running node's unchanged.
    with process_settings(), tempfile.TemporaryDirectory() as state:
        disable_flower_logging()
        configs = [config.model_copy(update={"state": state}) for config in _list_site_configs(path)]
        return [reply for config in configs for reply in _compute_replies(config, overrides)]


def format_preview_json(replies: list[PreviewedReply]) -> str:
    """Returns the replies as JSON, with every value of every array."""
    return json.dumps([vars(reply) for reply in replies], default=lambda array: array.tolist())


def format_preview_text(replies: list[PreviewedReply]) -> str:
    """Returns each reply's fields, and a table of its arrays' shapes and sizes."""
    lines = []
    for reply in replies:
        lines.append(f"{reply.site} would send this {reply.message} reply:")
        lines += [f"  {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in reply.fields.items()]
        rows = []
        for name, array in reply.arrays.items():
            description = ARRAY_DESCRIPTIONS.get(name.rpartition("/")[2].rpartition(".")[2], "")
            rows.append([name, " x ".join(map(str, array.shape)), f"{array.nbytes:,}", description])
        if rows:
            lines += ["", format_plain_table(["Array", "Shape", "Bytes", "Holds"], rows)]
        lines.append("")
    return "\n".join([*lines, f"`--format json` prints every number. {CAVEAT}"])
