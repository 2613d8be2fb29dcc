"""`fedslim monitor` on the simulated rig."""

import csv
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import chdir, closing, redirect_stdout
from datetime import datetime
from importlib.metadata import packages_distributions, requires
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import ROOT, read_code_blocks, read_documented_file
from monitor_helpers import (
    BASELINE_SIZE,
    HUM,
    LENGTH,
    NOISE,
    SHORT_LENGTH,
    build_arguments,
    get_state_letters,
    invoke_cli,
    save_snapshots,
    simulate_faulty,
    simulate_healthy,
    simulate_snapshot,
)
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import fedslim
from tasks.data.rig import SAMPLE_RATE
from tasks.errors import FedslimError
from tasks.monitoring.series import STATE_FILE
from tasks.monitoring.store import open_store


def run_python(script, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True
    )


def test_walkthrough_names_small_fault_from_other_sites(walkthrough):
    directory, result = walkthrough
    rows = list(csv.DictReader((directory / "watch/monitor.csv").read_text().splitlines()))
    assert re.fullmatch("b{12}h{13,22}w+a+", "".join(row["state"][0] for row in rows))
    named = next(row for row in rows if row["label"] == "outer-race")
    assert float(named["rms"]) < 1.1 * float(rows[0]["rms"]) and rows[-1]["label"] == "outer-race"
    index = [float(row["health_index"]) for row in rows[32:]]
    assert index == sorted(index) and index[-1] > index[-4] > index[-8] > index[-12]
    assert result.exit_code == 4
    assert (
        result.stdout.splitlines()[-1] == read_code_blocks("docs/monitoring.md", "text")[0].splitlines()[-1]
    )
    with chdir(directory), redirect_stdout(StringIO()) as printed:
        exec(read_documented_file("watch.py"), {})
    assert printed.getvalue().startswith("alarm outer-race 2026-03-02")


def test_page_is_self_contained(walkthrough):
    page = (walkthrough[0] / "watch/monitor.html").read_text()
    for words in ("Alarm since 2026-03-02", "Health index", "Outer race", "Envelope spectrum", "mm/s"):
        assert words in page
    assert [link[:15] for link in re.findall(r'(?:href|src)="([^"]*)', page)] == ["data:image/png;"]
    assert "<script" not in page and "nan" not in re.sub('href="[^"]*', "", page)


@pytest.mark.parametrize("length", [LENGTH, SHORT_LENGTH])
def test_incremental_runs_match_single_run(run_monitor, length):
    series = [*simulate_healthy(7, length=length), np.zeros(length), *simulate_faulty(4, length=length)]
    steps = [run_monitor(series[:3])]
    for first, last in ((3, 7), (7, 9), (9, 12)):
        save_snapshots(series[first:last], first)
        steps.append(run_monitor())
    assert [item.files_read for item in steps] == [3, 4, 2, 3] and run_monitor().files_read == 0
    complete = run_monitor(out="afresh").verdicts
    assert all(item.verdicts == complete[: len(item.verdicts)] for item in steps)
    assert get_state_letters(steps[-1]) == "hhshaaa"


@pytest.mark.parametrize("length", [LENGTH, SHORT_LENGTH])
def test_single_outlier_raises_no_warning(run_monitor, length):
    series = simulate_healthy(14, length=length)
    series[2], series[10] = simulate_faulty(2, 20, length=length)
    history = run_monitor([*series, *simulate_faulty(2, length=length)], baseline_first=8)
    assert re.fullmatch("(hb+)?h+[hw]a", get_state_letters(history)) and history.verdicts[10].deviation > 2.5
    assert max(item.health_index for item in history.verdicts[:-2]) < 1


def test_short_snapshots_are_averaged_until_fault_is_named(run_monitor):
    history = run_monitor(
        [*simulate_healthy(10, length=SHORT_LENGTH), *simulate_faulty(16, 1, length=SHORT_LENGTH)],
        baseline_first=10,
    )
    assert history.verdicts[-1].evidence["outer"] > 1 and history.label == "outer-race"
    assert any("averaged" in note for note in history.notes)


def test_stop_is_no_fault_and_clears_no_alarm(run_monitor):
    stops = [HUM, 0.01 * NOISE, 0.2 * NOISE]
    history = run_monitor([HUM, *simulate_healthy(6), *stops, simulate_snapshot(7), *simulate_faulty(2), HUM])
    assert get_state_letters(history) == "sbbbbbhssshhas"
    assert {item.condition for item in history.verdicts if item.state == "stopped"} == {"stopped"}
    assert (history.state, history.status, history.label) == ("alarm", 4, "outer-race")


def test_speed_change_is_detected_and_hides_no_fault(run_monitor):
    faster = [1.7 * item for item in simulate_healthy(3, hertz=30)]
    history = run_monitor(
        [
            *simulate_healthy(BASELINE_SIZE),
            *faster,
            *simulate_healthy(2, hertz=20),
            *simulate_faulty(2, 1.5, hertz=30),
        ]
    )
    assert get_state_letters(history) == "hhhhhhw" and (history.label, history.status) == ("outer-race", 3)
    assert {item.condition for item in history.verdicts[BASELINE_SIZE:]} == {"other-speed"}
    assert [item.rpm for item in history.verdicts[BASELINE_SIZE:10]] == pytest.approx(
        [1800] * 3 + [1200] * 2, rel=0.04
    )


def test_manifest_gives_order_and_limits_per_speed(run_monitor):
    slow, fast = simulate_healthy(5), [3 * item for item in simulate_healthy(5, hertz=40)]
    save_snapshots(
        [*slow[:4], *fast[:4], slow[4], fast[4], 3 * simulate_snapshot(9), 3 * simulate_snapshot(10)]
    )
    speeds = [1500] * 4 + [2400] * 4 + [1500, 2400, 1500, 1500]
    rows = [f"pump/{n}.wav,2026-01-{n + 1:02} 10:00+01:00,{rpm}\n" for n, rpm in enumerate(speeds)]
    Path("series.csv").write_text("".join(["path,time,rpm\n", *reversed(rows)]))
    Path("well.csv").write_text("".join(["path,time,rpm\n", *rows[:8]]))
    history = run_monitor(source="series.csv", baseline="well.csv")
    assert get_state_letters(history) in ("hhhw", "hhha") and history.files_read == 12
    assert {item.condition for item in history.verdicts} == {"running"}
    assert history.verdicts[0][:2] == ("pump/0.wav", datetime.fromisoformat("2026-01-01 10:00+01:00"))


def test_dead_sensor_is_reported_and_other_is_judged(run_monitor):
    pairs = [[simulate_snapshot(number), simulate_snapshot(number + 50)] for number in range(BASELINE_SIZE)]
    history = run_monitor(
        [*pairs, [simulate_snapshot(8), 0 * HUM], [0 * HUM, 0 * HUM], [simulate_snapshot(9), HUM]]
    )
    assert get_state_letters(history) == "hsh" and history.status == 5
    assert {item.condition for item in history.verdicts[BASELINE_SIZE:]} == {"dead-sensor"}
    assert "ch2 is dead" in history.verdicts[-1].reason
    save_snapshots([[item, 0.01 * NOISE] for item in simulate_faulty(2)], 8)
    assert run_monitor().state == "alarm"


def test_unseen_fault_is_unknown(run_monitor):
    history = run_monitor(
        [*simulate_healthy(BASELINE_SIZE), *simulate_healthy(2, fault="misalignment", severity=1)]
    )
    assert history.status in (3, 4) and history.label == "unknown"
    assert history.verdicts[-1].evidence["harmonics"] > 1


def test_rpm_option_overrides_machine_file(run_monitor):
    save_snapshots(simulate_healthy(2))
    Path("pump/machine.toml").write_text('rpm = 1400\nbearing = "6205"')
    assert run_monitor(rpm=None, bearing=None).rpm == 1400
    history = run_monitor(baseline="pump/0.wav")
    assert [(item.rpm, item.condition) for item in history.verdicts] == [(1500, "running")] * 2


def test_snapshot_at_other_rate_is_skipped(run_monitor):
    save_snapshots(simulate_healthy(BASELINE_SIZE))
    soundfile.write("pump/5.wav", simulate_snapshot(5), SAMPLE_RATE // 2, "FLOAT")
    assert run_monitor().skipped[0].endswith("5.wav: its rate is 12800 Hz, but the baseline's is 25600 Hz.")


def test_format_1_model_gives_states(run_monitor):
    save_snapshots([HUM * 0, *simulate_healthy(6), *simulate_faulty(2)])
    history = fedslim.monitor(
        ROOT / "tests/released/format-1",
        "pump",
        out="out",
        baseline_first=BASELINE_SIZE,
        channels="vibration",
    )
    assert get_state_letters(history) == "sbbbbbhha" and any("can't answer" in note for note in history.notes)


def test_levels_are_monitored_without_speed(run_monitor):
    history = run_monitor([*simulate_healthy(6), *simulate_faulty(2)], rpm=None, bearing=None)
    assert get_state_letters(history) == "hha" and history.verdicts[-1].evidence["outer"] is None


def test_partial_file_waits_until_complete(run_monitor):
    save_snapshots([*simulate_healthy(6), *simulate_faulty(2)])
    complete = Path("pump/7.wav").read_bytes()
    Path("pump/8.wav.part").write_bytes(complete)
    for size in (0, 30, len(complete) // 2):
        Path("pump/7.wav").write_bytes(complete[:size])
        history = run_monitor()
        assert get_state_letters(history) == "hh" and history.status == 0 and "7.wav" in history.skipped[0]
    Path("pump/7.wav").write_bytes(complete)
    assert (get_state_letters(history := run_monitor()), history.files_read, history.skipped) == (
        "hha",
        1,
        [],
    )
    for number in (8, 9, 10):
        Path(f"pump/{number}.wav").touch()
    assert "The last 3 files could not be used." in run_monitor().summary()


def test_late_file_is_inserted_and_deleted_file_stays(run_monitor):
    save_snapshots(simulate_faulty(1), 7)
    assert get_state_letters(run_monitor(simulate_healthy(6))) == "hh"
    save_snapshots(simulate_faulty(2)[1:], 6)
    late = run_monitor()
    assert get_state_letters(late) == "hha" and late.files_read == 1
    for number in range(7):
        Path(f"pump/{number}.wav").unlink()
    assert run_monitor().verdicts == late.verdicts


def test_changed_option_measures_again_and_keeps_baseline(run_monitor):
    before = run_monitor([*simulate_healthy(6), *simulate_faulty(2)])
    with pytest.raises(FedslimError, match="no channel"):
        run_monitor(channels="signal=absent")
    assert run_monitor().files_read == 0
    arrays = run_monitor(
        baseline=[4 * item for item in simulate_healthy(2)], sample_rate=SAMPLE_RATE, out="arrays"
    )
    assert get_state_letters(arrays).startswith("h" * 7)
    shorter = run_monitor(baseline_first=3)
    assert shorter.verdicts == before.verdicts and any("--restart-at" in note for note in shorter.notes)
    other = run_monitor(bearing="6308")
    assert (
        other.files_read == 8 and other.verdicts[-1].evidence["outer"] < before.verdicts[-1].evidence["outer"]
    )


KILLED = """
import os, signal
from fedslim.cli.main import main
from tasks.monitoring import store

def save_stamp(self, path, stamp, record, save_stamp=store.Store.save_stamp):
    store.COMMIT_SECONDS = 0 if record.id <= 4 else 100
    if record.id == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    save_stamp(self, path, stamp, record)

store.Store.save_stamp = save_stamp
main()
"""


def test_killed_run_keeps_committed_work(run_monitor, monitor_model):
    save_snapshots([*simulate_healthy(6), *simulate_faulty(2)])
    assert run_python(KILLED, *build_arguments(monitor_model)).returncode == -signal.SIGKILL
    resumed = run_monitor()
    assert resumed.files_read == 4 and resumed.verdicts == run_monitor(out="afresh").verdicts


def test_cli_prints_json_and_is_quiet_while_healthy(run_monitor, monitor_model):
    save_snapshots(simulate_healthy(6))
    quiet = invoke_cli(*build_arguments(monitor_model), "--quiet")
    assert (quiet.exit_code, quiet.output) == (0, "")
    save_snapshots(simulate_faulty(2), 6)
    result = invoke_cli(*build_arguments(monitor_model), "--quiet", "--format=json")
    last = json.loads(result.stdout)[-1]
    assert list(last.items())[:4] == [
        ("file", "pump/7.wav"),
        ("time", None),
        ("state", "alarm"),
        ("label", "outer-race"),
    ]
    assert result.exit_code == 4 and last["health_index"] > 2.5
    assert (
        invoke_cli(*build_arguments(monitor_model), "--format=csv").stdout
        == Path("out/monitor.csv").read_text()
    )


def test_output_preserves_user_files_and_escapes_text(run_monitor):
    save_snapshots(simulate_healthy(2), directory="=<i>pump")
    (out := Path("=<i>pump/out")).mkdir()
    for name in ("monitor.csv", "monitor.html"):
        (out / name).write_text("mine")
    history = [run_monitor(source="=<i>pump", out=out) for _ in range(2)][-1]
    assert (history.page.name, history.table.name, history.skipped) == ("monitor-2.html", "monitor-2.csv", [])
    assert (out / "monitor.csv").read_text() == (out / "monitor.html").read_text() == "mine"
    assert "<i>" not in history.page.read_text() and "\n'=<i>pump/0.wav" in history.table.read_text()


def test_locked_newer_or_foreign_store_is_rejected(run_monitor):
    run_monitor(simulate_healthy(1))
    with open_store(Path("out")), pytest.raises(FedslimError, match="another `fedslim monitor`"):
        run_monitor()
    with closing(sqlite3.connect(Path("out", STATE_FILE))) as state:
        state.execute("PRAGMA user_version = 99")
    with pytest.raises(FedslimError, match="newer fedslim"):
        run_monitor()
    Path("out", STATE_FILE).write_text("my notes")
    with pytest.raises(FedslimError, match="not a monitor's state"):
        run_monitor()
    assert Path("out", STATE_FILE).read_text() == "my notes"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "absent"}, "no such folder or manifest"),
        ({"source": "pump/0.wav"}, "neither a folder nor a manifest"),
        ({"source": "empty"}, "holds no recordings"),
        ({"source": "two.csv"}, "one machine at a time"),
        ({"baseline": "empty"}, "holds no recordings"),
        ({"baseline": "absent.wav"}, "No such file"),
        ({"baseline": "pump/1.wav"}, "must be of the running machine"),
        ({"baseline": "pump/0.wav", "baseline_first": 1}, "not both"),
        ({"baseline_first": 0}, "from 1"),
        ({"unit": "furlongs"}, "Unknown unit"),
        ({"rpm": None}, "Supply it with --rpm"),
        ({"out": "pump"}, "must not be the folder"),
        ({"out": "two.csv"}, "Cannot make the folder"),
    ],
)
def test_bad_input_is_rejected(run_monitor, options, message):
    Path("empty").mkdir()
    Path("two.csv").write_text("path,machine\npump/0.wav,a\npump/1.wav,b\n")
    with pytest.raises(FedslimError, match=message):
        run_monitor([simulate_snapshot(0), *[HUM] * ("baseline" in options)], **options)


SMALLEST_INSTALL = """
import json, sys

sys.modules.update(dict.fromkeys(json.loads(sys.argv[1])))  # importing any of these now fails
from fedslim.cli.main import app

for arguments in json.loads(sys.argv[2]):
    assert not app(arguments, standalone_mode=False)
"""


def list_dependencies(requirements):
    names = set()
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            names |= {canonicalize_name(requirement.name)} | list_dependencies(
                requires(requirement.name) or ()
            )
    return names


def test_edge_install_predicts_exports_and_monitors(run_monitor, monitor_model):
    lines = (
        line.partition("#")[0].strip() for line in (ROOT / "requirements-edge.txt").read_text().splitlines()
    )
    installed = list_dependencies(filter(None, lines)) | {"fedslim"}
    absent = [
        module
        for module, owners in packages_distributions().items()
        if installed.isdisjoint(map(canonicalize_name, owners)) and module not in sys.stdlib_module_names
    ]
    assert {"torch", "flwr", "ray", "matplotlib", "pandas", "sklearn"} <= set(absent)
    save_snapshots(simulate_healthy(BASELINE_SIZE + 1))
    np.savetxt("pump/6.csv", simulate_snapshot(6), fmt="%.4f", header="vibration", comments="")
    machine = ["--rpm=1500", "--bearing=6205", f"--sample-rate={SAMPLE_RATE}"]
    commands = [
        [*map(str, build_arguments(monitor_model)), *machine],
        ["export", str(monitor_model.path), *machine, "--baseline=pump", "--out=pump.onnx"],
        ["predict", "pump.onnx", "pump/6.csv", machine[-1]],
    ]
    done = run_python(SMALLEST_INSTALL, json.dumps(absent), json.dumps(commands))
    assert done.returncode == 0, done.stderr
    assert "Snapshots: 7." in done.stdout and re.search(r"6\.csv +healthy", done.stdout)
