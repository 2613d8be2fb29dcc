"""Exported files, run directly in a runtime: input with no machine in it, limits, and portability."""

import json
import os
import subprocess
import sys
import tracemalloc
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from helpers import RELEASED_DIRECTORY
from onnx import helper, numpy_helper
from onnx_helpers import assert_portable

import fedslim
from tasks.data.rig import DESIGNS, SAMPLE_RATE, SimulatedRecording
from tasks.diagnosis.decision import Reason
from tasks.export.cost import measure_cost
from tasks.export.embedding import embed_model
from tasks.export.graph import OPSET, Graph
from tasks.export.int8 import restore_float_weights, round_to_int8, store_as_int8
from tasks.export.tracing import build_model, trace_input
from tasks.files import FORMAT_VERSION
from tasks.inference.metadata import ModelCard
from tasks.inference.runtime import open_session

RELEASED_MODEL = RELEASED_DIRECTORY / "format-2" / "model.onnx"
FAULTS = ("healthy", "outer-race", "inner-race", "misalignment")
PUMP, LENGTH = DESIGNS["pump"], 48 * 2048
SECONDS = np.arange(LENGTH) / SAMPLE_RATE
NOISE = np.random.default_rng(0).normal(size=LENGTH)
MACHINE = {"rpm": 60 * PUMP.shaft_hz, "bearing": "6205"}


def simulate_recording(fault, index=0):
    return SimulatedRecording(fault, PUMP).read(index * LENGTH, (index + 1) * LENGTH, [0])[0]


def generate_tone(frequency):
    return np.sin(2 * np.pi * frequency * SECONDS)


def replace_sample(value):
    return np.where(np.arange(LENGTH) == 5000, value, simulate_recording("healthy", 3))


NOT_RUNNING = {
    "zeros": 0 * NOISE,
    "offset": 0 * NOISE + 9.81,
    "faint noise": 1e-7 * NOISE,
    "faint noise on an offset": 1 + 1e-5 * NOISE,
    "hum": generate_tone(50),
    "noisy hum": generate_tone(50) + 0.2 * NOISE,
    "hum with harmonics": sum(generate_tone(60 * harmonic) / harmonic for harmonic in range(1, 8)),
    "square hum": np.sign(generate_tone(50)),
    "all NaN": NOISE * np.nan,
    "one NaN": replace_sample(np.nan),
    "one infinity": replace_sample(-np.inf),
    "overflow": 1e30 * simulate_recording("healthy", 3),
}


def train_model(data, output_directory, **settings):
    return fedslim.run(
        data=data, sample_rate=SAMPLE_RATE, engine="inprocess", out=output_directory, report=False, **settings
    ).model


def read_card(session):
    return ModelCard.from_props(session.get_modelmeta().custom_metadata_map)


def split_windows(signals, card):
    """Gives one signal to every channel, or a signal to each."""
    signals = np.broadcast_to(signals, (len(card.channels), LENGTH)).astype(np.float32)
    return np.ascontiguousarray(signals.reshape(len(signals), -1, card.window).swapaxes(0, 1))


def run_diagnosis(session, signals):
    card = read_card(session)
    [label], [reason] = session.run(["label", "reason"], {"samples": split_windows(signals, card)})
    return [*card.classes, "unknown"][label], reason


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    data = {
        f"site-{index}": {fault: simulate_recording(fault, index) for fault in FAULTS} for index in (0, 1)
    }
    return train_model(data, tmp_path_factory.mktemp("export") / "run")


@pytest.fixture(scope="module")
def paths(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("machines")
    baseline = {"baseline": simulate_recording("healthy", 2), "sample_rate": SAMPLE_RATE}
    options = {"speed": MACHINE, "baseline": baseline, "both": MACHINE | baseline}
    options["no bearing"] = {"rpm": MACHINE["rpm"]}
    return {
        "run": model.path,
        **{name: model.export(directory / f"{name}.onnx", **values).path for name, values in options.items()},
        "from format 2": fedslim.load(RELEASED_MODEL).export(directory / "old.onnx", **MACHINE).path,
    }


@pytest.mark.parametrize("kind", ["run", "speed", "baseline", "both", "from format 2"])
def test_exported_file_reports_not_running_without_vibration(paths, kind):
    session = open_session(paths[kind], threads=1)
    card = read_card(session)
    for name, signal in NOT_RUNNING.items():
        label, reason, confidence, scores, probabilities = session.run(
            ["label", "reason", "confidence", "scores", "probabilities"],
            {"samples": split_windows(signal, card)},
        )
        assert (label[0], reason[0], confidence[0]) == (-1, Reason.NOT_RUNNING, 0), name
        assert scores.sum() == pytest.approx(1, abs=1e-4) and np.isfinite(probabilities).all(), name


@pytest.mark.parametrize("kind", ["run", "speed", "baseline", "both"])
def test_exported_file_keeps_label_under_hum(paths, kind):
    session = open_session(paths[kind], threads=1)
    for fault in FAULTS:
        assert run_diagnosis(session, simulate_recording(fault, 3))[0] == fault
    assert (
        run_diagnosis(session, simulate_recording("outer-race", 3) + 2 * generate_tone(50))[1]
        != Reason.NOT_RUNNING
    )


def test_probabilities_are_uniform_for_flat_and_non_finite_windows(paths):
    samples = simulate_recording("healthy", 3)[: 3 * 2048].reshape(3, 1, 2048)
    samples[1], samples[2, 0, 7] = 4, np.nan
    [probabilities] = open_session(paths["run"]).run(["probabilities"], {"samples": samples})
    assert probabilities[0].max() > 0.9 and (probabilities[1:] == 1 / len(FAULTS)).all()


def test_exported_file_diagnoses_motor_current(tmp_path):
    def simulate_current(fault, seed):
        noise = np.random.default_rng(seed).normal(size=LENGTH)
        return {"current": generate_tone(50) + 0.2 * (fault == "stator") * generate_tone(350) + 0.05 * noise}

    faults = ("healthy", "stator")
    data = {f"site-{seed}": {fault: simulate_current(fault, seed) for fault in faults} for seed in (0, 1)}
    model = train_model(data, tmp_path / "run")
    baseline = simulate_current("healthy", 2)
    machine = model.export(tmp_path / "motor.onnx", rpm=1470, baseline=baseline, sample_rate=SAMPLE_RATE)
    for path in (model.path, machine.path):
        for fault in faults:
            assert run_diagnosis(open_session(path), simulate_current(fault, 3)["current"])[0] == fault


def test_machine_file_ignores_humming_sensor(tmp_path):
    options = {"rpm": 1620, "bearing": "6206", "sample_rate": SAMPLE_RATE + 1}  # so only symptoms decide
    session = open_session(fedslim.load(RELEASED_MODEL).export(tmp_path / "machine.onnx", **options).path)
    assert run_diagnosis(session, [generate_tone(50), 1e-6 * NOISE]) == ("unknown", Reason.NOT_RUNNING)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"sample_rate": 1e12, "rpm": 1500}, "1,000,000"),
        ({"sample_rate": 1e308, "rpm": 1500}, "1,000,000"),
        ({"sample_rate": 1e12, "baseline": NOISE}, "1,000,000"),
        ({"sample_rate": 1e-9, "rpm": 1500}, "100"),
        ({"sample_rate": 1e6, "rpm": 30}, "312,448"),
        ({"sample_rate": 200, "rpm": 1500}, "400"),
        ({"rpm": 1e12}, "120,000"),
    ],
)
def test_export_refuses_values_beyond_its_limits(model, tmp_path, options, limit):
    with pytest.raises(fedslim.FedslimError, match=limit):
        model.export(tmp_path / "machine.onnx", **options)
    assert not any(tmp_path.iterdir())


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_export_and_diagnose_bound_memory_at_low_speed(model, tmp_path):
    options, path = {"rpm": 30, "bearing": "6205", "sample_rate": 51_200}, tmp_path / "slow.onnx"
    assert measure_peak_bytes(lambda: model.export(path, **options)) < 20e6
    assert (
        measure_cost(path.read_bytes(), read_card(open_session(path)).frame_windows)["memory_bytes"] < 150e6
    )
    signal = np.tile(simulate_recording("healthy"), 100)  # two frames, of 20 MB each
    assert measure_peak_bytes(lambda: model.diagnose(signal, **options)) < 250e6


def test_embed_model_replaces_fft_by_matrix_products():
    import torch

    class Spectrum(torch.nn.Module):
        def forward(self, samples):
            return torch.fft.rfft(samples[:, None], 128).abs()

    samples = NOISE[:300].reshape(3, 100).astype(np.float32)
    program = torch.onnx.export(
        Spectrum().eval(),
        (torch.zeros(2, 100),),
        output_names=["y"],
        dynamic_shapes=({0: "rows"},),
        opset_version=OPSET,
    )
    traced = trace_input(Graph(), "samples", (2, 100))
    [output] = embed_model(program.model_proto, traced, {"y": (2, 1, 65)})
    file = build_model(traced.graph, {"y": output}, ["y"]).SerializeToString()
    assert_portable(file)
    [actual] = open_session(file).run(None, {"samples": samples})
    np.testing.assert_allclose(actual[:, 0], np.abs(np.fft.rfft(samples, 128)), atol=1e-4)


def test_exported_files_are_portable_and_of_current_format(paths):
    for path in paths.values():
        assert_portable(path.read_bytes())
        assert read_card(open_session(path)).format_version == FORMAT_VERSION


@pytest.mark.parametrize("is_format_2", [False, True])
def test_restore_float_weights_undoes_int8_storage(is_format_2):
    weights = round_to_int8({"w": np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)})["w"]
    node = helper.make_node("Identity", ["w"], ["y"])
    graph = helper.make_graph([node], "test", [], [], [numpy_helper.from_array(weights, "w")])
    store_as_int8(graph)
    assert graph.initializer[0].data_type == onnx.TensorProto.UINT8
    if is_format_2:
        signed = (numpy_helper.to_array(graph.initializer[0]).astype(int) - 128).astype(np.int8)
        graph.initializer[0].CopyFrom(numpy_helper.from_array(signed, "w.int8"))
    restore_float_weights(graph)
    assert list(graph.node) == [node] and graph.initializer[0].name == "w"
    np.testing.assert_allclose(numpy_helper.to_array(graph.initializer[0]), weights, atol=1e-6)


OPENVINO_SCRIPT = """
import json, sys, numpy, openvino
compiled = openvino.Core().compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
results = map(compiled, numpy.load(sys.argv[2]))
print(json.dumps([[result[name].tolist() for name in sys.argv[3:]] for result in results]))
"""


@pytest.mark.skipif(not find_spec("openvino"), reason="needs OpenVINO: pip install openvino")
def test_openvino_matches_onnx_runtime(paths, tmp_path):
    # OpenVINO reports its import to its makers, unless this file declines.
    (tmp_path / "intel").mkdir()
    (tmp_path / "intel" / "openvino_telemetry").write_text("0")
    names = ["label", "reason", "scores", "probabilities"]
    signals = [
        *(simulate_recording(fault, 3) for fault in FAULTS),
        *(NOT_RUNNING[name] for name in ("zeros", "one NaN")),
    ]
    for path in paths.values():
        session = open_session(path)
        inputs = [split_windows(signal, read_card(session)) for signal in signals]
        np.save(tmp_path / "inputs.npy", inputs)
        command = [sys.executable, "-c", OPENVINO_SCRIPT, path, tmp_path / "inputs.npy", *names]
        results = json.loads(subprocess.check_output(command, env=os.environ | {"HOME": str(tmp_path)}))
        for samples, result in zip(inputs, results, strict=True):
            for actual, expected in zip(result, session.run(names, {"samples": samples}), strict=True):
                np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_cli_exit_after_torch_export_prints_nothing():
    # torch.export imports torch._dynamo, and that imports Triton, which reports uncollected objects at exit.
    script = "import torch._dynamo; from fedslim.cli.main import main; main()"
    process = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
