import json
import re
import signal
import subprocess
import sys

import psutil
import pytest
from conftest import FAST_SETTINGS, build_fast_settings
from report_helpers import read_csv_rows
from typer.testing import CliRunner

from fedslim.cli.main import app
from fedslim_app.hosting.host import find_free_port, wait_for_port
from fedslim_app.hosting.supervisor import run_supervised
from simulations.engines.private_ray import build_ray_environment, create_ray_home
from tasks.errors import FedslimError

TINY_SCENARIO = """
dataset = "rig"
rare-classes = ["broken-rotor-bar"]
calibration = {windows = 3}
test = {windows = 12}
sites = [{copies = 2, windows = 3}]
"""
FEDSLIM = [sys.executable, "-P", "-c", "from fedslim.cli.main import main; main()"]
TWO_STRATEGIES = ("--strategies", "relation-kd,fedavg", "--seeds", "3", "--no-controls")


@pytest.fixture(scope="module")
def build_arguments(tmp_path_factory):
    scenario = tmp_path_factory.mktemp("scenario") / "tiny.toml"
    scenario.write_text(TINY_SCENARIO)

    def build_arguments(out, *options, **settings):
        fast_settings = (
            FAST_SETTINGS
            if "relation-kd,fedavg" in options
            else build_fast_settings(strategy="fedavg", scenario=scenario)
        )
        assignments = [f"--set={key}={value}" for key, value in (fast_settings | settings).items()]
        return ["compare", "--scenario", str(scenario), "--out", str(out), *assignments, *options]

    return build_arguments


@pytest.fixture(scope="module")
def compare(build_arguments):
    def compare(out, *options, **settings):
        arguments = build_arguments(out, *options, "--engine", "inprocess", **settings)
        invocation = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert invocation.exit_code == 0, invocation.output
        return invocation.output

    return compare


@pytest.fixture(scope="module")
def reference_study(compare, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    return out, compare(out, *TWO_STRATEGIES)


def test_compare_tabulates_each_run_and_each_method(reference_study):
    out, output = reference_study
    runs, (lead, baseline) = read_csv_rows(out / "results.csv"), read_csv_rows(out / "summary.csv")
    assert [(run["strategy"], run["seed"]) for run in runs] == [
        (strategy, seed) for strategy in ("relation-kd", "fedavg") for seed in "012"
    ]
    for run in runs:
        result = json.loads((out / run["folder"] / "result.json").read_text())
        for key in ("accuracy", "rare_recall", "parameters", "trained_windows", "upload_bytes", "exchanges"):
            assert float(run[key]) == result[key]
    mean = sum(float(run["accuracy"]) for run in runs[:3]) / 3
    assert float(lead["accuracy_mean"]) == pytest.approx(mean)
    assert (lead["accuracy_against"], baseline["role"]) == ("fedavg", "baseline")
    for text in (output, (out / "report.html").read_text()):
        assert re.search(r"simulated.* 72 non-overlapping .* 12 ", text)
        assert f"{100 * mean:.1f} ±" in text


def test_compare_rejects_changed_settings_and_foreign_directories(reference_study, compare, tmp_path):
    out, _ = reference_study
    with pytest.raises(FedslimError, match=r"rounds.*2.*3"):
        compare(out, *TWO_STRATEGIES, rounds=3)
    with pytest.raises(FedslimError, match=r"fedavg-seed-0.*settings\.json"):
        compare(out / "fedavg-seed-0", *TWO_STRATEGIES)
    with pytest.raises(FedslimError, match="'nothing'"):
        compare(tmp_path / "never", "--strategies", "fedavg,nothing")
    assert not (tmp_path / "never").exists()


def test_compare_finishes_other_cells_after_failure(compare, tmp_path):
    with pytest.raises(FedslimError, match=r"1 of 4 runs failed.*\nrelation-kd, seed 0: .*calibration"):
        compare(
            tmp_path, "--strategies", "relation-kd,fedavg", "--seeds", "1", calibration="none", student=True
        )
    assert [run["strategy"] for run in read_csv_rows(tmp_path / "results.csv")] == [
        "fedavg",
        "local",
        "centralized",
    ]
    assert "1 of 4 runs failed" in (tmp_path / "report.html").read_text()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_compare_on_ray_leaves_no_process_when_killed_and_resumes(
    reference_study, build_arguments, compare, tmp_path_factory
):
    # Messages hold the path, so its length must equal that of `reference_study`.
    tmp_path = tmp_path_factory.mktemp("interrupted")
    with subprocess.Popen(
        [*FEDSLIM, *build_arguments(tmp_path, *TWO_STRATEGIES)], stdout=subprocess.PIPE, text=True
    ) as process:
        assert any(line.startswith("[1/6]") for line in process.stdout)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
    assert len(children) > 3
    assert not any(map(is_alive, psutil.wait_procs(children, timeout=10)[1]))
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/result.json")}
    assert 0 < len(modification_times) < 6

    assert f"of which {len(modification_times)} are finished" in compare(tmp_path, *TWO_STRATEGIES)
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert (tmp_path / "summary.csv").read_text() == (reference_study[0] / "summary.csv").read_text()


def test_compare_on_cluster_ships_plugin_and_returns_run_directory(
    reference_study, build_arguments, tmp_path
):
    (tmp_path / "custom.py").write_text(
        "from strategies.baselines.fedavg import FedAvg\nclass Custom(FedAvg): pass\n"
    )
    out, port = tmp_path / "out", find_free_port()
    cluster = "import ray, signal; ray.init('local', num_cpus=1, include_dashboard=False); signal.pause()"
    with (tmp_path / "ray.log").open("wb") as log, create_ray_home() as home:
        environment = build_ray_environment(home) | {"RAY_GCS_SERVER_PORT": str(port)}
        with run_supervised([sys.executable, "-c", cluster], environment, home, log) as head:
            wait_for_port(port, head, "Ray", tmp_path / "ray.log")
            address = f"127.0.0.1:{port}"
            options = (
                "--strategies",
                "custom:Custom",
                "--seeds",
                "1",
                "--no-controls",
                "--ray-address",
                address,
            )
            subprocess.run(
                [*FEDSLIM, *build_arguments(out, *options)], cwd=tmp_path, env=environment, check=True
            )
    (run_path,) = out.glob("custom-*")
    assert not json.loads((run_path / "settings.json").read_text())["settings"]["out"].startswith(str(out))
    weights = (reference_study[0] / "fedavg-seed-0" / "model.safetensors").read_bytes()
    assert (run_path / "model.safetensors").read_bytes() == weights


def test_compare_rejects_unreachable_cluster_address(build_arguments, tmp_path):
    address = f"127.0.0.1:{find_free_port()}"
    arguments = build_arguments(tmp_path, *TWO_STRATEGIES, "--ray-address", address)
    with pytest.raises(FedslimError, match=address):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
