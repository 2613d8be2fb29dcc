"""Converts the files of a run of format 1 or 2 to the current format, in memory.

Every function accepts the current format too. Values that an earlier format defined are literals here, so
that a change to today's defaults cannot alter how a stored run is read.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from strategies.runtime.arrays import Arrays
from strategies.settings import UNSET, normalize_settings
from tasks.data.labels import find_class, find_healthy_class, get_class_key, is_healthy_label
from tasks.data.task import Task
from tasks.errors import FedslimError
from tasks.readers.names import split_unit
from tasks.settings import DataSettings
from tasks.sources.selection import open_source

type JsonObject = dict[str, Any]

# Each key's current name, or None if it was removed.
RENAMED_SETTINGS = {"doubt": "variance-inflation", "sealed": None, "shrinkage": None}
# Format 2 trained a student on the user's recordings only if a stored value differed from these.
FORMAT_2_STUDENT_DEFAULTS: Mapping[str, object] = {
    "model": "spectral", "local-epochs": 2, "batch-size": 64, "optimizer": "adam", "learning-rate": 3e-3,
    "momentum": 0.9, "schedule": "constant", "augment": True, "precision": "float32", "rounds": 5,
    "patience": 0, "preset": UNSET, "server-steps": 60, "size-ratio": 0.45, "max-parameters": UNSET,
    "share-weights": False, "temperature": 3.0, "balance-exponent": 0.5, "scarcity-weight": 1.0,
    "reliability-weight": 1.0, "dispersion-weight": 0.5, "label-weight": 1.0, "output-weight": 1.0,
    "prototype-weight": 0.5, "sensitivity-weight": 0.5, "student-model": "spectral", "student-steps": 200,
    "student-learning-rate": 3e-3, "gate-learning-rate": 2e-2, "sparsity-weight": 1e-4, "binary-weight": 1e-3,
    "retention-threshold": 0.5, "accuracy-tolerance": 0.01, "rare-tolerance": 0.02, "relaxations": 2,
    "mask-absent-classes": True, "fitted-head": True,
}  # fmt: skip


# settings.json


def migrate_settings(stored: Mapping[str, Any], format_version: int) -> JsonObject:
    """Returns the current settings that describe the run that `stored` described in `format_version`."""
    settings = {name: value for key, value in stored.items() if (name := RENAMED_SETTINGS.get(key, key))}
    if format_version == 1:
        if settings["scenario"] == "demo" and not settings["data"]:
            settings["scenario"] = "rig-one-machine"
        if settings["strategy"] == "relation-kd":
            settings["student"] = True
    if format_version <= 2:
        if {"student", *FORMAT_2_STUDENT_DEFAULTS} <= settings.keys():
            settings |= _infer_student_settings(settings)
        if _is_clients_ignored(settings):
            settings["clients"] = UNSET
    return settings


def _infer_student_settings(settings: Mapping[str, Any]) -> JsonObject:
    """Returns `student` and `student-keys` for a run that recorded no explicitly set keys."""
    changed_keys = [key for key, value in FORMAT_2_STUDENT_DEFAULTS.items() if settings[key] != value]
    is_off = settings["student"] == UNSET and settings["data"] and not changed_keys
    return {
        "student": False if is_off else settings["student"],
        "student-keys": ",".join(changed_keys) or "none",
    }


def _is_clients_ignored(settings: Mapping[str, Any]) -> bool:
    """Whether `clients` equals the source's site count, in which case formats 1 and 2 ignored it."""
    if not settings["clients"] or settings["partition"]:
        return False
    data_keys = set(DataSettings.list_keys()) - {"clients"}
    values = normalize_settings({key: value for key, value in settings.items() if key in data_keys})
    with suppress(FedslimError):  # `--from` reads the settings of a run whose recordings may be deleted
        source = open_source(DataSettings.from_mapping(values))
        return not source.simulated and len(source.list_sites()) == settings["clients"]
    return False


def migrate_overrides(overrides: Mapping[str, object], settings_file: Mapping[str, Any]) -> JsonObject:
    """Returns `overrides` without those that repeat a stored value that `migrate_settings` replaces.

    The original command with `--resume` then still resumes. `settings_file` is the content of settings.json.
    """
    stored = settings_file["settings"]
    migrated = migrate_settings(stored, settings_file["format_version"])
    replaced = {key: str(value) for key, value in stored.items() if migrated.get(key, value) != value}
    return {key: value for key, value in overrides.items() if replaced.get(key) != str(value)}


# result.json and the report


def migrate_result(result: JsonObject) -> JsonObject:
    """Returns the content of a result.json with the keys that its verdict reads."""
    if result["format_version"] == 1:
        return {"stages": [], "recall_by_site": {}, "recall_elsewhere": {}, "uses_symptoms": False} | result
    if result["format_version"] == 2:
        stages = ["statistics", "teacher", "student"] if result["teacher"] else ["statistics"]
        result = result | {"stages": stages if result["strategy"] == "relation-kd" else []}
        if "changes" in result:
            result["changes"] = {"extended": [], "retained": []} | result["changes"]
    return result


def infer_report_ledger(page_path: Path, file_names: Iterable[str]) -> dict[str, str | None]:
    """Returns the files of a report that has no ledger, as in format 1. None stands for any digest."""
    return dict.fromkeys(file_names) if page_path.exists() else {}


# Any safetensors file


def migrate_array_description(description: JsonObject) -> JsonObject:
    """Returns the JSON metadata of a safetensors file. Format 1 had names in `order`, and `blueprint`."""
    if description.get("format_version") != 1:
        return description
    ranks = {name: rank for rank, name in enumerate(sorted(description["order"]))}
    renamed = {"spec" if key == "blueprint" else key: value for key, value in description.items()}
    return renamed | {"order": [ranks[name] for name in description["order"]]}


# checkpoint.safetensors


def restore_checkpoint_task(task: Task, description: Mapping[str, Any]) -> Task:
    """Returns the negotiated `task` with the choices that the checkpoint's release made for the same data.

    Those are the rates, the window, the rare classes and the spellings. Up to format 2, `healthy` and
    `normal` were two classes. Format 1 named no healthy class, and kept the unit in a sensor's name.
    """
    stored = Task.model_validate(description["task"])
    if {find_class(name, task.classes, task.healthy) for name in stored.classes} == set(task.classes):
        healthy = stored.healthy
        if "healthy" not in description["task"] and task.healthy:
            healthy = find_class(task.healthy, stored.classes)
        task = task.replace(classes=stored.classes, healthy=healthy)
    if tuple(split_unit(name)[0] for name in stored.sensors) == task.main_sensors:
        task = task.replace_sensors(stored.sensors)
    return task.copy_windowing_from(stored).replace(rare_classes=stored.rare_classes)


def migrate_checkpoint(description: JsonObject, task: Task, digests: Mapping[str, str]) -> JsonObject:
    """Fills in what format 1 did not record, from the resumed run's `task` and its sites' `digests`."""
    return {"data": dict(digests), **description, "task": {"healthy": task.healthy} | description["task"]}


def migrate_strategy_state(state: Arrays, warn: Callable[[str], None], *, has_momentum: bool) -> Arrays:
    """Adds `layout` to a Flower strategy's state. Format 1 kept only dicts of arrays, as `attribute/key`."""
    if "layout" in state:
        return state
    if has_momentum:
        warn("This checkpoint has format 1 and holds no momentum, so the momentum restarts from zero.")
    items_by_attribute = defaultdict(list)
    for name in state:
        attribute, _, key = name.partition("/")
        items_by_attribute[attribute].append([["plain", key], ["array", name]])
    layout = ["strategy", {attribute: ["dict", items] for attribute, items in items_by_attribute.items()}]
    return state | {"layout": np.frombuffer(json.dumps(layout).encode(), np.uint8)}


def can_resume_child_run(description: Mapping[str, Any]) -> bool:
    """Whether the checkpoint of a `--from` run is usable. Format 2 merged classes and sites differently."""
    return bool(description["format_version"] > 2)


# statistics.safetensors


def migrate_statistics(description: JsonObject) -> JsonObject:
    """Marks the sites of format 2, which listed no recording ids."""
    return description | {
        "sites": [{"has_unlisted_recordings": True} | site for site in description["sites"]]
    }


def merge_healthy_classes(task: Task) -> Task:
    """Returns a stored task with one class for `healthy`, `normal` and the like; format 2 had several."""
    healthy = task.healthy or find_healthy_class(task.classes, None)
    if healthy is None or not is_healthy_label(healthy):
        return task
    classes = tuple(name for name in task.classes if name == healthy or not is_healthy_label(name))
    return task.replace(classes=classes, healthy=healthy)


def are_statistics_outdated(classes: Collection[str], stored_task: Task) -> bool:
    """Whether a site's `classes` include a healthy one that format 2 treated as a fault, not a baseline."""
    healthy_key = get_class_key(merge_healthy_classes(stored_task).healthy or "")
    return any(get_class_key(name) == healthy_key and name != stored_task.healthy for name in classes)
