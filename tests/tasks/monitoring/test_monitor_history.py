"""No ordinary event loses a row of a monitor's history, or its alarm."""

import gzip
import os
import random
import shutil
import time
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
from helpers import ROOT
from monitor_helpers import (
    BASELINE_SIZE,
    HUM,
    LENGTH,
    NOISE,
    build_arguments,
    get_state_letters,
    invoke_cli,
    save_snapshot,
    save_snapshots,
    simulate_faulty,
    simulate_healthy,
)

import fedslim
from tasks.data.rig import SAMPLE_RATE
from tasks.errors import FedslimError

START, HOUR = datetime(2026, 3, 1), timedelta(hours=1)
OTHER_MODEL = {"model": fedslim.load(ROOT / "tests/released/format-2"), "channels": "vibration"}


def save_timed(snapshots, start=START, interval=HOUR, name_format="%Y%m%dT%H%M%z", directory="pump"):
    """Returns the time at which the next snapshot is due."""
    for index, samples in enumerate(snapshots):
        save_snapshot(Path(directory, f"{start + index * interval:{name_format}}.wav"), samples)
    time.sleep(0.02)  # file times advance in ticks of some milliseconds
    return start + len(snapshots) * interval


def delete_snapshots(directory="pump"):
    for path in Path(directory).glob("*.*"):
        path.unlink()


def simulate_stop(count, kind):
    """Returns what the sensor of a stopped machine records."""
    noise = np.random.default_rng(1).normal(size=(count, LENGTH))
    return list(
        {
            "white": 0.01 * noise,
            "coloured": 0.005 * scipy.signal.lfilter([1], [1, -0.8], noise) + 0.005 * HUM,
            "quantized": 0.01 * np.rint(0.4 * noise + 0.4 * HUM),
            "loud white": 1.2 * noise,
            "loud coloured": 0.7 * scipy.signal.lfilter([1], [1, -0.8], noise),
            "hum": HUM + 0.01 * noise,
        }[kind]
    )


@pytest.mark.parametrize(
    "change",
    [
        {"unit": "g"},
        {"rpm": 1501},
        {"bearing": "6308"},
        {"source": "moved"},
        {"baseline_first": 9},
        OTHER_MODEL,
    ],
    ids=lambda change: next(iter(change)),
)
def test_changed_option_keeps_rows_and_alarm_after_retention(run_monitor, change):
    before = run_monitor([*simulate_healthy(7), *simulate_faulty(2)])
    delete_snapshots()
    save_snapshots(simulate_faulty(8, first=200), 9, change.get("source", "pump"))
    after = run_monitor(**change)
    assert get_state_letters(after) == get_state_letters(before) + "a" * 8 and after.status == 4
    assert min(verdict.deviation for verdict in after.verdicts[9:]) > 2.5
    save_snapshots(simulate_healthy(7, 20), 17, change.get("source", "pump"))
    assert run_monitor(**change).state == "healthy"


def test_options_that_miss_fault_cannot_clear_it(run_monitor):
    assert run_monitor([*simulate_healthy(5), *simulate_faulty(2, 0.6)]).state == "warning"
    delete_snapshots()
    save_snapshots(simulate_faulty(8, 0.6, first=200), 7)
    history = run_monitor(rpm=None, bearing=None)
    assert max(verdict.deviation for verdict in history.verdicts[7:]) < 0.8 and history.status == 3
    assert any("--restart-at" in note for note in history.notes)
    assert run_monitor().verdicts[-1].label == "outer-race"


def test_new_model_names_fault_in_stored_recording(run_monitor):
    assert run_monitor([*simulate_healthy(5), *simulate_faulty(2)], **OTHER_MODEL).label == "unknown"
    delete_snapshots()
    save_snapshots(simulate_healthy(1, 9), 7)
    history = run_monitor()
    assert (history.state, history.label) == ("alarm", "outer-race")
    assert (
        history.files_read == BASELINE_SIZE + 2
    )  # the copies of the baseline and of the fault, and the new file


@pytest.mark.parametrize("runs_between", [False, True])
@pytest.mark.parametrize(
    ("healthy_start", "faulty_start", "name_format"),
    [
        (START, datetime(2000, 1, 1), "%Y%m%dT%H%M"),
        (datetime(2036, 3, 1), START, "%Y%m%dT%H%M"),
        (datetime(2026, 3, 31, 12), datetime(2026, 4, 1), "%d-%m-%Y_%H%M"),
        (datetime(2026, 3, 31, 12), datetime(2026, 4, 1), "%d.%m.%y_%H%M"),
        (datetime(2026, 12, 31, 12), datetime(2027, 1, 1), "%m-%d-%Y_%H%M"),
    ],
)
def test_wrong_clock_hides_no_fault(run_monitor, healthy_start, faulty_start, name_format, runs_between):
    save_timed(simulate_healthy(12), healthy_start, name_format=name_format)
    if runs_between:
        run_monitor()
    save_timed(simulate_faulty(3), faulty_start, name_format=name_format)
    history = run_monitor()
    assert get_state_letters(history) == "hhhhhhhhaa" and history.status == 4
    assert "nan" not in history.page.read_text().split("base64")[0]


def test_older_healthy_files_clear_no_alarm(run_monitor):
    save_timed([*simulate_healthy(5), *simulate_faulty(2)])
    run_monitor()
    save_timed(simulate_healthy(8, 10), START - 30 * HOUR)
    history = run_monitor()
    assert (history.state, len(history.verdicts)) == ("alarm", 15)


def test_late_faulty_files_are_not_cleared_by_earlier_arrivals(run_monitor):
    save_timed(simulate_healthy(5))
    save_timed(simulate_healthy(9, 10), START + 7 * HOUR)
    run_monitor()
    save_timed(simulate_faulty(2), START + 5 * HOUR)
    history = run_monitor()
    assert history.state == "alarm" and [verdict.time.hour for verdict in history.verdicts] == list(range(16))


def test_clock_change_keeps_order_and_zone(run_monitor):
    summer, winter, step = timezone(2 * HOUR), timezone(HOUR), timedelta(minutes=10)
    save_timed(simulate_faulty(2), datetime(2026, 10, 25, 2, tzinfo=winter), step)
    save_timed(simulate_healthy(6), datetime(2026, 10, 25, 2, tzinfo=summer), step)
    history = run_monitor()
    assert get_state_letters(history) == "hha" and history.since.when == "2026-10-25 02:10:00+01:00"
    assert "UTC+01:00" in history.page.read_text()


@pytest.mark.parametrize(("slot_count", "run_interval"), [(1, 1), (6, 1), (6, 4)])
def test_reused_names_are_new_snapshots(run_monitor, slot_count, run_interval):
    for index, samples in enumerate([*simulate_healthy(9), *simulate_faulty(3)]):
        save_snapshot(path := f"pump/snap_{index % slot_count:02}.wav", samples)
        os.utime(path, (1e9 + index, 1e9 + index))
        if (index + 1) % run_interval == 0:
            history = run_monitor()
    assert get_state_letters(history) == "hhhhhaa"


def test_renamed_copied_or_compressed_file_is_same_snapshot(run_monitor):
    Path("pump").mkdir()
    for index, samples in enumerate([*simulate_healthy(6), *simulate_faulty(1)]):
        np.savetxt(f"pump/{index}.csv", samples, "%.4f")
    before = run_monitor(sample_rate=SAMPLE_RATE)
    shutil.copy("pump/6.csv", "pump/7.csv")
    Path("pump/5.csv").rename("pump/9.csv")
    Path("pump/0.csv.gz").write_bytes(gzip.compress(Path("pump/0.csv").read_bytes()))
    Path("pump/0.csv").unlink()
    after = run_monitor(sample_rate=SAMPLE_RATE)
    assert [verdict[1:] for verdict in after.verdicts] == [verdict[1:] for verdict in before.verdicts]
    assert after.files_read == 0 and (after.verdicts[5].file, after.verdicts[6].file) == (
        "pump/9.csv",
        "pump/6.csv",
    )


def test_file_that_grew_stays_one_snapshot(run_monitor):
    [samples] = simulate_faulty(1)
    run_monitor([*simulate_healthy(5), samples[:-500]])
    save_snapshots([samples], 5)
    assert get_state_letters(run_monitor()) == "h"


@pytest.mark.parametrize("is_named", [False, True])
def test_fault_from_first_snapshot_is_reported_and_followed(run_monitor, is_named):
    options = {"baseline": "pump"} if is_named else {}
    history = run_monitor(simulate_faulty(8, 2), **options)
    assert (history.status, history.label) == (3, "outer-race")
    assert any("--trust-baseline" in note for note in history.notes)
    save_snapshots(simulate_faulty(3, 12, first=200), 8)
    assert run_monitor(**options).state == "alarm"


def test_trust_baseline_accepts_line_as_normal(run_monitor):
    run_monitor(simulate_faulty(8, 2))
    history = run_monitor(trust_baseline=True, restart_at="2000-01-01")
    assert get_state_letters(history) == "hhh" and history.status == 0


@pytest.mark.parametrize("kind", ["white", "coloured", "quantized"])
@pytest.mark.parametrize("stop_count", [3, 9])
def test_stops_are_no_baseline(run_monitor, kind, stop_count):
    assert run_monitor(simulate_stop(stop_count, kind)).status == 0
    for index, samples in enumerate([*simulate_healthy(7), *simulate_faulty(2)], stop_count):
        save_snapshots([samples], index)
        history = run_monitor()
    assert get_state_letters(history) == "s" * stop_count + "bbbbbhhha"


def test_sudden_rise_is_no_start_up(run_monitor):
    history = run_monitor([*simulate_healthy(6), *(30 * samples for samples in simulate_healthy(3, 10))])
    assert get_state_letters(history) == "hhaa"


def test_ims_stops_are_no_baseline(run_monitor, shared_data):
    files, options = (
        sorted((shared_data / "ims").iterdir()),
        {"rpm": 2000, "bearing": "outer=7.0921 inner=8.9079"},
    )
    Path("list.csv").write_text(
        "\n".join(
            [
                "path,time",
                *(f"{path},2026-01-{day + 1:02}" for day, path in enumerate(files[-2:] + files[:8])),
            ]
        )
    )
    history = run_monitor(source="list.csv", channels="ch1", sample_rate=20_480, **options)
    assert get_state_letters(history) == "ssbbbbbhhh"


@pytest.mark.parametrize("healthy_count", [0, 6])
def test_every_third_snapshot_faulty_is_warning(run_monitor, healthy_count):
    series = simulate_healthy(healthy_count + 18)
    series[healthy_count + 2 :: 3] = simulate_faulty(6)
    history = run_monitor(series)
    assert get_state_letters(history).endswith("w" * 10) and history.label == "outer-race"


@pytest.mark.parametrize("has_machine_files", [True, False])
def test_parent_folder_of_several_machines_is_refused(run_monitor, has_machine_files):
    for index, name in enumerate(("fan-1", "pump-1", "pump-2")):
        save_timed(simulate_healthy(3, 3 * index), directory=f"plant/{name}")
        if has_machine_files:
            Path("plant", name, "machine.toml").write_text("rpm = 1500")
    with pytest.raises(FedslimError, match="fan-1, pump-1, pump-2"):
        run_monitor(source="plant")
    assert len(run_monitor(source="plant/pump-1").verdicts) == 3


def test_restart_clears_alarm_once_and_keeps_past(run_monitor):
    repair_time = save_timed([*simulate_healthy(5), *simulate_faulty(2)])
    before = run_monitor()
    history = run_monitor(restart_at=repair_time)
    assert (history.state, history.status, history.verdicts) == ("baseline", 0, before.verdicts)
    louder = [3 * samples for samples in (*simulate_healthy(6, 10), *simulate_faulty(2, first=200))]
    save_timed(louder, repair_time)
    assert get_state_letters(run_monitor(restart_at=repair_time)) == "habbbbbhha"
    assert run_monitor(restart_at=repair_time).state == "alarm"
    with pytest.raises(FedslimError, match="2099-01-01"):
        run_monitor(restart_at="2099-01-01")


def test_named_baseline_is_pinned_and_outlives_its_files(run_monitor):
    save_snapshots(simulate_healthy(5, 20), directory="healthy")
    run_monitor(simulate_healthy(2), baseline="healthy")
    shutil.rmtree("healthy")
    misaligned = simulate_healthy(10, fault="misalignment", severity=2)
    save_snapshots(misaligned, 2)
    assert run_monitor(baseline="healthy", rpm=1501).status == 4
    save_snapshots(simulate_healthy(5, 50, fault="misalignment", severity=2), directory="other")
    save_snapshots(simulate_healthy(8, 60, fault="misalignment", severity=2), 12)
    history = run_monitor(baseline="other")
    assert history.status == 4 and history.verdicts[-1].deviation < 1


@pytest.fixture
def set_clock(monkeypatch):
    def set_clock(now):
        monkeypatch.setattr("tasks.monitoring.monitor.time.time", now.timestamp)

    return set_clock


@pytest.mark.parametrize("clock_error", [0 * HOUR, -9 * HOUR, -200_000 * HOUR])
def test_silent_logger_has_own_state_and_status(run_monitor, set_clock, monitor_model, clock_error):
    now = datetime.now(UTC)
    for hour, samples in enumerate(simulate_healthy(7)):
        save_timed([samples], now + hour * HOUR + clock_error)
        set_clock(now + hour * HOUR)
        assert run_monitor().status == 0
    set_clock(now + 8 * HOUR)
    assert run_monitor().state == "healthy"
    set_clock(now + 10 * HOUR)
    result = invoke_cli(*build_arguments(monitor_model), "--quiet")
    assert result.exit_code == 6 and "4.0 hours" in result.stdout and run_monitor().state == "silent"
    assert run_monitor(timeout=5).status == 0
    save_timed(simulate_healthy(1, 7), now + 10 * HOUR + clock_error)
    assert run_monitor().state == "healthy"


def test_archive_is_never_silent(run_monitor, set_clock):
    now, next_time = datetime.now(UTC), datetime(2004, 2, 12)
    for part in range(3):
        next_time = save_timed(simulate_healthy(4, 4 * part), next_time)
        set_clock(now + part * timedelta(minutes=5))
        run_monitor()
    set_clock(now + 1000 * HOUR)
    assert run_monitor().state == "healthy"


def test_emptied_folder_is_silent_unless_in_alarm(run_monitor):
    run_monitor(simulate_healthy(6))
    delete_snapshots()
    history = run_monitor()
    assert (history.state, history.status, len(history.verdicts)) == ("silent", 6, 6)
    save_snapshots(simulate_faulty(2), 6)
    run_monitor()
    delete_snapshots()
    assert run_monitor().status == 4


@pytest.mark.parametrize("kind", ["white", "loud white", "loud coloured", "hum"])
def test_days_of_noise_or_hum_are_no_signal(run_monitor, kind):
    stops = simulate_stop(6, kind)
    next_time = save_timed([*simulate_healthy(6), *stops[:3]], interval=8 * HOUR)
    assert run_monitor().status == 0
    save_timed(stops[3:], next_time, 8 * HOUR)
    history = run_monitor()
    assert (history.state, history.status, history.since) == ("no-signal", 5, history.verdicts[6])


def test_stated_speed_of_zero_is_stop(run_monitor, monitor_model):
    save_snapshots([*simulate_healthy(6), NOISE + HUM])
    Path("list.csv").write_text("path,rpm\n" + "".join(f"pump/{n}.wav,{1500 * (n < 6)}\n" for n in range(7)))
    assert get_state_letters(run_monitor(source="list.csv")) == "hs"
    assert monitor_model.diagnose_all("list.csv", bearing="6205")[-1].label == "unknown"


OPTION_CHANGES = [
    {},
    {"unit": "g"},
    {"rpm": 1510},
    {"rpm": 1200},
    {"bearing": "6308"},
    {"bearing": None, "rpm": None},
    {"baseline_first": 2},
    {"baseline_first": 30},
    {"trust_baseline": True},
    OTHER_MODEL,
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FEDSLIM_MONITOR_SEEDS", "4"))))
def test_random_events_lose_no_row_and_no_alarm(run_monitor, seed):
    """A machine is healthy, and then stays faulty, while its logger, its folder and its options change."""
    rng, directory, clock, options = random.Random(seed), Path("pump"), START, {}
    name_format = rng.choice(["%Y%m%dT%H%M", "%d-%m-%Y_%H%M", "snap_{slot}", "{count}"])
    fault = {
        "fault": rng.choice(["outer-race", "inner-race", "misalignment"]),
        "severity": rng.choice([1, 4]),
    }
    pending = [*simulate_healthy(BASELINE_SIZE + 2), *simulate_healthy(100, 300, **fault)]
    count, levels, highest_index = 0, [], 0
    events = ["arrive", "arrive", "arrive", "delete", "rename", "move", "copy", "reset clock", "change"]
    for event in ["arrive"] * 5 + rng.choices(events, k=25):
        files = sorted(directory.glob("*.wav"))
        match event:
            case "arrive":
                for _ in range(rng.randint(2, 4)):
                    name = f"{clock:{name_format}}".format(slot=count % 7, count=count)
                    save_snapshot(directory / f"{name}.wav", pending[count])
                    count, clock = count + 1, clock + 7 * HOUR
            case "delete":
                for path in files[: rng.randint(0, len(files))]:
                    path.unlink()
            case "rename" if files:
                rng.choice(files).rename(directory / f"renamed-{rng.random()}.wav")
            case "copy" if files:
                shutil.copy(rng.choice(files), directory / f"copy-{rng.random()}.wav")
            case "move":
                directory = directory.rename(f"pump-{rng.random()}")
            case "reset clock":
                clock = datetime(rng.choice([2000, 2025, 2036]), 1, 1) + count * timedelta(minutes=1)
            case "change":
                options = rng.choice(OPTION_CHANGES)
        history = run_monitor(source=directory, **options)
        assert len(history.verdicts) == count, event
        earlier_levels, levels = levels, sorted(verdict.rms for verdict in history.verdicts)
        assert all(np.isclose(levels, level, rtol=0.05).any() for level in earlier_levels), event
        assert history.verdicts[-1].health_index >= highest_index, event
        if count >= BASELINE_SIZE + 4:
            highest_index = history.verdicts[-1].health_index
            assert history.status == (4 if highest_index >= 2.5 else 3), event
