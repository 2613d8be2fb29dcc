"""Sites that record at different rates."""

from functools import cache
from itertools import product

import numpy as np
import onnxruntime
import pytest
from folder_helpers import simulate_recording, write_wav
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import resample_poly

import fedslim
from strategies.relation_kd.statistics.rate_extension import add_rate, select_joining_rate
from strategies.relation_kd.statistics.storage import StoredStatistics
from strategies.relation_kd.statistics.task_extension import extend_task
from tasks.data.rates import MAX_UPSAMPLING_FACTOR, find_slow_rate
from tasks.data.rig import SAMPLE_RATE
from tasks.data.schema_negotiation import negotiate_task_schema
from tasks.data.task import DataSummary
from tasks.errors import FedslimError
from tasks.settings import DataSettings

SLOW_RATE = SAMPLE_RATE // 8
# Faults that lie within the slow site's band.
FAULTS = ("healthy", "misalignment", "voltage-unbalance")


@cache
def simulate_slow_recording(label):
    return resample_poly(simulate_recording(label, 1, 200 * SAMPLE_RATE), 1, 8)


def get_slow_segment(label, number, seconds=8):
    return simulate_slow_recording(label)[number * 8 * SLOW_RATE :][: seconds * SLOW_RATE]


def write_slow_site(data, name="south", first=0):
    for label, number in product(FAULTS, range(first, first + 2)):
        write_wav(data / name / label / f"{number}.wav", get_slow_segment(label, number), SLOW_RATE)
    return data


def write_fast_site(data):
    for label, number in product(FAULTS, range(200, 206)):
        write_wav(data / "north" / label / f"{number}.wav", simulate_recording(label, number))
    return data


def train(data, out, **overrides):
    return fedslim.run(data=data, engine="inprocess", out=out, report=False, **overrides)


@pytest.fixture(scope="module")
def mixed_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("rates")
    return train(write_slow_site(write_fast_site(root / "data")), root / "run")


def test_mixed_rates_score_each_site_as_alone(mixed_run, tmp_path):
    north = train(write_fast_site(tmp_path / "a"), tmp_path / "north").result
    south = train(write_slow_site(tmp_path / "b"), tmp_path / "south").result
    result = mixed_run.result
    assert (result["sample_rate"], result["window"]) == (SAMPLE_RATE, north["window"])
    assert result["sensors"] == ["signal", "signal at 3200 Hz"]
    assert result["recall_by_site"] == north["recall_by_site"] | south["recall_by_site"]
    assert min(result["recall_by_site"]["south"].values()) > 0.9
    assert any(note.startswith("south:") and "3200 Hz" in note for note in result["notes"])


@pytest.mark.parametrize("label", FAULTS)
def test_diagnose_selects_rate_by_recording(mixed_run, label):
    model = fedslim.load(mixed_run)
    assert model.diagnose(simulate_recording(label, 7), sample_rate=SAMPLE_RATE).label == label
    answer = model.diagnose(get_slow_segment(label, 8), sample_rate=SLOW_RATE)
    assert (answer.label, len(answer.windows), answer.notes) == (label, 8 * SLOW_RATE // 2048, ())


def test_onnx_file_has_channel_for_slow_rate(mixed_run):
    session = onnxruntime.InferenceSession(mixed_run.folder / "model.onnx")
    assert session.get_modelmeta().custom_metadata_map["slow_rates"] == "[[5120.0, 3200.0]]"
    windows = np.zeros((12, 2, 2048), np.float32)
    windows[:, 1] = get_slow_segment("misalignment", 9)[: 12 * 2048].reshape(12, -1)
    assert session.run(["label"], {"samples": windows})[0] == FAULTS.index("misalignment")


def test_export_and_monitor_serve_slow_machine(mixed_run, tmp_path):
    model, baseline = (
        fedslim.load(mixed_run),
        write_wav(tmp_path / "baseline.wav", get_slow_segment("healthy", 22), SLOW_RATE),
    )
    model.export(tmp_path / "pump.onnx", baseline=baseline)
    machine_model = fedslim.load(tmp_path / "pump.onnx")
    assert (machine_model.sample_rate, machine_model.channels) == (SLOW_RATE, ("signal",))
    assert [
        machine_model.diagnose(get_slow_segment(label, 11), sample_rate=SLOW_RATE).label for label in FAULTS
    ] == list(FAULTS)

    for number, label in enumerate(["healthy"] * 12 + ["misalignment"] * 5):
        write_wav(tmp_path / "series" / f"{number:02}.wav", get_slow_segment(label, 4 + number, 3), SLOW_RATE)
    history = fedslim.monitor(mixed_run, tmp_path / "series", baseline_first=10, out=tmp_path / "monitor")
    assert [history.verdicts[index].label for index in (11, 16)] == ["healthy", "misalignment"]


def test_incremental_run_reuses_slow_rate(mixed_run, tmp_path):
    child_run = train(
        write_slow_site(tmp_path / "new", "west", 2), tmp_path / "child_run", from_run=mixed_run.folder
    )
    assert child_run.result["changes"]["fresh_run_would_take"] is None
    assert child_run.result["sites"]["west"]["sensors"] == ["signal at 3200 Hz"]
    assert set(child_run.result["recall_by_site"]["west"].values()) == {1}


@pytest.mark.parametrize(
    ("write_first", "write_second"), [(write_fast_site, write_slow_site), (write_slow_site, write_fast_site)]
)
def test_incremental_run_with_new_rate_equals_fresh_run(mixed_run, tmp_path, write_first, write_second):
    parent = train(write_first(tmp_path / "first"), tmp_path / "parent")
    child_run = train(write_second(tmp_path / "then"), tmp_path / "child_run", from_run=parent.folder)
    assert child_run.result["changes"]["fresh_run_would_take"] is None
    assert (child_run.folder / "model.onnx").read_bytes() == (mixed_run.folder / "model.onnx").read_bytes()


def test_incremental_run_adds_two_slow_rates(tmp_path):
    parent = train(write_fast_site(tmp_path / "first"), tmp_path / "parent")
    data = write_slow_site(tmp_path / "then")
    for label, number in product(FAULTS, (2, 3)):
        write_wav(
            data / "west" / label / f"{number}.wav",
            resample_poly(get_slow_segment(label, number), 3, 4),
            2400,
        )
    child_run = train(data, tmp_path / "child_run", from_run=parent.folder)
    assert child_run.result["sites"]["west"]["sensors"] == ["signal at 2400 Hz"]
    model = fedslim.load(child_run)
    for label in FAULTS:
        samples = get_slow_segment(label, 8)
        assert model.diagnose(samples, sample_rate=SLOW_RATE).label == label
        assert model.diagnose(resample_poly(samples, 3, 4), sample_rate=2400).label == label


def test_slow_rate_barely_enlarges_other_uploads(mixed_run, tmp_path):
    alone = train(write_fast_site(tmp_path / "data"), tmp_path / "run")
    before, after = (
        sum(value.nbytes for value in record.statistics.to_arrays().values())
        for run in (alone, mixed_run)
        for record in [StoredStatistics.read(run.folder / "statistics.safetensors").records["north"]]
    )
    assert after < before + 600


def test_fedavg_trains_on_mixed_rates(mixed_run, tmp_path):
    data = mixed_run.folder.parent / "data"
    model = fedslim.load(train(data, tmp_path / "run", strategy="fedavg", rounds=10, local_epochs=10))
    assert [
        model.diagnose(get_slow_segment(label, 8), sample_rate=SLOW_RATE).label for label in FAULTS
    ] == list(FAULTS)


SITES = st.tuples(st.sampled_from([400, 1600, 3200, 12_000, 25_600, 48_000, 200_000]), st.integers(8, 16))


def build_summaries(sites):
    counts = {"a": 9, "b": 9}
    return [
        DataSummary(
            site=f"s{number}", windows=counts, distinct_windows=counts, sensors=("x",), sample_rate=rate,
            window=min(2**power, 2048), longest_window=2**power,
        )
        for number, (rate, power) in enumerate(sites)
    ]  # fmt: skip


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(SITES, min_size=1, max_size=5))
def test_negotiate_task_schema_upsamples_only_to_fill_window(sites):
    task = negotiate_task_schema(build_summaries(sites), DataSettings())
    assert len(set(task.sensors)) == 1 + len(task.slow_rates)
    for rate, power in sites:
        window_rate = find_slow_rate(rate, task.slow_rates) or task.sample_rate
        assert window_rate >= min(rate, 25_600)
        assert task.window == 256 or 2**power * window_rate / rate >= task.window
        assert window_rate <= MAX_UPSAMPLING_FACTOR * rate or min(power for _, power in sites) < 11


def test_slow_site_with_known_speed_keeps_rate(tmp_path):
    data = write_slow_site(write_fast_site(tmp_path / "data"))
    (data / "machine.toml").write_text("rpm = 1500")
    result = train(data, tmp_path / "run").result
    assert (result["sensors"], result["sample_rate"]) == (["signal", "signal at 3200 Hz"], SAMPLE_RATE)
    assert np.trace(result["recordings"]["south"]["named"]) == 2 * len(FAULTS)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(SITES, min_size=2, max_size=6), st.integers(1, 3))
def test_extend_task_keeps_rates_of_existing_sites(sites, parent_count):
    summaries = build_summaries(sites)
    task, site_rates = (
        negotiate_task_schema(summaries[:parent_count], DataSettings()),
        [rate for rate, _ in sites[:parent_count]],
    )
    for site in summaries[parent_count:]:
        before, task = task, extend_task(task, site, site_rates)
        assert [task.get_window_rate(rate) for rate in site_rates] == [
            before.get_window_rate(rate) for rate in site_rates
        ]
        assert set(before.rates) <= set(task.rates) and len(task.sensors) == len(task.rates)
        if min(power for _, power in sites) >= 11 and max(rate for rate, _ in sites) < 64_000:
            assert (
                1 / MAX_UPSAMPLING_FACTOR
                <= task.get_window_rate(site.sample_rate) / site.sample_rate
                <= MAX_UPSAMPLING_FACTOR
            )
        site_rates.append(site.sample_rate)


def test_add_rate_refuses_conflicting_window_rates():
    """Both record at 2,560 Hz, but one has such short recordings that it must be read at a higher rate."""
    parent, long, short = build_summaries([(48_000, 15), (2560, 15), (2560, 8)])
    task = negotiate_task_schema([parent], DataSettings())
    extended_task = add_rate(task, 2560, select_joining_rate(long, task, [48_000]), [48_000])
    assert extended_task.rates == (48_000, 2560)
    with pytest.raises(FedslimError, match=r"2,?560"):
        add_rate(extended_task, 2560, select_joining_rate(short, task, [48_000]), [48_000, 2560])
