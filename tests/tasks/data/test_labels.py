"""Which labels are one class, which class is healthy, and which labels and rows are never learned."""

import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab_helpers import read_weights, write_recordings

import fedslim
from tasks.data.labels import get_class_key, is_healthy_label
from tasks.errors import FedslimError
from tasks.validation.check import check_data


@pytest.fixture
def train(tmp_path):
    indices = iter(range(100))

    def train(**settings):
        defaults = {"engine": "inprocess", "export": False, "report": False}
        return fedslim.run(**defaults | {"out": tmp_path / f"run-{next(indices)}"} | settings)

    return train


def write_sites(root, **healthy_labels):
    for seed, (site, label) in enumerate(healthy_labels.items()):
        write_recordings(root / site, seed, {label: 300, "loose": 2300, "worn": 1100})
    return root


@given(
    words=st.sampled_from(
        ["healthy", "normal", "ok", "good", "no fault", "fault free", "normal baseline data"]
    ),
    separator=st.sampled_from([" ", "_", "-", "\xa0", ""]),
    change_case=st.sampled_from([str.upper, str.lower, str.title]),
    suffix=st.sampled_from(["", ".", " "]),
)
def test_get_class_key_unifies_healthy_synonyms(words, separator, change_case, suffix):
    assert get_class_key(change_case(words.replace(" ", separator)) + suffix) == get_class_key("healthy")


@pytest.mark.parametrize(
    "label", ["abnormal", "unhealthy", "not ok", "NOK", "no good", "normal wear", "fault", "bearing", ""]
)
def test_is_healthy_label_rejects_faults(label):
    assert not is_healthy_label(label)


def test_run_merges_healthy_synonyms_across_and_within_sites(train, tmp_path):
    reference = write_sites(tmp_path / "reference", east="Normal", north="Normal", south="Normal")
    data = write_sites(tmp_path / "data", east="good", north="Normal", south="OK")
    for root, label in ((reference, "Normal"), (data, "good")):
        write_recordings(tmp_path / "extra", 9, {label: 300})
        (root / "south" / label).mkdir(exist_ok=True)
        (tmp_path / "extra" / label / "take.wav").rename(root / "south" / label / "two.wav")
    run = train(data=data)
    assert (run.result["classes"], run.result["healthy"]) == (["loose", "Normal", "worn"], "Normal")
    assert read_weights(run.folder) == read_weights(train(data=reference).folder)
    assert any("'OK'" in note and "'good'" in note for note in run.result["notes"])
    report = check_data([data])
    assert not report.problems and len({label for _, label in report.count_windows_by_site_and_class()}) == 3


def test_healthy_setting_takes_synonyms_unless_one_site_has_both(train, tmp_path):
    data = write_sites(tmp_path / "data", north="class 0", south="normal")
    assert train(data=data, healthy="class 0").result["classes"] == ["class 0", "loose", "worn"]
    write_recordings(data / "north", 5, {"normal": 700})
    assert train(data=data, healthy="class 0").result["classes"] == ["class 0", "loose", "normal", "worn"]


def test_run_and_check_note_missing_healthy_class(train, tmp_path):
    data = write_sites(tmp_path / "data", north="class 0")
    for notes in (train(data=data).result["notes"], check_data([data]).notes):
        assert sum("healthy=LABEL" in note and "class 0" in note for note in notes) == 1
    assert not any("healthy=LABEL" in note for note in train(data=data, healthy="class 0").result["notes"])


def test_run_with_two_healthy_classes_resumes_and_serves_later_runs(train, tmp_path, monkeypatch):
    data = write_sites(tmp_path / "data", north="healthy", south="normal")
    write_recordings(data / "south", 7, {"healthy": 300})
    with monkeypatch.context() as patch:  # as in format 2, which knew no synonyms
        patch.setattr("tasks.data.labels._HEALTHY_PATTERN", re.compile(r"(healthy)"))
        get_class_key.cache_clear()
        parent_run = train(data=data)
    get_class_key.cache_clear()
    assert parent_run.result["classes"] == ["healthy", "loose", "normal", "worn"]

    unfinished = shutil.copytree(
        parent_run.folder, tmp_path / "cut", ignore=shutil.ignore_patterns("result.json")
    )
    assert read_weights(train(out=unfinished, resume=True).folder) == read_weights(parent_run.folder)
    assert read_weights(train(from_run=parent_run).folder) == read_weights(train(data=data).folder)
    shutil.rmtree(data)
    offline = train(from_run=parent_run).result
    assert offline["recall"] == {"healthy": 1, "loose": 1, "worn": 1}
    assert offline["changes"]["lost_classes"] == []


@pytest.mark.parametrize(
    ("site", "label"), [("north", "unknown"), ("server", "UN_KNOWN."), ("east", "(Unknown)")]
)
def test_run_and_check_refuse_class_named_unknown(train, tmp_path, site, label):
    data = write_sites(tmp_path / "data", north="ok")
    parent_run = train(data=data)
    write_recordings(data / site, 5, {label: 700})
    for settings in ({"data": data}, {"from_run": parent_run}):
        with pytest.raises(FedslimError, match=re.escape(f"'{label}'")):
            train(**settings)
    assert f"'{label}'" in "".join(check_data([data]).problems)


def test_run_and_check_leave_out_stopped_rows(train, tmp_path):
    data = write_sites(tmp_path / "data", north="ok")
    write_recordings(data / "stopped", 5, {"ok": 50, "off": 50})
    rows = ["path,label,site,rpm", *(f"north/{label}/take.wav,{label},north," for label in ("ok", "worn"))]
    (data / "running.csv").write_text("\n".join(rows))
    rows += ["stopped/ok/take.wav,ok,north,0", "stopped/off/take.wav,off,south,0.0"]
    (data / "all.csv").write_text("\n".join(rows))
    run, report = train(data=data / "all.csv"), check_data([data / "all.csv"])
    assert (
        read_weights(run.folder) == read_weights(train(data=data / "running.csv").folder)
        and not report.problems
    )
    for notes in (run.result["notes"], report.notes, train(from_run=run).result["notes"]):
        assert any("ok/take.wav, off/take.wav" in note for note in notes)


@pytest.mark.parametrize("as_setting", [list, ",".join])
def test_settings_accept_names_with_commas(train, tmp_path, as_setting):
    labels = {"ok": 300, "worn, badly": 1100}
    rows = ["path;label;site;condition"]
    for seed, (site, condition) in enumerate(
        [("Acme, Inc.", "0,5 Nm"), ("Acme", "0,5 Nm"), ("Acme", "1 Nm")]
    ):
        write_recordings(tmp_path / str(seed), seed, labels)
        rows += [f"{seed}/{label}/take.wav;{label};{site};{condition}" for label in labels]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    first = train(
        data=tmp_path / "list.csv",
        rare_classes=as_setting(["worn, badly"]),
        conditions=as_setting(["0,5 Nm"]),
    )
    assert first.result["rare_classes"] == ["worn, badly"]
    second = train(from_run=first, drop_sites=as_setting(["Acme, Inc."]))
    assert list(second.result["sites"]) == ["Acme"]
    assert train(from_run=second).result["changes"]["kept_out"] == ["Acme, Inc."]
