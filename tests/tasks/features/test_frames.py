"""Where frames lie in a clip, and which clips make its baseline."""

import pytest

from tasks.data.rig import DESIGNS, SAMPLE_RATE, SimulatedRecording
from tasks.data.task import Clip
from tasks.features.frames import OrderFeatureExtractor
from tasks.kinematics.machine import Machine
from tasks.signal.spans import Span

RECORDING = SimulatedRecording("healthy", DESIGNS["pump"])


def build_clip(*intervals, name="pump", rpm=3000):
    """At the default `rpm`, a frame is one second. `intervals` are in seconds."""
    span = Span(tuple((round(start * SAMPLE_RATE), round(stop * SAMPLE_RATE)) for start, stop in intervals))
    return Clip("clip", "healthy", RECORDING, {"v": 0}, span, 0, machine=Machine(name, rpm))


@pytest.mark.parametrize(("max_count", "expected"), [(None, [0, 0.9, 1.8, 5, 6]), (3, [0, 1.8, 6]), (1, [0])])
def test_plan_frames_covers_intervals_and_skips_short_ones(max_count, expected):
    clip = build_clip((0, 2.8), (3, 3.5), (5, 7))
    layout = OrderFeatureExtractor(["v"], SAMPLE_RATE, []).plan_frames(clip, max_count)
    assert [start / SAMPLE_RATE for start in layout.starts] == expected


@pytest.mark.parametrize(("rpm", "expected"), [(1500, [1480, 1530]), (1760, [1800]), (1000, [])])
def test_select_baseline_clips_takes_same_machine_at_nearest_speed(rpm, expected):
    clips = [build_clip((0, 1), rpm=speed) for speed in (1480, 1530, 1800)]
    extractor = OrderFeatureExtractor(["v"], SAMPLE_RATE, [*clips, build_clip((0, 1), name="fan", rpm=rpm)])
    assert [clip.machine.rpm for clip in extractor.select_baseline_clips(Machine("pump", rpm))] == expected


def test_compute_baseline_omits_excluded_clip():
    clip = build_clip((0, 1))
    extractor = OrderFeatureExtractor(["v"], SAMPLE_RATE, [clip])
    assert extractor.compute_baseline(clip, excluded_clip=clip) is None
    assert extractor.compute_baseline(clip).mean == pytest.approx(extractor.extract_frames(clip).values[0])
