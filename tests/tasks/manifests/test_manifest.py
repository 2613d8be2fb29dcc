"""Manifests and SITE/LABEL directories."""

import csv
import io
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.errors import FedslimError
from tasks.kinematics.machine import Machine, parse_bearing
from tasks.manifests.machine_file import read_machine_file
from tasks.manifests.manifest import Entry, open_entry, read_file_list, read_manifest, read_site_directory


def parse_manifest_text(directory, text):
    (directory / "manifest.csv").write_text(text, encoding="utf-8")
    return read_manifest(directory / "manifest.csv")


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    separator=st.sampled_from(",;\t"),
    order=st.permutations(range(6)),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    preamble=st.sampled_from(["", "\ufeff", "Plant survey, May\n\n"]),
    rate=st.sampled_from(["25600", "25600,0", "25 600", "25.6 kHz", "25,600.00", "2.56E+04"]),
    label=st.sampled_from(["NA", "007", "=1+1", 'worn; "badly", too', "軸受"]),
)
def test_read_manifest_accepts_every_csv_dialect(
    tmp_path_factory, separator, order, case, preamble, rate, label
):
    directory, text = tmp_path_factory.getbasetemp(), io.StringIO()
    heading = [case(name) for name in ("path", "label", "site", "sample rate", "channels", "condition")]
    rows = [heading, [""] * 6, ["runs\\a.csv", label, " Test ", rate, "X, Y", "900"]]
    csv.writer(text, delimiter=separator).writerows([row[i] for i in order] for row in rows)
    expected = Entry(directory / "runs/a.csv", label, "test", 25600, ("X", "Y"), "900", Machine("test"))
    assert parse_manifest_text(directory, preamble + text.getvalue()) == [expected]


def test_read_manifest_unifies_spellings_in_any_order(tmp_path):
    rows = ["a.csv,inner race,plant A", "b.csv,Inner  Race,Plant a", "c.csv,INNERRACE,SERVER"]
    rows += ["d.csv,inner-race.,server", "e.csv,INNERRACE\0,server"]
    for ordered in (rows, rows[::-1]):
        entries = parse_manifest_text(tmp_path, "\n".join(["path,label,site", *ordered]))
        assert {entry.label for entry in entries} == {"INNERRACE"}
        assert {entry.site for entry in entries} == {"Plant a", "server"}


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("", "path, label and site"),
        ("path,label,site\n", "manifest.csv: .*no recordings"),
        ("path,label\na.csv,ok\n", "column 'site'"),
        ("path,label,site,Label\n", "column 'label'"),
        ("path,label,site,sampel_rate\n", "'sampel_rate'.*'sample_rate'"),
        (
            "path,label,site\n\n,ok,one\nb.csv,ok,\n",
            "line 3: .*path.*\n.*line 4: .*site",
        ),
        ("path,label,site,channels\na.csv,ok,one,X=\n", "line 2: .*'X='"),
        ("path,label,site,channels\na.csv,ok,one,X,Y\n", "line 2: .*'Y'"),
        ("path,label,site,sample_rate\na.csv,ok,one,-5\n", "line 2: .*'-5'"),
        ("path;label;site;sample_rate\na.csv;ok;one;25.600\n", "'25.600'.*25600"),
    ],
)
def test_read_manifest_names_line_and_value_of_error(tmp_path, text, pattern):
    with pytest.raises(FedslimError, match=pattern):
        parse_manifest_text(tmp_path, text)


def test_read_manifest_gives_equal_entries_for_directory_and_csv(tmp_path):
    other_files = ["one/ok/._a.csv", "one/ok/README.txt", "one/ok/photo.jpg", ".git/x/y.csv"]
    for name in ["Server/u.wav", "one/ok/a.csv", "one/worn/may/b.MAT", *other_files]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    entries = parse_manifest_text(
        tmp_path, "path,label,site\nServer/u.wav,,server\none/ok/a.csv,ok,one\none/worn/may/b.MAT,worn,one"
    )
    assert read_manifest(tmp_path) == entries
    assert read_site_directory(tmp_path / "one", "one") == entries[1:]


def test_open_entry_applies_rate_and_channels(tmp_path):
    samples = np.random.default_rng(0).normal(size=(2, 100)).astype(np.float32)
    with_rate, without_rate = tmp_path / "with_rate.npz", tmp_path / "without_rate.npz"
    np.savez(with_rate, X097_DE_time=samples[0], X097_FE_time=samples[1], fs=8000)
    np.savez(without_rate, a=samples[0])
    signal = open_entry(Entry(with_rate, "ok", "one", 4000, ("FE",)), 500)
    assert (signal.sample_rate, signal.channels) == (4000, ("FE",))
    np.testing.assert_array_equal(signal.read(0, 100), samples[1:])
    assert [open_entry(Entry(path, "ok", "one"), 500).sample_rate for path in (with_rate, without_rate)] == [
        8000,
        500,
    ]
    with pytest.raises(FedslimError, match="--set sample-rate=HZ"):
        open_entry(Entry(without_rate, "ok", "one"), None)


@given(
    text=st.sampled_from(
        ["SKF 6205-2Z/VA201 C3", "6205, 6205 2RS", "balls = 9 ball diameter=7,94 pitch diameter=39.04"]
    ),
    space=st.sampled_from(" \xa0\u202f\u2009\u3000\t"),
)
def test_parse_bearing_accepts_any_space(text, space):
    assert parse_bearing(space + text.replace(" ", space)).outer == pytest.approx(3.585, abs=0.001)


@pytest.mark.parametrize(
    "bearing", ["6205, 6308", "6205/6308", "DE 6205 NDE NU210", "6205 + 608", "ER-16K & 6205"]
)
def test_manifest_refuses_second_bearing(tmp_path, bearing):
    with pytest.raises(FedslimError, match=f"line 2: .*'{re.escape(bearing)}'"):
        parse_manifest_text(tmp_path, f"path;label;site;bearing\na.wav;ok;one;{bearing}")


@pytest.mark.parametrize("heading", ["Bearing 2", "bearing_nde"])
def test_manifest_refuses_second_bearing_column(tmp_path, heading):
    with pytest.raises(FedslimError, match=heading):
        parse_manifest_text(tmp_path, f"path,label,site,bearing,{heading}\na.wav,ok,one,6205,6308")


@pytest.mark.parametrize(
    ("text", "expected_value"),
    [
        ('bearing = [6205, "6308"]', "6308"),
        ('bearing = "6205 6308"', "6308"),
        ("bearing = 6205\nBearing = 6308", "Bearing"),
    ],
)
def test_machine_file_refuses_second_bearing(tmp_path, text, expected_value):
    (tmp_path / "machine.toml").write_text(text)
    with pytest.raises(FedslimError, match=f"machine.toml: .*{expected_value}"):
        read_machine_file(tmp_path / "machine.toml", Machine())


def test_manifest_and_machine_file_accept_zero_rpm(tmp_path):
    (tmp_path / "list.csv").write_text("path;rpm\na.wav;0\nb.wav;0,000\nc.wav;\nd.wav;1,480")
    assert [entry.machine.rpm for entry in read_file_list(tmp_path / "list.csv")] == [0.0, 0.0, None, 1480]
    (tmp_path / "machine.toml").write_text('rpm = 0\nbearing = ["6205"]')
    machine = read_machine_file(tmp_path / "machine.toml", Machine(rpm=1480))
    assert machine == Machine(rpm=0.0, bearing=parse_bearing("6205"))
