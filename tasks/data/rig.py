"""Simulated induction motors, each with an accelerometer and a microphone.

Shaft harmonics, supply hum and bearing impacts pass through fixed structural resonances. Faults differ
in where the energy goes and how it repeats, and every slice has a random speed error, severity and noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from tasks.kinematics.machine import Bearing, Machine, parse_bearing
from tasks.randomness import create_rng

SAMPLE_RATE = 25_600
type Samples = NDArray[np.float64]
type Modes = tuple[tuple[float, float, float], ...]

SLIP = 0.04
# (Hz, damping ratio, gain) of the modes that each kind of force excites.
FRAME_MODES = ((310, 0.08, 1.0), (1150, 0.05, 0.8), (2700, 0.04, 0.7), (4300, 0.04, 0.6), (7600, 0.05, 0.4))
OUTER_RACE_MODES = ((2700, 0.04, 1.0), (4300, 0.04, 0.6))
INNER_RACE_MODES = ((2700, 0.04, 0.6), (4300, 0.04, 0.8), (7600, 0.05, 0.5))
ROOM_MODES = ((180, 0.3, 0.6), (900, 0.2, 1.0), (3100, 0.15, 0.9))


@dataclass(frozen=True)
class MachineDesign:
    """The parameters that distinguish one simulated machine from another."""

    shaft_hz: float
    bearing: Bearing = Bearing(3.585, 5.415, 4.714, 0.398)  # noqa: RUF009  (a 6205; it is frozen)
    rotor_bars: int = 34
    stiffness: float = 1  # scales the frequency of every resonance

    def to_machine(self, name: str) -> Machine:
        """Return the speed and bearing as a user would state them."""
        return Machine(name, 60 * self.shaft_hz, self.bearing)


DESIGNS = {
    "pump": MachineDesign(25),
    "fan": MachineDesign(30, parse_bearing("6005"), 52, 0.62),
    "conveyor": MachineDesign(20, parse_bearing("6308"), 58, 1.37),
}


def get_machine_design(condition: str) -> MachineDesign:
    """Return a machine by its name, or the first one at a speed such as `20Hz`."""
    return DESIGNS.get(condition) or MachineDesign(float(condition.removesuffix("Hz")))


@lru_cache(maxsize=32)
def _compute_frequency_response(length: int, modes: Modes) -> NDArray[np.complex128]:
    frequency = np.fft.rfftfreq(length, 1 / SAMPLE_RATE)
    responses = [
        gain * 2j * damping * frequency / hz / (1 - (frequency / hz) ** 2 + 2j * damping * frequency / hz)
        for hz, damping, gain in modes
    ]
    return np.sum(responses, 0)


def _excite_modes(force: Samples, modes: Modes, stiffness: float = 1) -> Samples:
    """Return the response of damped modes to a force, at unit power."""
    modes = tuple((hz * stiffness, damping, gain) for hz, damping, gain in modes)
    response = np.fft.irfft(np.fft.rfft(force) * _compute_frequency_response(len(force), modes), len(force))
    return response / (np.sqrt(response @ response / len(response)) + 1e-12)


@dataclass(frozen=True)
class SimulatedRecording:
    """An unbounded recording at `SAMPLE_RATE`. Each slice is independent, and seeded by its bounds."""

    fault: str
    design: MachineDesign | float  # a number is the first machine's shaft speed in Hz
    severity: float = 1

    def read(self, start: int, stop: int, channels: Sequence[int] | None = None) -> NDArray[np.float32]:
        """Return samples with shape (channel_count, stop - start). Channel 0 is vibration, and 1 is sound."""
        design = self.design if isinstance(self.design, MachineDesign) else MachineDesign(self.design)
        excite, bars = partial(_excite_modes, stiffness=design.stiffness), design.rotor_bars
        rng = create_rng("rig", self.fault, design.shaft_hz, start, stop)
        length = -(-(stop - start) // 1024) * 1024  # keeps the transforms fast
        turns = np.arange(length) / SAMPLE_RATE * design.shaft_hz * rng.normal(1, 0.01)

        def make_tone(order: float) -> Samples:
            cycles = order * turns + rng.random()  # the integer part is dropped, for float32's fast sine
            return np.sin((2 * np.pi * (cycles - np.rint(cycles))).astype(np.float32))

        def make_impacts(order: float) -> Samples:
            # Rolling elements slip, so impacts are not quite periodic.
            spacing = rng.normal(1, 0.015, int(turns[-1] * order) + 2).cumsum() - rng.random()
            indices = np.searchsorted(turns, spacing / order)
            force = np.zeros(length + 1)
            force[indices] = rng.lognormal(0, 0.25, len(indices))
            return force[:-1]

        severity = rng.uniform(0.85, 1.15) * self.severity
        supply = 1 / (1 - SLIP)  # two poles: the supply runs just ahead of the shaft
        vibration = (
            0.5 * make_tone(1) + 0.2 * make_tone(2) + 0.25 * make_tone(2 * supply) + 0.25 * make_tone(bars)
        )
        vibration += excite(rng.standard_normal(length), FRAME_MODES)
        match self.fault:
            case "outer-race":
                vibration += 0.7 * severity * excite(make_impacts(design.bearing.outer), OUTER_RACE_MODES)
            case "inner-race":  # the defect passes through the load zone once a turn
                force = make_impacts(design.bearing.inner) * (1 + 0.7 * make_tone(1))
                vibration += 0.7 * severity * excite(force, INNER_RACE_MODES)
            case "misalignment":
                vibration += severity * (0.6 * make_tone(2) + 0.45 * make_tone(3) + 0.3 * make_tone(4))
            case "voltage-unbalance":  # the negative-sequence field pulls at twice the supply frequency
                vibration += severity * make_tone(2 * supply) * (0.8 + 0.5 * make_tone(bars))
            case "broken-rotor-bar":  # an uneven cage throws sidebands around the bar-pass harmonics
                uneven = 1 + 0.8 * make_tone(2 * SLIP * supply) + 0.8 * make_tone(1)
                vibration += severity * uneven * (0.3 * make_tone(bars) + 0.25 * make_tone(2 * bars))
        sensors = [vibration + 0.25 * rng.standard_normal(length)]
        if channels is None or any(channels):
            fan = 0.3 * make_tone(7) + 0.35 * rng.standard_normal(length)
            sensors.append(_excite_modes(vibration, ROOM_MODES) + fan)
        return np.array([sensors[index][: stop - start] for index in channels or (0, 1)], np.float32)
