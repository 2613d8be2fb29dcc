"""`fedslim predict`, on a tiny model that tells rough signals from smooth ones."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from typer.testing import CliRunner

import fedslim
from fedslim.cli.main import app
from tasks.diagnosis.reasons import CLOSED_SET_NOTE
from tasks.errors import FedslimError
from tasks.inference.metadata import ModelCard
from tasks.spreadsheet import escape_formula

WINDOW, RATE = 256, 8000
# The mean absolute step between samples, summed over sensors, is below or above 0.3.
GRAPH = """
<ir_version: 9, opset_import: ["" : 18]>
roughness (float[N, {channels}, 256] samples) => (float[N, 2] probabilities)
<int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] last = {{-1}},
 int64[1] end = {{256}}, float[2] gain = {{-20, 20}}, float threshold = {{0.3}}> {{
    following = Slice(samples, one, end, two)
    previous = Slice(samples, zero, last, two)
    steps = Sub(following, previous)
    sizes = Abs(steps)
    by_sensor = ReduceMean<keepdims = 0>(sizes, two)
    total = ReduceSum(by_sensor, one)
    excess = Sub(total, threshold)
    logits = Mul(excess, gain)
    probabilities = Softmax(logits)
}}"""


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_model(*sensors, classes=("smooth", "rough")):
    graph = onnx.parser.parse_model(GRAPH.format(channels=len(sensors)))
    onnx.helper.set_model_props(
        graph, ModelCard(classes=classes, sample_rate=RATE, window=WINDOW, channels=sensors).to_props()
    )
    onnx.save(graph, "model.onnx")
    return Path("model.onnx")


def generate_tone(frequency, windows=4, rate=RATE):
    return np.sin(2 * np.pi * frequency * np.arange(windows * WINDOW * rate // RATE) / rate)


def write_recording(name="x.npz", fs=RATE, **channels):
    np.savez(name, fs=fs, **channels)
    return Path(name)


SMOOTH, ROUGH = generate_tone(50), generate_tone(1500)


def invoke_predict(*arguments):
    return CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False)


def test_predict_fails_on_missing_file_but_prints_other_results():
    mixed = write_recording(any=np.concatenate([ROUGH[:WINDOW], SMOOTH[WINDOW:], ROUGH[:100]]))
    result = invoke_predict(write_model("vibration"), "missing.csv", mixed, "--format", "json")
    [answer] = json.loads(result.stdout)
    assert (answer["file"], answer["label"], answer["windows"]) == (
        "x.npz",
        "smooth",
        ["rough", *["smooth"] * 3],
    )
    assert answer["confidence"] == answer["probabilities"]["smooth"] == pytest.approx(0.75, abs=1e-3)
    assert result.exit_code == 1 and result.stderr.startswith("fedslim: missing.csv: ")
    assert CLOSED_SET_NOTE in result.stderr


def test_predict_escapes_labels():
    arguments = (
        write_model("v", classes=("[bold]ok", "=1+1")),
        write_recording("r.npz", v=ROUGH),
        write_recording(v=SMOOTH),
    )
    assert (
        invoke_predict(*arguments, "--format", "csv")
        .stdout.splitlines()[1]
        .startswith("r.npz,'=1+1,1.000000,4,")
    )
    assert invoke_predict(*arguments).stdout.splitlines()[2].split()[:5] == [
        "x.npz",
        "[bold]ok",
        "100.0%",
        "4",
        "[bold]ok",
    ]
    assert [escape_formula(cell) for cell in ("a=b", " @x", "-1+1", "")] == ["a=b", "' @x", "'-1+1", ""]


def test_diagnose_resamples_to_model_rate():
    # Sample by sample, this tone is smooth until it is brought down to the model's rate.
    diagnoser, path = (
        fedslim.load(write_model("v")),
        write_recording(fs=64000, v=generate_tone(1500, rate=64000)),
    )
    assert diagnoser.diagnose(path).windows == ["rough"] * 4
    assert diagnoser.diagnose(path, sample_rate=RATE).windows == ["smooth"] * 32


def test_diagnose_requires_sample_rate():
    np.save("x.npy", ROUGH)
    with pytest.raises(FedslimError, match="--sample-rate"):
        fedslim.load(write_model("v")).diagnose(Path("x.npy"))
    assert "rough" in invoke_predict(write_model("v"), "x.npy", "--sample-rate", RATE).stdout


@pytest.mark.parametrize("rate", [RATE, 12000])
@pytest.mark.parametrize(
    ("samples", "pattern"),
    [
        (np.full(2000, 3.3), "v is flat"),
        (ROUGH[:200], "256 samples at 8000 Hz"),
        (np.full(2000, np.inf), "not finite"),
        (np.where(np.arange(1024) % 200, ROUGH, np.nan), "non-finite"),
    ],
)
def test_diagnose_rejects_unusable_signal(samples, pattern, rate):
    with pytest.raises(FedslimError, match=pattern):
        fedslim.load(write_model("v")).diagnose(write_recording(fs=rate, v=samples))


def test_diagnose_skips_gaps_and_flat_intervals():
    samples = np.concatenate([ROUGH[:300], np.full(700, 2.0), ROUGH[:600], [np.nan], ROUGH[:255]])
    diagnosis = fedslim.load(write_model("v")).diagnose(write_recording(v=samples))
    assert diagnosis.windows == ["rough"] * 3
    assert len(diagnosis.notes) == 3


@pytest.mark.parametrize(
    ("sensors", "columns", "selections", "label"),
    [
        (["DE"], {"X097_FE_time": ROUGH, "X097_DE_time": SMOOTH}, [], "smooth"),
        (["DE"], {"a": SMOOTH, "b": ROUGH}, ["b"], "rough"),
        (["DE"], {"a": ROUGH}, ["de"], "rough"),
        (["X", "Sound"], {"sound": ROUGH, "x": SMOOTH}, [], "rough"),
        (["X", "Sound"], {"sound": ROUGH, "x": SMOOTH}, ["x"], "smooth"),
        (["X", "Sound"], {"x": SMOOTH, "y": ROUGH}, [], "smooth"),
        (["X", "Sound"], {"a": SMOOTH, "b": ROUGH}, ["Sound=b"], "rough"),
        (["X", "Sound"], {"ch1": ROUGH}, ["Sound"], "rough"),
        (["X", "Y"], {"X": ROUGH, "Y": 0 * ROUGH}, [], "rough"),
    ],
)
def test_channel_mapper_matches_by_name(sensors, columns, selections, label):
    assert (
        fedslim.load(write_model(*sensors)).diagnose(write_recording(**columns), channels=selections).label
        == label
    )


@pytest.mark.parametrize(
    ("sensors", "columns", "selections", "pattern"),
    [
        (["v"], {"a": SMOOTH, "b": ROUGH}, [], "--channels 'v=a'"),
        (["X", "Y"], {"a": SMOOTH, "b": ROUGH}, [], "X, Y; .* a, b"),
        (["X", "Y"], {"Y": SMOOTH}, ["X"], "'X'"),
        (["DE"], {"X1_DE": SMOOTH, "X2_DE": ROUGH}, [], "X1_DE, X2_DE"),
        (["X", "Sound"], {"X": SMOOTH}, ["Sund"], "'Sund'.*'Sound'"),
        (["X", "Y"], {"a": SMOOTH}, ["X=a", "Y=a"], "'a'.* X, Y;"),
    ],
)
def test_channel_mapper_rejects_ambiguous_names(sensors, columns, selections, pattern):
    with pytest.raises(FedslimError, match=pattern):
        fedslim.load(write_model(*sensors)).diagnose(write_recording(**columns), channels=selections)


def test_model_card_round_trips_and_rejects_invalid_props():
    card = ModelCard(classes=["ok", "軸受"], sample_rate=48828.125, window=2048, channels=["DE"])
    props = card.to_props()
    assert ModelCard.from_props(props) == card
    for invalid_props, pattern in (
        ({}, "'format_version'"),
        (props | {"format_version": "99"}, "99"),
        (props | {"classes": "3"}, "classes"),
    ):
        with pytest.raises(FedslimError, match=pattern):
            ModelCard.from_props(invalid_props)
    with pytest.raises(FedslimError, match=r"x\.npz.*ONNX"):
        fedslim.load(write_recording(v=ROUGH))


def test_predict_imports_no_training_library():
    write_model("v"), write_recording(fs=16000, v=generate_tone(1500, rate=16000))
    code = """import sys
from fedslim.cli.main import app
app(["predict", "model.onnx", "x.npz"], standalone_mode=False)
print({"torch", "flwr", "pandas", "scipy"} & set(sys.modules))"""
    *_, row, loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert (row.split()[1], loaded) == ("rough", "set()")
