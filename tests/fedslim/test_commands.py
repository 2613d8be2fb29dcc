"""The commands as users type them, on Ray too."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest
import tomli_w
from conftest import FAST_SETTINGS, build_fast_settings
from helpers import (
    ROOT,
    are_arrays_equal,
    load_weights,
    read_code_blocks,
    read_documented_file,
    run_flwr_script,
    write_plugins,
)
from lab_helpers import slow

from fedslim_app.flower_table import update_config_table
from simulations.engines.on_ray import compute_actor_count, compute_gpu_share
from tasks.data.rig import SAMPLE_RATE, SimulatedRecording
from tasks.data.windows import draw_windows
from tasks.plugins import PACKAGES
from tasks.process import OFFLINE_ENVIRONMENT
from tasks.settings import DataSettings
from tasks.sources.selection import open_source

FEDSLIM = str(Path(sys.executable).with_name("fedslim"))
FAST_OPTIONS = [f"--set={key}={value}" for key, value in FAST_SETTINGS.items()]
CONTRACT = """format_version scenario strategy seed classes rare_classes rounds seconds accuracy
macro_precision macro_f1 rare_recall recall parameters trained_windows exchanges resumed_from_round
teacher upload_bytes download_bytes"""


def run_command(*arguments, cwd, **options):
    return subprocess.run([FEDSLIM, *arguments], cwd=cwd, capture_output=True, text=True, **options)


def test_pyproject_run_config_is_current():
    pyproject = (ROOT / "pyproject.toml").read_text()
    assert update_config_table(pyproject) == pyproject, "run `make flower-table`"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "local-epoch=3"], "Unknown setting 'local-epoch'. Did you mean 'local-epochs'?"),
        (["--set", "batch-size=many"], "batch-size: Input should be a valid integer"),
        (["--strategy", "fedavg", "--set", "temperature=2"], "fedavg does not read `temperature`"),
        (["--model", "cnn", "--set", "lt-se=all"], "The model cnn does not read `lt-se`"),
        (["--rounds", "2", "--set", "num-server-rounds=3"], "num-server-rounds=3"),
        (["--set", "conditions=pump", "--set", "conditions=fan"], "conditions=pump"),
        (["--set", "replace-sites=north"], "replace-sites=north"),
        (["--model", "absent:Net"], "Cannot load absent:Net"),
        (["--strategy", "fedav"], "Did you mean 'fedavg'?"),
        (["--model", "resnet"], "Unknown model 'resnet'"),
        (["--set", "rare-classes=rust"], "Unknown class 'rust'"),
        (["--scenario", "cwru-composite", "--data-dir", "nowhere"], "97.mat is missing"),
        (["--resume", "--out", "nothing"], "no run to resume"),
    ],
)
def test_run_rejects_bad_input_before_starting(tmp_path, arguments, message):
    process = run_command("run", *arguments, cwd=tmp_path)
    assert process.returncode == 1 and message in process.stderr and "Traceback" not in process.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("cores", "gpus", "share"), [(16, 1, "0.125"), (6, 4, "0.5"), (3, 1, "0.333")])
def test_gpu_share_fits_every_actor(cores, gpus, share, monkeypatch):
    monkeypatch.setattr("simulations.engines.on_ray.count_usable_cores", lambda: cores)
    assert compute_gpu_share(100, gpus) == float(share)
    assert gpus * int(1 / float(share)) >= compute_actor_count(100, gpus)
    assert compute_gpu_share(100, 0) == 0


def test_help_is_plain_text(tmp_path):
    output = run_command("run", "--help", cwd=tmp_path).stdout
    assert "--data-dir" in output and "[default:" in output and "\\" not in output


def test_list_shows_every_kind_of_name(tmp_path):
    output = run_command("list", cwd=tmp_path).stdout
    assert all(
        name in output
        for name in ("cwru-composite", "relation-kd-paper", "lt-small", "snr-db=", "dfed-lt/table-5")
    )


def test_wheel_on_ray_gives_in_process_weights(run, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "installed", "zip")
    assert (tmp_path / "installed" / "fedslim").is_dir() and not list(tmp_path.glob("installed/*/benchmarks"))
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}  # comes before the checkout
    process = run_command("run", "--out", "on ray's", *FAST_OPTIONS, cwd=tmp_path, env=environment)
    assert process.returncode == 0, process.stderr
    assert re.search(r"Round 2/2 +validation: accuracy \d.* s left", process.stdout)
    on_ray = {"folder": tmp_path / "on ray's"}
    assert are_arrays_equal(load_weights(on_ray), load_weights(run(scenario="demo")))
    assert set(CONTRACT.split()) <= set(json.loads((on_ray["folder"] / "result.json").read_text()))
    again = run_command("run", "--out", "on ray's", cwd=tmp_path)
    assert again.returncode == 1 and "already holds a run" in again.stderr


def test_documented_strategy_runs_and_ray_failure_sets_exit_status(run, tmp_path, monkeypatch):
    example = read_documented_file("trimmed.py")
    assert len(example.splitlines()) < 40
    broken = (
        "\nclass Broken(TrimmedMean):\n    def aggregate_train(self, *_):\n        raise KeyError('oops')\n"
    )
    (tmp_path / "trimmed.py").write_text(example + broken)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    # Of three sites, the trimmed mean is the median.
    assert are_arrays_equal(
        load_weights(run(strategy="trimmed:TrimmedMean")), load_weights(run(strategy="fedmedian"))
    )
    process = run_command("run", "--strategy", "trimmed:Broken", "--set=window=512", cwd=tmp_path)
    assert process.returncode == 1 and "KeyError: 'oops'" in process.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_stopped_run_leaves_no_process_and_resumes_to_equal_weights(run, tmp_path, ending):
    name, settings = uuid.uuid4().hex, {"strategy": "fedkd", "rounds": 12}
    command = [
        FEDSLIM,
        "run",
        "--out",
        name,
        *(f"--set={key}={v}" for key, v in build_fast_settings(**settings).items()),
    ]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a shell's background jobs ignore it
    ) as launcher:
        next(line for line in launcher.stdout if line.startswith("Round 1/"))
        family = psutil.Process(launcher.pid).children(recursive=True)
        sockets = [connection for process in family for connection in process.net_connections("tcp")]
        launcher.send_signal(ending)
    assert launcher.returncode != 0 and len(family) > 5
    assert {connection.raddr.ip.removeprefix("::ffff:") for connection in sockets if connection.raddr} <= {
        "127.0.0.1",
        "::1",
    }
    assert not psutil.wait_procs(family, timeout=15)[1]
    resumed = run(**settings, out=str(tmp_path / name), resume=True)
    assert 1 <= resumed["resumed_from_round"] < 12
    assert are_arrays_equal(load_weights(resumed), load_weights(run(**settings)))


def copy_project(directory):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, directory / package)
    shutil.copy(ROOT / "pyproject.toml", directory)


def list_readme_flwr_commands():
    lines = "".join(read_code_blocks("README.md", "sh")).splitlines()
    return [line.partition("#")[0].strip() for line in lines if line.startswith("flwr run")]


def test_flower_env_matches_no_call_outs():
    assert (
        dict(re.findall(r"(?m)^export (\w+)=(.*)", (ROOT / "flower.env").read_text())) == OFFLINE_ENVIRONMENT
    )


@pytest.mark.slow
@slow
def test_readme_flwr_commands_run_unchanged(tmp_path):
    copy_project(tmp_path)
    for command in list_readme_flwr_commands():
        output = run_flwr_script(command, tmp_path)
        result = json.loads(Path(re.search(r" into (/\S+)", output)[1], "result.json").read_text())
        node_count = re.search(r"num-supernodes=(\d+)", command)
        assert len(result["sites"]) == (int(node_count[1]) if node_count else 2) and result["accuracy"] > 0.8


def test_flwr_run_ships_plugins_and_ends_failure_with_one_line(run, tmp_path, monkeypatch):
    copy_project(tmp_path)
    overrides = build_fast_settings(**write_plugins(tmp_path) | {"strategy": "fedavg"}) | {
        "strategy": "smoothed:Smoothed"
    }
    del overrides["server-steps"]
    run_config = overrides | {"strategy-options": '{"smoothing": 0.3}'}
    run_config["num-server-rounds"] = run_config.pop("rounds")
    (tmp_path / "own.toml").write_text(tomli_w.dumps(run_config))
    command = f"{list_readme_flwr_commands()[0]} --run-config own.toml"
    script = [
        f"{command} --federation-config num-supernodes=3",
        command,  # the scenario has three sites, and Flower starts two nodes
        "echo SEPARATOR",
        "flwr list --format json",
    ]
    output, listing = run_flwr_script("\n".join(script), tmp_path).split("SEPARATOR")
    [run_directory] = (tmp_path / "runs").iterdir()
    assert (run_directory / "result.json").exists() and str(run_directory) in output, output
    assert "num-supernodes=3" in output.strip().splitlines()[-1] and "Traceback" not in output, output
    assert sorted(re.findall(r"finished:(\w+)", listing)) == ["completed", "failed"]
    monkeypatch.chdir(tmp_path)
    assert are_arrays_equal(
        load_weights({"folder": run_directory}), load_weights(run(**overrides, smoothing=0.3))
    )


def write_recording(path, fault, start):
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = SimulatedRecording(fault, 25).read(start, start + 40_000)
    table = np.column_stack([np.arange(40_000) / SAMPLE_RATE, *samples])
    np.savetxt(path, table, "%.8f", ",", header="time,vibration,sound", comments="")


def test_walkthrough_from_csv_files_to_diagnosis(tmp_path):
    page = "docs/own-recordings.md"
    for number, path in enumerate(re.findall(r"^  (\S+\.csv)", (ROOT / page).read_text(), re.M)):
        write_recording(tmp_path / "recordings" / path, path.split("/")[1], number)
    write_recording(tmp_path / "new.csv", "inner-race", 99)  # which only the south site has seen
    [commands] = read_code_blocks(page, "sh")
    for command in commands.splitlines():
        process = run_command(*command.split()[1:], cwd=tmp_path)
        assert process.returncode == 0, process.stdout + process.stderr
    assert "inner-race" in process.stdout
    run_directory = tmp_path / "runs" / "plant"
    result = json.loads((run_directory / "result.json").read_text())
    assert (
        result["tested_at"] == "sites"
        and result["accuracy"] > 0.9
        and (run_directory / "report.html").exists()
    )
    assert set(result["cost"]) == {"flops", "latency_us", "memory_bytes", "onnx_bytes"}
    alone = run_command(
        "predict", "model.onnx", "../../new.csv", "--channels=vibration", "--format=json", cwd=run_directory
    )
    assert json.loads(alone.stdout)[0]["label"] == "inner-race"

    np.save(run_directory / "signal.npy", SimulatedRecording("outer-race", 25).read(7, 9007))
    [example] = read_code_blocks("docs/edge.md", "python")
    without_torch = "import sys; sys.modules.update(torch=None, flwr=None, tasks=None)\n"
    printed = subprocess.check_output(
        [sys.executable, "-c", without_torch + example], cwd=run_directory, text=True
    )
    assert printed == "outer-race\n"


def test_exported_model_reproduces_reported_accuracy(run):
    result = run(export=True, int8=True)
    source = open_source(
        DataSettings.from_mapping({"scenario": "rig-one-machine", "window": FAST_SETTINGS["window"]})
    )
    test = draw_windows(source.get_splits("server", None).test, source.task, 0, None)
    session = onnxruntime.InferenceSession(result["folder"] / "model.onnx")
    predicted = session.run(None, {"samples": test.samples * 50 - 3})[0].argmax(1)
    assert 0.5 < result["accuracy"] < 1
    assert (predicted == test.labels).mean() == pytest.approx(result["accuracy"], abs=1e-9)


def test_documented_scenario_is_valid(tmp_path):
    (tmp_path / "own.toml").write_text(read_code_blocks("docs/scenarios.md", "toml")[0])
    assert (
        len(open_source(DataSettings.from_mapping({"scenario": str(tmp_path / "own.toml")})).list_sites())
        == 3
    )
