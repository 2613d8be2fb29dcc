"""`import fedslim`, and a researcher's own network, strategy and data set."""

import ast
import json
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from conftest import build_fast_settings
from helpers import ROOT, are_arrays_equal, load_weights, read_documented_file, write_plugins

import fedslim
import strategies

RATE = 8000
SMALL = {"engine": "inprocess", "window": 256, "rounds": 3, "report": False, "strategy": "fedavg"}
HOST = """
import gc, logging, os, random, signal, sys
import flwr.app, numpy, torch  # importing Flower draws from `random` and sets its log level
from flwr.supercore.task_identity import TaskIdentity

def state():
    return {
        "environment": dict(os.environ), "path": list(sys.path), "folder": os.getcwd(),
        "collector": (gc.get_threshold(), gc.get_freeze_count()), "threads": torch.get_num_threads(),
        "generators": (random.getstate(), numpy.random.get_state()[1].tobytes()),
        "torch": torch.get_rng_state().tolist(), "log": logging.getLogger("flwr").level,
        "signal": signal.getsignal(signal.SIGTERM), "run": TaskIdentity._run_id,
    }

torch.set_num_threads(3)
before = state()
exec(open("quickstart.py").read(), {})
import fedslim
own = {"strategy": "dp-fedavg", "model": "my_network:WideKernel"}
fedslim.run(**own, window=256, rounds=1, engine="inprocess", report=False)
print([key for key, value in state().items() if value != before[key]])
"""


def simulate_tone(hertz, seed):
    return np.sin(2 * np.pi * hertz * np.arange(RATE) / RATE) + np.random.default_rng(seed).normal(
        0, 0.5, RATE
    )


def simulate_sites(healthy=300, worn=1100):
    return {
        site: {"healthy": simulate_tone(healthy, n), "worn": simulate_tone(worn, n + 9)}
        for n, site in enumerate(("north", "south"))
    }


def run_python(code, directory):
    return subprocess.run([sys.executable, "-c", code], cwd=directory, capture_output=True, text=True)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDSLIM_CACHE", str(tmp_path / "cache"))


def test_quickstart_is_quiet_and_restores_process_state(tmp_path):
    for name in ("quickstart.py", "my_network.py"):
        (tmp_path / name).write_text(read_documented_file(name))
    process = run_python(HOST, tmp_path)
    assert process.returncode == 0, process.stderr
    accuracy, answer, changed = process.stdout.splitlines()
    assert float(accuracy) > 0.95 and answer.startswith("worn ") and changed == "[]"
    assert not list((tmp_path / "cache" / "arrays").iterdir())


def test_diagnose_agrees_on_files_arrays_and_tables_without_torch(tmp_path):
    two = {
        site: {label: {"x": x, "y": x[::-1]} for label, x in signals.items()}
        for site, signals in simulate_sites().items()
    }
    run = fedslim.run(data=two, sample_rate=RATE, out="run", **SMALL)
    assert len(run.history) == 3 and run.model.channels == ("x", "y")
    table = pd.DataFrame({"y": simulate_tone(1100, 50), "x": simulate_tone(1100, 51)}).astype("float32")
    table.to_csv("new.csv", index=False)
    answers = [run.model.diagnose(source, sample_rate=RATE) for source in ("new.csv", table, dict(table))]
    answers.append(run.model.diagnose(table[["x", "y"]].to_numpy().T, sample_rate=RATE, channels="x,y"))
    assert {(answer.label, round(answer.confidence, 5)) for answer in answers} == {
        ("worn", round(answers[0].confidence, 5))
    }
    script = "import sys, fedslim; fedslim.load('run').diagnose('new.csv', sample_rate=8000)"
    script += "; print(sorted({'torch', 'flwr'} & set(sys.modules)))"
    assert run_python(script, tmp_path).stdout == "[]\n"
    for bad, cause in ((np.array(["a"]), "real numbers"), ({"x": [1.0], "y": [1.0, 2]}, "one length")):
        with pytest.raises(fedslim.FedslimError, match=cause):
            run.model.diagnose(bad, sample_rate=RATE)
    with pytest.raises(fedslim.FedslimError, match="`sample_rate`"):
        run.model.diagnose(table)


def test_run_isolates_concurrent_runs_with_equal_site_names():
    def train_weights(name, data):
        run = fedslim.run(data=data, sample_rate=RATE, out=name, export=False, **SMALL)
        return load_weights({"folder": run.folder})

    plants = [simulate_sites(), simulate_sites(healthy=1100, worn=300)]
    sequential = list(map(train_weights, "ab", plants, strict=True))
    with ThreadPoolExecutor(2) as pool:
        concurrent = list(pool.map(train_weights, "cd", plants))
    assert all(map(are_arrays_equal, sequential, concurrent, strict=True)) and not are_arrays_equal(
        *sequential
    )


def test_run_accepts_strategy_instance_and_rejects_unknown_keyword(run):
    overrides = {
        key: value for key, value in build_fast_settings(strategy="fedprox").items() if key != "strategy"
    }
    api_run = fedslim.run(strategy=strategies.FedProx(proximal_mu=3), engine="inprocess", **overrides)
    assert api_run.result["strategy"] == "fedprox"
    assert are_arrays_equal(
        load_weights({"folder": api_run.folder}), load_weights(run(strategy="fedprox", proximal_mu=3))
    )
    with pytest.raises(fedslim.FedslimError, match="Did you mean 'local-epochs'"):
        fedslim.run(local_epoch=1)
    with pytest.raises(fedslim.FedslimError, match="Unknown engine"):
        fedslim.run(engine="threads")


def test_compare_returns_one_row_per_run(monkeypatch):
    monkeypatch.setattr(
        "simulations.studies.directory.write_study_report", lambda *_: None
    )  # tested elsewhere
    settings = {key: value for key, value in SMALL.items() if key != "strategy"}
    table = fedslim.compare(
        data=simulate_sites(),
        sample_rate=RATE,
        strategies=["fedavg", strategies.FedProx],
        sweep={"proximal_mu": [0, 9]},
        seeds=2,
        controls=False,
        export=False,
        **settings,
    )
    means = table.groupby("method")["accuracy"].mean()
    assert list(means.index) == ["fedavg", "fedprox (proximal-mu=0)", "fedprox (proximal-mu=9)"]
    assert len(table) == 6 and table["accuracy"].dtype == float and means.iloc[0] == means.iloc[1]


def test_import_on_older_python_names_required_version(tmp_path):
    process = run_python("import sys; sys.version_info = (3, 11, 7); import fedslim_app.client_app", tmp_path)
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    assert f"needs Python {needed.removeprefix('>=')}, not 3.11" in process.stderr
    # That Python must be able to read the check.
    ast.parse((ROOT / "fedslim_app" / "__init__.py").read_text(), feature_version=(3, 11))


@pytest.mark.parametrize("name", ["tasks", "strategies"])
def test_import_names_module_that_shadows_package(name, tmp_path):
    (tmp_path / f"{name}.py").write_text("class Mine: pass\n")
    assert f"{name}.py hides fedslim's own package `{name}`" in run_python("import fedslim", tmp_path).stderr
    with pytest.raises(fedslim.FedslimError, match=f"{name}.py hides fedslim's own package"):
        fedslim.run(strategy=f"{name}:Mine")


def test_plugins_give_equal_weights_in_process_and_on_ray(tmp_path):
    overrides = write_plugins(tmp_path)
    in_process, unsmoothed = (
        fedslim.run(**overrides, smoothing=value, engine="inprocess", export=False) for value in (0.2, 0)
    )
    on_ray = fedslim.run(**overrides, smoothing=0.2)
    in_process, unsmoothed, ray_weights = (
        load_weights({"folder": run.folder}) for run in (in_process, unsmoothed, on_ray)
    )
    assert (
        are_arrays_equal(in_process, ray_weights)
        and not are_arrays_equal(in_process, unsmoothed)
        and in_process["branches.0.module.0.weight"].shape == (24, 1, 96)
    )
    assert on_ray.model.classes == ("healthy", "outer-race")


def test_plugin_network_serves_as_teacher(run, tmp_path):
    (tmp_path / "my_network.py").write_text(read_documented_file("my_network.py"))
    result = run(model="my_network:WideKernel", window=2048)
    assert result["teacher"]["accuracy"] > 0.3 and result["accuracy"] > 0.9


TYPED = """
from typing import TYPE_CHECKING

from flwr.serverapp.strategy import FedAvg
from torch import nn

if TYPE_CHECKING:
    from collections.abc import Sequence

class Network(nn.Linear):
    def __init__(self, window, widths: Sequence[int] = (7,)):
        super().__init__(window, *widths)

class Strategy(FedAvg):
    def __init__(self, shares: Sequence[float] = (1.0,)):
        super().__init__(*shares)
"""


def test_plugins_may_use_type_checking_imports(run, tmp_path, monkeypatch):
    (tmp_path / "my_network.py").write_text(TYPED)
    monkeypatch.syspath_prepend(tmp_path)
    result = run(model="my_network:Network", strategy="my_network:Strategy")
    assert load_weights(result)["branches.0.module.weight"].shape == (7, 512)


class Flat(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 3)


def test_invalid_plugins_are_rejected(run, tmp_path):
    with pytest.raises(fedslim.FedslimError, match=r"must build .* \(windows, 1, 512\)"):
        run(model="test_api:Flat", strategy="fedavg")
    with pytest.raises(fedslim.FedslimError, match="not a subclass of"):
        run(strategy="test_api:Flat")
    overrides = write_plugins(tmp_path)
    with pytest.raises(fedslim.FedslimError, match="smoothing: Input should be less than 1"):
        fedslim.run(**overrides, strategy_options=json.dumps({"smoothing": 2}))
    soundfile.write(tmp_path / "recordings" / "ok.wav", simulate_tone(300, 0) / 5, RATE)
    table = read_documented_file("pumps.toml").replace("ok-slow.csv", "ok.wav").replace('"acc*"', "0")
    (tmp_path / "pumps.toml").write_text(table)
    with pytest.raises(
        fedslim.FedslimError, match=r"ok.wav states 8000 Hz, but its data set's `sample-rate` is 25600"
    ):
        fedslim.run(**overrides, engine="inprocess")
