"""Simulated sites with different machines, for the tests of the diagnosis."""

import soundfile

import fedslim
from tasks.data.rig import DESIGNS, SAMPLE_RATE, SimulatedRecording

SITE_FAULTS = {
    "pump": ("healthy", "outer-race", "inner-race"),
    "fan": ("healthy", "outer-race", "misalignment"),
    "conveyor": ("healthy", "outer-race"),
}


def simulate_recording(fault, design, index=0, seconds=4):
    start = index * 10 * SAMPLE_RATE
    return SimulatedRecording(fault, design).read(start, start + seconds * SAMPLE_RATE, [0])[0]


def write_sites(directory, *, has_speeds=True, site_faults=SITE_FAULTS, labels=None):
    """Writes two recordings of each site's faults. `labels` overrides the label of a (site, fault)."""
    for site, faults in site_faults.items():
        design = DESIGNS[site]
        for fault in faults:
            class_directory = directory / site / (labels or {}).get((site, fault), fault)
            class_directory.mkdir(parents=True)
            for index in range(2):
                samples = simulate_recording(fault, design, index)
                soundfile.write(class_directory / f"{index}.wav", samples, SAMPLE_RATE, "FLOAT")
        if has_speeds:
            machine = f'rpm = {60 * design.shaft_hz}\nbearing = "{design.bearing}"\n'
            (directory / site / "machine.toml").write_text(machine)
    return directory


def train_on_sites(directory, **settings):
    output_directory = directory.with_name("run")
    return fedslim.run(data=directory, engine="inprocess", out=output_directory, report=False, **settings)
