"""The requirements that `fedslim_app` checks when a site imports a run's code."""

import runpy
import tomllib

import flwr
import pytest
from helpers import ROOT

import fedslim_app


def test_import_on_older_flower_names_both_versions(monkeypatch):
    required = ".".join(map(str, fedslim_app.MIN_FLOWER_VERSION))
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert any(line.startswith(f"flwr[simulation]>={required},") for line in dependencies)
    monkeypatch.setattr(flwr, "__version__", "1.42.0")
    with pytest.raises(RuntimeError, match=rf"Flower {required}, not 1\.42"):
        runpy.run_path(fedslim_app.__file__)
