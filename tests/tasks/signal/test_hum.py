import numpy as np
import pytest

from tasks.signal.hum import detect_hum


@pytest.mark.parametrize("rate", [2000, 12_000, 25_600, 48_828.125])
def test_detect_hum_tells_mains_from_machines(rate):
    seconds = np.arange(int(2 * rate)) / rate
    noise = np.random.default_rng(0).normal(size=len(seconds))
    ringing = np.convolve(noise, np.exp(-np.arange(40) / 8) * np.sin(np.pi / 2 * np.arange(40)), "same")

    def generate_tone(frequency):
        return np.sin(2 * np.pi * frequency * seconds)

    hum = [
        generate_tone(50),
        generate_tone(60) + 5,
        generate_tone(49.9) + 0.3 * generate_tone(149.7),
        generate_tone(100),
        generate_tone(50) + 0.25 * noise,
        sum(generate_tone(60 * harmonic) / harmonic for harmonic in (1, 3, 5)),
    ]
    machines = [
        generate_tone(49.2),  # a two-pole motor
        generate_tone(49.2) + 0.2 * noise,
        generate_tone(30),
        generate_tone(25) + 2 * generate_tone(50),
        generate_tone(0.3) + 0.1 * noise,
        generate_tone(50) + 0.25 * ringing / ringing.std(),
        noise,
    ]
    signals = np.array(hum + machines, np.float32)
    assert detect_hum(signals, len(seconds), rate)[:, 0].tolist() == [True] * len(hum) + [False] * len(
        machines
    )
    assert not detect_hum(signals[:, : int(rate / 55)], int(rate / 55), rate).any()
