"""A tiny run of each benchmark. No test asserts a time, installs a peer or downloads a recording."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import typer
from helpers import RELEASED_DIRECTORY
from lab_helpers import slow
from typer.testing import CliRunner

from fedslim.cli.main import app
from fedslim_app.run.launch import resolve_run_settings
from simulations.benchmarks import (
    edge_latency,
    interfaces,
    machines,
    monitor_scale,
    reference_job,
    run_to_failure,
    study_latency,
    unknown,
)

MODEL = RELEASED_DIRECTORY / "format-2" / "model.onnx"
SLOW = [pytest.mark.slow, slow]


def run_benchmark(module, *arguments):
    """Invokes a benchmark's command line, and returns the lines that it prints."""
    command = typer.Typer()
    command.command()(module.main)
    invocation = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert invocation.exit_code == 0, invocation.output
    return invocation.stdout.strip().splitlines()


def parse_markdown_rows(lines):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def test_edge_latency_times_student_teacher_and_reference(tmp_path):
    lines = run_benchmark(edge_latency, shutil.copytree(MODEL.parent, tmp_path / "run"), "--repeats=1")
    names = [re.fullmatch(r"(.*),.*: \d+ us \(\d+-\d+\)", line)[1] for line in lines]
    assert names == ["Student", "Teacher", "Reference CNN"]


def test_study_latency_times_each_model():
    lines = run_benchmark(study_latency, RELEASED_DIRECTORY, "--repeats=1")
    assert [re.fullmatch(r"(.*): \d+ us", line)[1] for line in lines] == ["format-1", "format-2"]


def test_monitor_scale_monitors_every_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor_scale, "UPDATE_COUNT", 1)
    lines = run_benchmark(monitor_scale, MODEL, tmp_path / "out", "--snapshots=20", "--seconds=0.25")
    assert [line.partition(" ")[0] for line in lines[:2]] == ["2", "20"]
    assert lines[4:] == [str({"baseline and running": 20, "healthy and running": 1})]


def test_run_to_failure_scores_each_rule(shared_data, monitor_model, tmp_path, monkeypatch):
    monkeypatch.setattr(run_to_failure, "IMS_CHANNEL_COUNT", 1)
    monkeypatch.setattr(run_to_failure, "FEMTO_RPM", {"Bearing3_1": 1500})
    for name in ("ims", "femto/Bearing3_1"):
        (tmp_path / name).mkdir(parents=True)
        paths = sorted((shared_data / name).iterdir())
        for path in paths[:6] + paths[-6:]:
            shutil.copy(path, tmp_path / name)
    lines = run_benchmark(run_to_failure, monitor_model.path, tmp_path, tmp_path / "out")
    assert [line.split()[0] for line in lines[3:]] == ["ims-1"] * 6 + ["Bearing3_1"] * 6
    assert (tmp_path / "out" / "ims-1" / "monitor.html").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([0, 0, 0, 0, 0], ["never", "never", "-", "0"]),
        ([1, 0, 0, 1, 1], ["10", "40", "20", "1"]),
        ([0, 1, 0, 1, 0], ["20", "never", "-", "2"]),
    ],
)
def test_score_flags_separates_final_episode_from_false_alarms(flags, expected):
    assert run_to_failure.score_flags(np.array(flags, bool), np.arange(10, 60, 10), 2) == expected


def test_machines_scores_one_fold(shared_data, tmp_path, monkeypatch):
    folds = machines.list_folds()
    assert folds[machines.NEW_SITE] == ["cwru", "hit-sm", "adi-cbm", "rotor"]
    for fold in folds[machines.UNSEEN_FAULT]:
        rigs, faults = zip(*(pair.split(":") for pair in fold.split(",")), strict=True)
        assert len(set(rigs)) == len(set(faults)) == len(rigs)
    monkeypatch.setattr(machines, "list_folds", lambda: {machines.NEW_SITE: ["cwru"]})
    options = [f"--scenarios={machines.NEW_SITE}", "--strategies=envelope-rule", "--seeds=1"]
    _, line = run_benchmark(machines, tmp_path, *options, f"--set=data-dir={shared_data}")
    scores = [float(cell.split()[-1]) for cell in line.split("|")]
    assert (
        line.startswith("envelope-rule") and len(scores) == 7 and all(0 <= score <= 100 for score in scores)
    )


def test_compute_scores_weights_rigs_and_classes_equally():
    classes = ["healthy", "inner", "outer", "ball"]
    errors = [[3, 1, 0, 0], [4, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]]
    recordings = {
        "small-1": {"likeliest": np.eye(4), "named": np.eye(4)},
        "large-1": {"likeliest": np.diag([4, 4, 0, 0]), "named": errors},
    }
    result = {"classes": classes, "recordings": recordings, "confident_answers": {"given": 5, "right": 4}}
    expected = [1, (0.5 + 1) / 2, 1, (0.875 + 0.5 + 1 + 1) / 4, 0.5 / 3, 0.125, 0.8]
    assert list(machines.compute_scores([result]).values()) == pytest.approx(expected)


def test_unknown_counts_each_diagnosis(shared_data, monkeypatch):
    load_recordings = unknown.load_recordings

    def load_subset(rig_name, data_directory):
        recordings = {recording.label: recording for recording in load_recordings("cwru", data_directory)}
        labels = ["healthy", "IR07", "OR07"] if rig_name == "cwru" else ["healthy"]
        return [replace(recordings[label], rpm=1797) for label in labels]

    monkeypatch.setattr(unknown, "RIGS", ("cwru", "other"))
    monkeypatch.setattr(unknown, "load_recordings", load_subset)
    lines = run_benchmark(unknown, f"--data-dir={shared_data}", "--seeds=1")
    assert [int(re.search(r"\((\d+) ", line)[1]) for line in lines] == [4, 4, 2, 2, 2]
    assert "right 100.0%" in lines[0] and "right" not in lines[2]


@pytest.mark.parametrize(
    "contender", ["plain", *(pytest.param(name, marks=SLOW) for name in ("inprocess", "quickstart"))]
)
def test_reference_job_reports_accuracy(contender, shared_data, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # on a busy machine, spinning threads cost minutes
    options = [f"--data-dir={shared_data}", f"--contenders={contender}", "--repeats=1", "--rounds=1"]
    [(name, _, _, accuracy)] = parse_markdown_rows(run_benchmark(reference_job, *options))
    assert name == contender and 0 < float(accuracy.removesuffix("%")) <= 100


@pytest.mark.parametrize(("group", "case_count"), [("own", 1), pytest.param("recordings", 6, marks=SLOW)])
def test_interfaces_times_each_case(group, case_count):
    lines = run_benchmark(interfaces, f"--groups={group}", "--repeats=1", "--other=true {}")
    rows = parse_markdown_rows(lines)
    assert len(rows) == case_count and all(
        re.fullmatch(r"\d+\.\d\d", cell) for row in rows for cell in row[1:]
    )


@pytest.fixture
def validate_arguments(tmp_path, monkeypatch):
    """Invokes `fedslim`. `run` only validates its settings, and other commands only parse their options."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedslim.engines.execute_run", lambda overrides, *_: resolve_run_settings(overrides))
    monkeypatch.setattr("fedslim.cli.options.print_result", lambda _: None)

    def validate_arguments(arguments):
        suffix = [] if arguments[0] == "run" else ["--help"]
        invocation = CliRunner().invoke(app, [*arguments, *suffix], catch_exceptions=False)
        assert invocation.exit_code == 0, invocation.output

    return validate_arguments


@pytest.mark.parametrize("contender", reference_job.FEDSLIM_OPTIONS)
def test_reference_job_contender_has_valid_arguments(contender, validate_arguments, tmp_path):
    validate_arguments(reference_job.build_command(contender, tmp_path, 1)[1:])


@pytest.mark.parametrize("group", interfaces.GROUPS)
def test_interfaces_group_has_valid_arguments(group, validate_arguments, monkeypatch):
    monkeypatch.setattr(interfaces, "SAMPLE_RATE", 1)
    monkeypatch.setattr(interfaces, "_write_wav", lambda *_: None)
    monkeypatch.setattr(interfaces, "ensure_run", lambda *_: None)
    for _, arguments in interfaces.GROUPS[group]():
        validate_arguments(arguments)
