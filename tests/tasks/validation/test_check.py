"""`fedslim data check`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import typer
from typer.testing import CliRunner

from fedslim.cli.check import check_recordings
from tasks.data.schema_negotiation import negotiate_task_locally
from tasks.errors import FedslimError
from tasks.settings import DataSettings
from tasks.sources.selection import open_source
from tasks.validation.check import check_data


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke_check(*arguments):
    app = typer.Typer()
    app.command()(check_recordings)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def simulate_tone(seed, length=9000):
    """Return a recording of a steady machine: a fixed tone, with noise from `seed`."""
    return 0.5 * np.sin(np.arange(length) * 0.2) + np.random.default_rng(seed).normal(0, 0.01, length)


def write_wav(name, samples):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, samples, 8000, "FLOAT")


def test_check_prints_counts_and_saves_figure_per_class():
    for seed, name in enumerate(["one/ok/a", "one/ok/b", "one/[red]$\\x{$/a", "test/OK/a"]):
        write_wav(f"plant/{name}.wav", simulate_tone(seed))
    Path("fedslim-check").mkdir()
    Path("fedslim-check/ok.png").write_text("mine")
    result = invoke_check("plant")
    assert result.exit_code == 0
    lines = [line.split() for line in result.stdout.splitlines()]
    heading = lines.index(["Windows", "by", "site", "[red]$\\x{$", "ok"])
    assert lines[heading + 1 : heading + 3] == [["one", "8", "16"], ["test", "0", "8"]]
    starts = {path.name: path.read_bytes()[:4] for path in Path("fedslim-check").iterdir()}
    assert starts == {"ok.png": b"mine", "ok-2.png": b"\x89PNG", "red-x.png": b"\x89PNG"}


def test_check_data_reports_every_problem():
    files = {
        "good": simulate_tone(0),
        "copy": simulate_tone(0),
        "leak": simulate_tone(0),
        "flat": np.ones(9000),
        "short": simulate_tone(1, 100),
    }
    for name, samples in (files | {"clipped": simulate_tone(2).clip(-0.4, 0.4)}).items():
        write_wav(f"{name}.wav", samples)
    np.save("bare.npy", simulate_tone(3))
    rows = ["good.wav,ok,a", "copy.wav,ok,b", "leak.wav,ok,test", "flat.wav,worn,a", "short.wav,worn,a"]
    rows += ["clipped.wav,worn,b", "gone.wav,ok,a", "bare.npy,bent,test", "good.wav,,c"]
    Path("m.csv").write_text("\n".join(["path,label,site", *rows]))
    problems = check_data([Path("m.csv")], 2048).problems
    expected_patterns = (
        "line 10: .*good.wav",
        "^gone.wav: ",
        "^flat.wav: ch1 .* 1\\.$",
        "^short.wav: .*100 .*2,048",
        "^clipped.wav: ch1 .*-0.4 or 0.4",
        "^good.wav and copy.wav: .*'a' and 'b'",
        "^good.wav and leak.wav: .*site 'a'.*test",
        "^copy.wav and leak.wav: .*site 'b'.*test",
        "^bare.npy: .*--sample-rate",
        "'bent'",
    )
    assert len(problems) == len(expected_patterns)
    for pattern in expected_patterns:
        assert any(re.search(pattern, problem) for problem in problems), pattern


def test_check_keeps_problems_out_of_json():
    np.save("short.npy", simulate_tone(0, 100))
    result = invoke_check("short.npy", "gone.csv", "--format", "json")
    assert json.loads(result.stdout) == [
        {"path": "short.npy", "sample_rate": None, "channels": ["ch1"], "samples": 100}
    ]
    assert result.exit_code == 1
    assert "short.npy: " in result.stderr
    assert "gone.csv: " in result.stderr


def test_check_data_accepts_pure_and_quantised_tones():
    write_wav("pure.wav", np.sin(np.arange(9000) * np.pi / 8))
    write_wav("coarse.wav", np.round(20.49 * np.sin(np.arange(9000) * 0.01)))
    assert check_data([Path("pure.wav"), Path("coarse.wav")], 2048).problems == []


def test_check_data_reports_same_errors_as_run():
    write_wav("a.wav", simulate_tone(0, 30_000))
    write_wav("b.wav", simulate_tone(1, 30_000))
    for rows in ("a.wav,ok,x\na.wav,worn,x", "a.wav,ok,x\nb.wav,worn,test", "a.wav,ok,x", "a.wav,ok,server"):
        Path("m.csv").write_text(f"path,label,site\n{rows}")
        settings = DataSettings(data="m.csv")
        with pytest.raises(FedslimError) as error:
            negotiate_task_locally(open_source(settings, check_leaks=True), settings)
        assert any(problem.endswith(str(error.value)) for problem in check_data([Path("m.csv")]).problems)


def test_check_data_lists_recordings_in_manifest_order():
    rows = [("0.wav", "ok", "b"), ("1.wav", "ok", "test"), ("2.wav", "worn", "a"), ("3.wav", "worn", "b")]
    for seed, (name, _, _) in enumerate(rows):
        write_wav(name, simulate_tone(seed))
    Path("m.csv").write_text("\n".join(["path,label,site,machine", *(",".join((*row, "m")) for row in rows)]))
    entries = [recording.entry for recording in check_data([Path("m.csv")]).recordings]
    assert [(entry.path.name, entry.label, entry.site) for entry in entries] == rows


def test_check_accepts_advised_options():
    np.savez("two.npz", first=simulate_tone(0), second=simulate_tone(1, 5000), fs=25)
    failure = invoke_check("two.npz")
    assert (failure.exit_code, "--channels" in failure.stdout) == (1, True)
    assert "--sample-rate" in invoke_check("two.npz", "--channels", "second").stdout
    result = invoke_check("two.npz", "--channels", "second", "--sample-rate", "8000", "--format", "json")
    assert json.loads(result.stdout) == [
        {"path": "two.npz", "sample_rate": 8000, "channels": ["second"], "samples": 5000}
    ]
    assert (result.exit_code, "--sample-rate" in result.stderr) == (0, False)


def test_check_applies_channels_to_data_sets():
    for seed, label in enumerate(["ok", "worn"]):
        Path("plant/one", label).mkdir(parents=True)
        np.savez(
            f"plant/one/{label}/a.npz",
            first=simulate_tone(seed, 90_000),
            second=simulate_tone(9, 50_000),
            fs=8000,
        )
    assert any("--channels" in problem for problem in check_data([Path("plant")]).problems)
    report = check_data([Path("plant")], channels=["first"])
    assert (report.problems, [recording.signal.length for recording in report.recordings]) == (
        [],
        [90_000] * 2,
    )
