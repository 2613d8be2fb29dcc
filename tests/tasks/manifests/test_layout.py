"""Directories with a level between the site and the label, or below the label."""

import pytest
from folder_helpers import LABELS, ONE_EXCHANGE, simulate_recording, write_wav

from tasks.errors import FedslimError
from tasks.manifests.manifest import read_manifest, read_site_directory
from tasks.validation.check import check_data


def create_tree(root, directories):
    for directory in directories.split():
        (root / directory).mkdir(parents=True, exist_ok=True)
        (root / directory / "1.wav").touch()
    return root


@pytest.mark.parametrize(
    "directories",
    [
        "a/pump1/healthy a/pump1/inner a/fan1/healthy a/fan1/outer",
        "a/K7/OK a/K7/klasse2 a/K8/klasse3",
        "a/P-101/normal/may a/P-101/worn/june",
        "a/ball-mill/good a/ball-mill/x a/ball-1/good a/ball-1/worn",
        "a/pump1/inner a/fan1/outer",
        "a/K7/healthy a/K7/x b/K8/x",
    ],
)
def test_read_manifest_reads_machine_level(tmp_path, directories):
    entries = read_manifest(create_tree(tmp_path, directories))
    expected_rows = sorted(tuple(directory.split("/")[:3]) for directory in directories.split())
    assert sorted((entry.site, entry.machine.name, entry.label) for entry in entries) == expected_rows
    assert read_site_directory(tmp_path / "a", "a") == [entry for entry in entries if entry.site == "a"]


@pytest.mark.parametrize(
    "directories",
    [
        "a/healthy/may a/healthy/june a/x/may",
        "a/healthy/pump1 a/healthy/fan1 a/inner/pump1",
        "a/healthy/normal a/healthy/heavy a/x/normal a/x/heavy",
        "a/healthy a/inner/baseline a/inner/may/ok",
        "a/healthy/normal a/x/normal b/x/normal",
        "a/x/normal a/x/heavy a/y/normal",
        "a/IR007/normal a/OR007/normal",
        "a/x/may a/y/may b/x/may b/y/june",
        "a/pump a/fan",
        "Normal/healthy Normal/x",
    ],
)
def test_read_manifest_keeps_subdirectories_below_labels(tmp_path, directories):
    entries = read_manifest(create_tree(tmp_path, directories))
    expected_rows = sorted(tuple(directory.split("/")[:2]) for directory in directories.split())
    assert sorted((entry.site, entry.label) for entry in entries) == expected_rows
    assert all(entry.machine.name == entry.site for entry in entries)


@pytest.mark.parametrize(
    ("directories", "expected_names"),
    [
        ("a/healthy a/pump1/healthy a/pump1/worn", ["pump1", "healthy"]),
        ("a/worn/may a/pump1/healthy", ["pump1", "worn"]),
        ("a/line1/pump1/healthy a/line1/pump1/worn", ["line1/pump1", "healthy"]),
        ("a/pump1/x a/pump1/y a/fan1/x", ["fan1, pump1", "x, y"]),
        ("a/K1/x a/K1/y b/K2/x b/K2/y", ["K1", "x, y"]),
        ("healthy/fan1 healthy/pump1 worn/fan1", ["'healthy'"]),
    ],
)
def test_run_and_check_refuse_ambiguous_levels(tmp_path, directories, expected_names):
    with pytest.raises(FedslimError) as error:
        read_manifest(create_tree(tmp_path, directories))
    assert all(name in str(error.value) for name in expected_names)
    assert check_data([tmp_path]).problems == [str(error.value)]


def test_machine_file_settles_ambiguous_levels(tmp_path):
    create_tree(tmp_path, "a/pump1/x a/pump1/y a/fan1/x")
    (tmp_path / "a/machine.toml").write_text("rpm = 900")
    (tmp_path / "a/pump1/machine.toml").write_text('machine = "pump1"\nrpm = 1500')
    rows = [(entry.machine.name, entry.machine.rpm, entry.label) for entry in read_manifest(tmp_path)]
    assert rows == [("fan1", 900, "x"), ("pump1", 1500, "x"), ("pump1", 1500, "y")]


def test_read_manifest_refuses_empty_label_of_machine(tmp_path):
    create_tree(tmp_path, "a/pump1/healthy a/pump1/worn")
    (tmp_path / "a/pump1/loose").mkdir()
    with pytest.raises(FedslimError, match="loose"):
        read_manifest(tmp_path)


def test_run_and_check_learn_labels_of_machines(run, tmp_path):
    data = tmp_path / "data"
    for index, machine in enumerate(["north/pump1", "north/fan1", "south/pump1", "test/pump1"]):
        for label in LABELS:
            write_wav(data / machine / label / "1.wav", simulate_recording(label, index))
    result, report = run(data=str(data), **ONE_EXCHANGE), check_data([data])
    assert tuple(result["classes"]) == LABELS and result["accuracy"] > 0.7
    assert result["recall_by_site"]["south"]["healthy"] is None  # two sites have a pump1, so neither owns it
    assert not report.problems and {label for _, label in report.count_windows_by_site_and_class()} == set(
        LABELS
    )
