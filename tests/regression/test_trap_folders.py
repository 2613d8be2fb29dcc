"""Directories and manifests that could give a wrong model, or lose a file silently."""

import gzip
import re

import numpy as np
import pytest
from folder_helpers import (
    LABELS,
    LENGTH,
    ONE_EXCHANGE,
    SITES,
    simulate_hum,
    simulate_recording,
    write_clean_sites,
    write_table,
    write_wav,
)
from helpers import are_arrays_equal, load_weights
from scipy.signal import resample_poly

from tasks.data.rig import SAMPLE_RATE
from tasks.data.schema_negotiation import negotiate_task_locally
from tasks.errors import FedslimError
from tasks.readers.arrays import convert_to_signal
from tasks.settings import DataSettings
from tasks.signal.dead_sensors import find_live_span
from tasks.sources.selection import open_source
from tasks.validation.check import check_data


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def train(run):
    return lambda path, **overrides: run(data=str(path), **ONE_EXCHANGE | overrides)


def load_splits(path, **overrides):
    """Return the task, and each site's splits."""
    settings = DataSettings(data=str(path), **overrides)
    source = open_source(settings, check_leaks=True)
    task = negotiate_task_locally(source, settings)
    return task, {site: source.get_splits(site, task) for site in (*source.list_sites(), "server")}


def join_notes(splits):
    return "\n".join(note for site_splits in splits.values() for note in site_splits.notes)


def assert_run_and_check_refuse(path, pattern):
    """Assert that a run raises an error that matches `pattern`, and that `data check` reports it too."""
    with pytest.raises(FedslimError, match=pattern):
        load_splits(path)
    assert re.search(pattern, "\n".join(check_data([path]).problems))


def test_run_ignores_short_slow_file(train, data):
    before = train(write_clean_sites(data))
    write_wav(
        data / "north/healthy/old.wav",
        resample_poly(simulate_recording("healthy", 1), 1, 10)[:1500],
        SAMPLE_RATE // 10,
    )
    after = train(data)
    assert are_arrays_equal(load_weights(before), load_weights(after))
    assert "healthy/old.wav" in "".join(after["notes"])


def test_task_keeps_window_with_faster_site(data):
    for label in LABELS:
        write_wav(data / "east" / label / "1.wav", simulate_recording(label, 1, 4 * LENGTH), 4 * SAMPLE_RATE)
    task = load_splits(write_clean_sites(data))[0]
    assert (task.sample_rate, task.window) == (SAMPLE_RATE, 2048)


def test_task_takes_rate_of_slowest_class(data):
    write_wav(
        write_clean_sites(data, ["north"]) / "north/outer-race/1.wav",
        simulate_recording("outer-race", 1),
        SAMPLE_RATE // 2,
    )
    assert load_splits(data)[0].sample_rate == SAMPLE_RATE // 2


def test_task_window_fits_short_test_files(data):
    for number, label in enumerate(LABELS):
        write_wav(data / "test" / label / "1.wav", simulate_recording(label, number, 1024))
    task, splits = load_splits(write_clean_sites(data))
    assert task.window == 1024 and {clip.label for clip in splits["server"].test} == set(LABELS)


def test_run_and_check_refuse_files_too_short_for_holdout(train, data):
    for number, label in enumerate(LABELS):
        write_wav(data / "north" / label / "1.wav", simulate_recording(label, number, 1024))
    (problem,) = check_data([data]).problems
    assert ", ".join(LABELS) in problem
    with pytest.raises(FedslimError):
        train(data)


def test_holdout_takes_entire_short_files(train, data):
    for number, (site, label) in enumerate((site, label) for site in SITES for label in LABELS):
        for index in range(10):
            write_wav(
                data / site / label / f"{index}.wav", simulate_recording(label, 10 * number + index, 1024)
            )
    task, splits = load_splits(data)
    trained, tested = (
        {clip.name for clip in clips} for clips in (splits["north"].training, splits["north"].test)
    )
    assert (task.window, len(trained), len(tested), trained & tested) == (1024, 21, 9, set())
    assert None not in train(data)["recall_by_site"]["north"].values()


def test_run_and_check_note_class_without_test_recording(train, data):
    write_clean_sites(write_clean_sites(data), ["test"], LABELS[:2])
    (note,) = check_data([data]).notes
    assert [label for label in LABELS if label in note] == ["outer-race"]
    assert any("outer-race" in note and "score" in note for note in train(data)["notes"])


def test_run_and_check_find_recordings_by_content(data):
    for site in SITES:
        files = [
            write_table(data / site / label / "1.csv", vibration=simulate_recording(label, site))
            for label in LABELS
        ]
        files[1].rename(files[1].with_name("2020.01.02.03.04.05"))
        files[2].with_suffix(".csv.gz").write_bytes(gzip.compress(files[2].read_bytes(), 1))
        files[2].unlink()
    (data / "north/healthy/photo.jpg").write_bytes(b"\xff\xd8\xff\xe0\0\0JFIF")
    (data / "list.csv").write_text("path,label,site\nx.wav,ok,north")
    write_wav(data / "astray.wav", simulate_recording("healthy", 1))
    (task, splits), report = load_splits(data), check_data([data])
    assert task.classes == LABELS and not report.problems
    for notes in (join_notes(splits), "".join(report.notes)):
        assert all(name in notes for name in ("north/healthy/photo.jpg", "list.csv", "astray.wav"))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("north/worn/all.7z", "worn: .*label.*all.7z"),
        ("north/worn/.keep", "worn: .*label"),
        ("east/all.7z", "east: .*site.*all.7z"),
    ],
)
def test_run_and_check_refuse_empty_label_or_site(data, name, pattern):
    (path := write_clean_sites(data) / name).parent.mkdir()
    path.write_bytes(b"7z\xbc\xaf\x27\x1c\0\x04")
    assert_run_and_check_refuse(data, pattern)


def test_run_in_data_directory_ignores_its_output(train, data, monkeypatch):
    monkeypatch.chdir(write_clean_sites(data))
    (data / "pictures").mkdir()
    (data / "pictures/healthy.png").write_bytes(b"\x89PNG\0\0")
    first, *later = (train(".", out=out) for out in ("runs/a", "results/b", "runs/c"))
    assert all(result["data"] == first["data"] for result in later) and not check_data([data]).problems


def test_run_and_check_omit_tachometer_and_flat_channel(data):
    pulses = 5.0 * (np.arange(LENGTH) % 1024 < 100)
    for site in SITES:
        for label in LABELS[:2]:
            write_table(
                data / site / label / "1.csv",
                X=simulate_recording(label, site),
                Z=np.zeros(LENGTH),
                tacho=pulses,
            )
    report = check_data([data])
    assert load_splits(data)[0].sensors == ("X",) and not report.problems
    assert ": Z " in "".join(report.notes) and "tacho" in "".join(report.notes)


def test_task_unifies_sensor_and_class_spellings(data):
    for site, sensor, fault in (("north", "Y", "outer_small"), ("south", "Y (g)", "outer-small")):
        for number, label in enumerate(("ok", fault)):
            columns = {
                "X": simulate_recording(LABELS[number], site),
                sensor: simulate_recording(LABELS[number], site + "y"),
            }
            write_table(data / site / label / "1.csv", **columns)
    task = load_splits(data)[0]
    assert (task.sensors, task.classes) == (("X", "Y"), ("ok", "outer-small"))


def test_run_and_check_refuse_duplicate_in_calibration_set(data):
    write_wav(write_clean_sites(data) / "server/healthy/copy.wav", simulate_recording("healthy", "north"))
    assert_run_and_check_refuse(data, "copy.wav.*'north' and 'server'")


def test_run_refuses_duplicate_within_site_only_without_test_set(data):
    write_wav(write_clean_sites(data) / "north/healthy/2.wav", simulate_recording("healthy", "north")[-9000:])
    assert_run_and_check_refuse(data, "healthy/1.wav and .*healthy/2.wav: .*twice at 'north'")
    assert load_splits(write_clean_sites(data, ["test"]))[0].classes == LABELS


def test_run_notes_swapped_labels(train, data):
    for label, wrong_label in zip(LABELS, ("healthy", "outer-race", "inner-race"), strict=True):
        write_wav(data / "south" / wrong_label / "1.wav", simulate_recording(label, 1))
    notes = train(write_clean_sites(data, ["east", "north"]))["notes"]
    assert any(all(word in note for word in ("south", *LABELS[1:], "swapped")) for note in notes)


@pytest.mark.parametrize(("start", "stop"), [(9000, LENGTH), (0, 11_111), (7000, 17_000)])
def test_splits_exclude_dead_interval(data, start, stop):
    samples = simulate_recording("outer-race", 1).copy()
    samples[start:stop] = 1e-4 * simulate_hum(stop - start)
    write_wav(write_clean_sites(data, labels=LABELS[:2]) / "north/outer-race/1.wav", samples)
    north = load_splits(data)[1]["north"]
    used = [
        interval
        for clip in north.training + north.test
        if clip.label == "outer-race"
        for interval in clip.span.intervals
    ]
    assert all(last <= start + 256 or first >= stop - 256 for first, last in used)
    assert sum(last - first for first, last in used) > 0.75 * (LENGTH - (stop - start))
    assert "outer-race/1.wav: ch1 " in "".join(north.notes)


def test_find_live_span_drops_hum_except_on_current_sensors():
    def list_live_channels(**channels):
        return find_live_span(convert_to_signal(channels).replace_rate(SAMPLE_RATE))[1]

    shaft = np.sin(2 * np.pi * 48.5 * np.arange(LENGTH) / SAMPLE_RATE) + 0.01 * simulate_recording(
        "healthy", 1
    )
    assert (
        list_live_channels(x=simulate_hum()),
        list_live_channels(current=simulate_hum()),
        list_live_channels(Ia=simulate_hum()),
        list_live_channels(x=shaft),
    ) == ([], [0], [0], [0])
    quiet = np.random.default_rng(0).normal(0, 1e-4, LENGTH)
    assert list_live_channels(**{"x (g)": quiet, "y (g)": shaft}) == [1]
    assert list_live_channels(**{"x (g)": quiet, "mic (Pa)": shaft}) == [0, 1]


@pytest.mark.parametrize(
    ("channels", "length", "pattern"),
    [
        ({site: [f"s{n}" for n in range(17)] for site in SITES}, 2000, "17 channels"),
        (
            {"north": ["X", "Y"], "south": ["ax", "ay"]},
            2000,
            r"south \(ax, ay\).*\(X, Y\)|north \(X, Y\).*\(ax, ay\)",
        ),
        ({site: ["X"] for site in SITES}, 200, "too short"),
    ],
)
def test_run_and_check_refuse_unusable_channels(data, channels, length, pattern):
    rng = np.random.default_rng(0)
    for site, names in channels.items():
        for label in LABELS[:2]:
            write_table(data / site / label / "1.csv", **{name: rng.normal(size=length) for name in names})
    assert_run_and_check_refuse(data, pattern)


def test_run_and_check_require_sample_rate(data):
    for label in LABELS:
        (data / "north" / label).mkdir(parents=True)
        np.save(data / "north" / label / "1.npy", simulate_recording(label, 1))
    assert_run_and_check_refuse(data, "1.npy: .*--sample-rate")
    assert not check_data([data], None, SAMPLE_RATE).problems


def test_manifest_maps_columns_to_sensors(data):
    rows = ["path,label,site,channels"]
    for label in LABELS[:2]:
        write_table(
            data / f"north-{label}.csv", X=simulate_recording(label, 1), Y=simulate_recording(label, 2)
        )
        write_table(
            data / f"south-{label}.csv", ay=simulate_recording(label, 4), ax=simulate_recording(label, 3)
        )
        rows += [f"north-{label}.csv,{label},north,", f"south-{label}.csv,{label},south,X=ax; Y (g) = ay"]
    (data / "list.csv").write_text("\n".join(rows), "utf-16")
    task, splits = load_splits(data / "list.csv")
    clip = splits["south"].training[0]
    assert task.sensors == ("X", "Y")
    np.testing.assert_array_equal(
        clip.recording.read(0, 99, [clip.columns["X"]])[0], simulate_recording("healthy", 3)[:99]
    )


def write_long_table(path, number, labels=LABELS, **columns):
    samples = np.concatenate(
        [simulate_recording(label or "healthy", 10 * number + n, 12_000) for n, label in enumerate(labels)]
    )
    return write_table(path, vibration=samples, label=np.repeat(labels, 12_000), **columns)


@pytest.mark.parametrize(
    "manifest_text", [None, "path,site\n{0}/all.csv,{0}", "path,label,site\n{0}/all.csv,,{0}"]
)
def test_label_column_splits_long_table(train, data, manifest_text):
    write_long_table(data / "north/all.csv", 1, (*LABELS, "", "healthy"), file=["day-1"] * 60_000)
    path = data / "list.csv" if manifest_text else data
    if manifest_text:
        path.write_text(manifest_text.format("north"))
    (task, splits), report = load_splits(path), check_data([path])
    assert task.classes == LABELS and "12,000 samples" in join_notes(splits)
    for clip, number in zip(splits["north"].training, (10, 14, 11, 12), strict=True):
        np.testing.assert_array_equal(
            clip.recording.read(0, 20_000)[0], simulate_recording(clip.label, number, 12_000)
        )
    assert not report.problems and set(report.count_windows_by_site_and_class()) == {
        ("north", label) for label in LABELS
    }
    assert train(path)["accuracy"] > 0.7


def test_speed_column_splits_long_table(data):
    write_long_table(data / "north/all.csv", 1, LABELS[:2], rpm=np.repeat([900, 1500, 1500, 0], 6000))
    splits = load_splits(data)[1]
    speeds = [(clip.label, clip.machine.rpm) for clip in splits["north"].training]
    assert speeds == [("healthy", 900), ("healthy", 1500), ("inner-race", 1500)]
    assert "6,000 samples" in join_notes(splits)


def test_manifest_label_selects_rows_of_long_table(data):
    write_long_table(data / "north/mixed/all.csv", 1)
    assert_run_and_check_refuse(data, "'mixed'.*healthy, inner-race, outer-race")
    rows = [f"north/mixed/all.csv,{label},north" for label in ("Healthy", "outer race")]
    (data / "list.csv").write_text("\n".join(["path,label,site", *rows]))
    clip = load_splits(data / "list.csv")[1]["north"].training[1]
    np.testing.assert_array_equal(
        clip.recording.read(0, 20_000)[0], simulate_recording("outer-race", 12, 12_000)
    )


def test_run_and_check_refuse_unlabelled_file(data):
    write_wav(write_clean_sites(data) / "north/loose.wav", simulate_recording("healthy", 1))
    assert_run_and_check_refuse(data, "loose.wav: .*label")
    (data / "list.csv").write_text("path,label,site\nnorth/loose.wav,,north")
    assert_run_and_check_refuse(data / "list.csv", "line 2: .*label.*loose.wav")


def test_machine_file_overrides_parent_directory(data):
    (write_clean_sites(data) / "machine.toml").write_text("RPM = 1500\nbearing = 6205  # geprüft", "cp1252")
    (data / "south/machine.toml").write_text('machine = "fan"\nrpm = "1,800 rpm"')
    north, south = (load_splits(data)[1][site].training[0].machine for site in SITES)
    assert (north.name, north.rpm, south.name, south.rpm) == ("north", 1500, "fan", 1800)
    assert north.bearing.outer == south.bearing.outer == pytest.approx(3.585, abs=0.01)
    (data / "south/machine.toml").write_text("speed = 1800")
    assert_run_and_check_refuse(data, "machine.toml: speed")
