"""The locks and the files of a run's directory."""

import re

import pytest

from fedslim_app.results.run_directory import RunDirectory, encode_csv
from fedslim_app.settings import RunSettings
from tasks.errors import FedslimError


def test_lock_for_server_excludes_second_server(tmp_path, monkeypatch):
    monkeypatch.setattr("fedslim_app.results.run_directory.LOCK_TIMEOUT_SECONDS", 0.1)
    settings, directory = RunSettings.resolve({"out": str(tmp_path)}), RunDirectory(tmp_path)
    with directory.lock_for_server(settings), pytest.raises(FedslimError, match=re.escape(str(tmp_path))):
        directory.lock_for_server(settings).__enter__()


def test_lock_for_server_keeps_token_and_settings_on_resume(tmp_path):
    directory = RunDirectory(tmp_path)
    with directory.lock_for_server(RunSettings.resolve({})) as token:
        pass
    with directory.lock_for_server(RunSettings.resolve({"resume": True, "deadline": 5})) as resumed_token:
        assert resumed_token == token
    with pytest.raises(FedslimError, match=r"seed.*0.*3"):
        directory.lock_for_server(RunSettings.resolve({"resume": True, "seed": 3})).__enter__()


def test_lock_for_launcher_rejects_locked_or_finished_directory(tmp_path):
    directory = RunDirectory(tmp_path / "runs/out")
    with directory.lock_for_launcher(resume=False):
        with pytest.raises(FedslimError, match="runs/out"):
            directory.lock_for_launcher(resume=False).__enter__()
        assert directory.path.exists()
    assert not list(tmp_path.iterdir())
    with directory.lock_for_launcher(resume=False):
        directory.result.touch()
    with pytest.raises(FedslimError, match=r"runs/out.*--out"):
        directory.lock_for_launcher(resume=False).__enter__()


def test_create_rejects_unwritable_path(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FedslimError, match="file/out"):
        RunDirectory(tmp_path / "file/out").create()


def test_encode_csv_unites_columns_and_escapes_formulas():
    assert encode_csv([{"a": -1}, {"b": "=x", "a": None}]) == b"a,b\n-1,\n,'=x\n"
