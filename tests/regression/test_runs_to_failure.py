"""The monitor on public runs to failure."""

import re
from datetime import datetime

import numpy as np
from monitor_helpers import get_state_letters

import fedslim


def test_ims_bearing_1_warns_at_onset_and_ends_in_stop(shared_data, monitor_model, tmp_path):
    files = sorted((shared_data / "ims").iterdir())
    chosen = {
        **{1 + 8 * at: files[at] for at in [*range(19), *range(60, 72)]},
        983: files[-2],
        984: files[-1],
    }
    (tmp_path / "ims.csv").write_text("\n".join(["path", *map(str, chosen.values())]))
    machine = {"sample_rate": 20_480, "rpm": 2000, "bearing": "outer=7.0921 inner=8.9079 ball=8.395"}
    history = monitor_model.monitor(
        tmp_path / "ims.csv", out=tmp_path, channels="ch1", baseline_first=19, **machine
    )
    verdicts = dict(zip(chosen, history.verdicts, strict=True))
    assert 520 < next(number for number, item in verdicts.items() if item.state == "warning") <= 553
    assert verdicts[569].label == "outer-race" and verdicts[983].state == verdicts[984].state == "stopped"
    assert verdicts[1].time == datetime(2004, 2, 12, 10, 32, 39)


def test_femto_ends_in_alarm(shared_data, monitor_model, tmp_path):
    bearing = "balls=13 ball-diameter=3.5 pitch-diameter=25.6"
    history = monitor_model.monitor(
        shared_data / "femto/Bearing3_1", out=tmp_path, rpm=1500, bearing=bearing, baseline_first=10
    )
    assert re.fullmatch("h+w*a{8,}", get_state_letters(history))


def test_snapshot_shorter_than_window_is_no_stop(shared_data, tmp_path):
    random = np.random.default_rng(0)
    data = {site: {label: random.normal(size=20_000) for label in ("healthy", "worn")} for site in "ab"}
    run = fedslim.run(data=data, sample_rate=12_000, engine="inprocess", report=False, out=tmp_path / "run")
    files = sorted((shared_data / "femto/Bearing1_1").glob("acc*"))[:48]
    (tmp_path / "list.csv").write_text("\n".join(["path", *map(str, files)]))
    history = run.model.monitor(tmp_path / "list.csv", out=tmp_path / "out", rpm=1800, baseline_first=10)
    assert {verdict.condition for verdict in history.verdicts} == {"running"}
