"""The order features and the symptoms, on signals whose values are known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.export.graph import Graph
from tasks.export.tracing import build_model, trace_input
from tasks.features import orders
from tasks.features.fingerprint import compute_fingerprint
from tasks.features.orders import Framing, compute_frame_length, extract_order_features
from tasks.features.symptoms import SYMPTOMS, Baseline, compute_symptoms
from tasks.inference.runtime import open_session
from tasks.kinematics.machine import parse_bearing
from tasks.signal.spectra import standardise_rows

BEARING = parse_bearing("6205")
LINE_COLUMNS = {"outer": orders.OUTER, "inner": orders.INNER, "ball": orders.BALL}


def simulate_frame(rate=12_000, rpm=1500, *, order=None, shaft=0.5, resonance=0.3, speed_ratio=1.0, seed=0):
    """Returns (1, samples) of noise and shaft lines, with impacts that ring at `resonance` x `rate`."""
    random, length = np.random.default_rng(seed), compute_frame_length(rate, rpm)
    turns = np.arange(length) / rate * rpm * speed_ratio / 60
    samples = random.normal(size=length) + shaft * np.sin(2 * np.pi * turns) + 0.3 * np.sin(4 * np.pi * turns)
    if order:
        impulses = np.diff(np.floor(turns * order), prepend=0)
        impulse_response = np.exp(-np.arange(40) / 6) * np.sin(2 * np.pi * resonance * np.arange(40))
        samples += 7 * np.convolve(impulses, impulse_response)[:length]
    return samples[None].astype(np.float32)


def extract_features(samples, rate=12_000, rpm=1500, bearing=BEARING):
    return extract_order_features(samples, Framing(rate, rpm, bearing, samples.shape[1]))


def find_dominant_symptom(samples, healthy_frames, **framing):
    baseline = Baseline.from_measurements(np.stack([extract_features(x, **framing) for x in healthy_frames]))
    [shares] = compute_symptoms(
        extract_features(samples, **framing)[None], np.ones((1, 1), np.float32), baseline
    )
    assert shares.sum() == pytest.approx(1, abs=1e-5) and shares.min() >= 0
    return list(SYMPTOMS)[shares.argmax()]


@settings(max_examples=25)
@given(
    part=st.sampled_from(list(LINE_COLUMNS)),
    rate=st.sampled_from([8000, 12_000, 25_600, 48_000]),
    rpm=st.integers(900, 2400),
    resonance=st.floats(0.1, 0.4),
    designation=st.sampled_from(["6205", "6005", "6208"]),
)
def test_order_features_peak_at_faulty_part(part, rate, rpm, resonance, designation):
    bearing = parse_bearing(designation)
    samples = simulate_frame(rate, rpm, order=getattr(bearing, part), resonance=resonance)
    [features] = extract_features(samples, rate, rpm, bearing)
    others = [features[column] for name, column in LINE_COLUMNS.items() if name != part]
    assert features[LINE_COLUMNS[part]] > max(*others, orders.NOISE_LOG_SNR + 1)


@pytest.mark.parametrize("ratio", [0.96, 0.985, 1.03])
def test_order_features_estimate_speed_ratio(ratio):
    [features] = extract_features(simulate_frame(order=BEARING.outer, speed_ratio=ratio))
    assert features[orders.SPEED] == pytest.approx(ratio, abs=0.004)


def test_order_features_match_closed_form_levels():
    samples = simulate_frame(shaft=2)
    mains = np.sin(2 * np.pi * 120 * np.arange(samples.shape[1]) / 12_000, dtype=np.float32)
    [features] = extract_features(10 * (samples + mains))
    line_powers = np.square([1, 2, 0.3]) / 2  # twice the mains, and the first two shaft harmonics
    power = 1 + line_powers.sum()
    assert features[orders.LEVEL] == pytest.approx(10 * np.log10(100 * power), abs=0.2)
    line_levels = features[orders.ELECTRICAL : orders.ELECTRICAL + 3]
    assert line_levels == pytest.approx(10 * np.log10(line_powers / power), abs=1)  # for scalloping loss


def test_order_features_of_white_noise_match_closed_form():
    [features] = extract_features(np.random.default_rng(0).standard_normal((1, 100_000), np.float32))
    band_fractions = 2 * np.diff(np.geomspace(4 * 25 / 12_000, 0.4, orders.SHAPE_BAND_COUNT + 1))
    assert features[orders.SHAPE] == pytest.approx(10 * np.log10(band_fractions), abs=0.8)
    assert features[orders.KURTOSIS] == pytest.approx(0, abs=0.05)


@settings(max_examples=10)
@given(gain=st.floats(1e-4, 1e4), offset=st.floats(-5, 5))
def test_features_other_than_level_ignore_gain_and_offset(gain, offset):
    samples = simulate_frame(order=BEARING.inner)
    scaled = ((samples + offset) * gain).astype(np.float32)
    [expected], [actual] = extract_features(samples), extract_features(scaled)
    assert actual[orders.LEVEL] - expected[orders.LEVEL] == pytest.approx(20 * np.log10(gain), abs=1e-2)
    assert actual[1:] == pytest.approx(expected[1:], abs=1e-2)
    expected, actual = (compute_fingerprint(standardise_rows(x[:, :2048])) for x in (samples, scaled))
    assert actual == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("bearing", [BEARING, None])
def test_order_features_traced_match_numpy(bearing):
    frames = [simulate_frame(order=BEARING.outer), simulate_frame(seed=1), simulate_frame(seed=2)]
    samples, graph = np.concatenate(frames), Graph()
    traced = extract_features(trace_input(graph, "samples", samples[:2].shape), bearing=bearing)
    model = build_model(graph, {"features": traced}, ["features"])
    [actual] = open_session(model.SerializeToString()).run(None, {"samples": samples})
    assert actual == pytest.approx(extract_features(samples, bearing=bearing), abs=0.02)


def test_order_features_ignore_chunk_size(monkeypatch):
    samples = simulate_frame(48_000, 300, order=BEARING.outer)
    assert Framing(48_000, 300, BEARING, samples.shape[1]).pool_size > 1
    expected = extract_features(samples, 48_000, 300)
    monkeypatch.setattr(orders, "CHUNK_SAMPLES", 50_000)
    assert extract_features(samples, 48_000, 300) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("rate", "rpm", "expected"),
    [(12_000, 1500, 23_040), (51_200, 30, 4_915_200), (102_400, 30, 5_000_000), (500_000, 30, 8_000_000)],
)
def test_compute_frame_length_caps_down_to_eight_turns(rate, rpm, expected):
    assert compute_frame_length(rate, rpm) == expected


@pytest.mark.parametrize("part", ["outer", "inner"])
def test_symptoms_find_race_without_bearing(part):
    healthy = [simulate_frame(seed=seed) for seed in (1, 2, 3)]
    assert find_dominant_symptom(simulate_frame(order=getattr(BEARING, part)), healthy, bearing=None) == part


def test_symptoms_are_relative_to_baseline():
    balanced, unbalanced = ([simulate_frame(shaft=x, seed=seed) for seed in (1, 2, 3)] for x in (0.5, 2.5))
    assert find_dominant_symptom(simulate_frame(), balanced) == "none"
    assert find_dominant_symptom(simulate_frame(shaft=2.5), balanced) == "shaft"
    assert find_dominant_symptom(simulate_frame(shaft=2.5), unbalanced) == "none"
    assert find_dominant_symptom(simulate_frame(order=BEARING.outer), balanced) == "outer"
