"""Conversions from formats 1 and 2. tests/regression/test_released.py opens entire stored runs."""

import json

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAdam
from helpers import RELEASED_DIRECTORY

from fedslim_app.settings import RunSettings
from strategies.runtime import migration
from strategies.runtime.attributes import restore_attributes
from tasks.data.partition import PartitionedSource
from tasks.data.task import Task
from tasks.settings import DataSettings
from tasks.sources.selection import open_source

FORMAT_1_FILE, FORMAT_2_FILE = (
    json.loads((RELEASED_DIRECTORY / name / "settings.json").read_text()) for name in ("format-1", "format-2")
)
FORMAT_2_SETTINGS = FORMAT_2_FILE["settings"]
TASK = Task(classes=("healthy", "worn"), sensors=("x",), sample_rate=8000, window=512, healthy="healthy")


@pytest.mark.parametrize(("temperature", "expected_student"), [(3.0, False), (4.0, "")])
def test_migrate_settings_keeps_stages_of_format_2(temperature, expected_student):
    overrides = {"data": "/plant", "temperature": temperature}
    migrated = migration.migrate_settings(
        FORMAT_2_SETTINGS | migration.FORMAT_2_STUDENT_DEFAULTS | overrides, 2
    )
    assert RunSettings.resolve(migrated).run_config()["student"] == expected_student


@pytest.mark.parametrize(("clients", "expected_clients"), [(3, ""), (4, 4)])
def test_migrate_settings_unsets_clients_equal_to_site_count(clients, expected_clients):
    overrides = {"scenario": "cwru-composite", "clients": clients, "conditions": "0hp"}
    assert isinstance(open_source(DataSettings.from_mapping(overrides)), PartitionedSource)
    assert migration.migrate_settings(FORMAT_2_SETTINGS | overrides, 2)["clients"] == expected_clients


def test_migrate_overrides_drops_only_replaced_values():
    assert migration.migrate_overrides({"scenario": "demo", "seed": 0}, FORMAT_1_FILE) == {"seed": 0}
    assert migration.migrate_overrides({"scenario": "other"}, FORMAT_1_FILE) == {"scenario": "other"}


@pytest.mark.parametrize(
    ("strategy", "teacher", "expected_stages"),
    [
        ("relation-kd", {"accuracy": 1}, ["statistics", "teacher", "student"]),
        ("relation-kd", None, ["statistics"]),
        ("fedavg", None, []),
    ],
)
def test_migrate_result_derives_stages_of_format_2(strategy, teacher, expected_stages):
    result = migration.migrate_result(
        {"format_version": 2, "strategy": strategy, "teacher": teacher, "changes": {}}
    )
    assert (result["stages"], result["changes"]["retained"]) == (expected_stages, [])


def test_migrate_array_description_keeps_order_of_format_1():
    description = {"format_version": 1, "order": ["b", "c", "a"], "blueprint": {}}
    assert migration.migrate_array_description(description) == {
        "format_version": 1,
        "order": [1, 2, 0],
        "spec": {},
    }


def test_restore_checkpoint_task_keeps_choices_of_format_1():
    stored = {"classes": ["Normal", "ok", "worn"], "sensors": ["x (g)"], "sample_rate": 4000, "window": 256}
    task = migration.restore_checkpoint_task(TASK, {"task": stored})
    assert task == Task(**stored, healthy="Normal")
    description = migration.migrate_checkpoint({"task": stored}, task, {"north": "digest"})
    assert (Task(**description["task"]), description["data"]) == (task, {"north": "digest"})


@pytest.mark.parametrize("has_momentum", [False, True])
def test_migrate_strategy_state_restores_moments_of_format_1(has_momentum):
    strategy, warnings = FedAdam(), []
    state = {"m_t/weights/bias": np.arange(3.0)}
    restore_attributes(
        strategy, migration.migrate_strategy_state(state, warnings.append, has_momentum=has_momentum)
    )
    assert {name: value.tolist() for name, value in strategy.m_t.items()} == {"weights/bias": [0, 1, 2]}
    assert len(warnings) == has_momentum


def test_are_statistics_outdated_only_with_second_healthy_class():
    stored_task = TASK.replace(classes=("healthy", "normal", "worn"))
    assert migration.merge_healthy_classes(stored_task) == TASK
    assert migration.are_statistics_outdated(["normal", "worn"], stored_task)
    assert not migration.are_statistics_outdated(["healthy", "worn"], stored_task)
