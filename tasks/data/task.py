"""The task that the sites and the server agree on, and the data that each of them holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from tasks.data import rates
from tasks.data.rates import SlowRate
from tasks.errors import format_truncated_list
from tasks.kinematics.machine import Machine
from tasks.settings import Section
from tasks.signal.spans import Span

if TYPE_CHECKING:
    from tasks.readers import Signal

SERVER, TEST = "server", "test"
UNLABELLED = ""


class Task(Section):
    """The classes, sensors, sampling rates (Hz) and window (samples) of a run. Fields are stored keys."""

    classes: tuple[str, ...]
    sensors: tuple[str, ...]  # those at the main rate, and then the same at each slow rate
    sample_rate: float
    window: int
    rare_classes: tuple[str, ...] = ()
    healthy: str | None = None
    slow_rates: tuple[SlowRate, ...] = ()

    @property
    def main_sensors(self) -> tuple[str, ...]:
        """The sensors at the main rate."""
        return rates.select_main_rate_sensors(self.sensors, self.slow_rates)

    @property
    def rates(self) -> tuple[float, ...]:
        """The main rate and then each slow rate, in Hz."""
        return rates.list_window_rates(self.sample_rate, self.slow_rates)

    @property
    def rare_indices(self) -> list[int]:
        """The indices of the rare classes in `classes`."""
        return [self.classes.index(name) for name in self.rare_classes]

    def get_window_rate(self, recorded_rate: float) -> float:
        """Return the rate, in Hz, to which a recording at `recorded_rate` is resampled."""
        return rates.choose_window_rate(recorded_rate, self.sample_rate, self.slow_rates)

    def replace_sensors(self, main_sensors: Sequence[str]) -> Self:
        """Return a copy that has `main_sensors` at each of its rates."""
        return self.replace(sensors=rates.expand_sensor_names(main_sensors, self.slow_rates))

    def copy_windowing_from(self, other: Task) -> Self:
        """Return a copy with the rates and the window of `other`."""
        task = self.replace(sample_rate=other.sample_rate, slow_rates=other.slow_rates, window=other.window)
        return task.replace_sensors(self.main_sensors)


class RecordingHashes(Section):
    """Hashes of a site's recordings. They have equal lengths, and are concatenated for each label."""

    training: dict[str, str] = Field(default_factory=dict)
    test: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def pack(cls, items: Iterable[tuple[str, str, bool]]) -> Self:
        """Concatenate the hashes of (hash, label, is_test) items."""
        training, test = defaultdict[str, str](str), defaultdict[str, str](str)
        for hash_text, label, is_test in items:
            (test if is_test else training)[label] += hash_text
        return cls(training=training, test=test)

    def unpack(self, hash_length: int) -> Iterator[tuple[str, str, bool]]:
        """Yield the (hash, label, is_test) items, for hashes of `hash_length` characters."""
        for is_test, text_by_label in ((False, self.training), (True, self.test)):
            for label, text in text_by_label.items():
                for start in range(0, len(text), hash_length):
                    yield text[start : start + hash_length], label, is_test


class DataSummary(Section):
    """What a site tells the server about its recordings in the handshake. Fields are stored keys."""

    site: str
    windows: dict[str, int]  # training windows of each class
    distinct_windows: dict[str, float]  # the raw samples that those cover, divided by `window`
    sensors: tuple[str, ...]
    sample_rate: float
    window: int
    longest_window: int = 0  # that its recordings could fill; 0 if unknown
    named_freely: bool = False  # whether its one sensor may have another name at other sites
    has_speeds: bool = False  # if so, its symptoms are measured at the recorded rate
    has_test: bool = False  # whether it holds test recordings
    digest: str = ""  # changes with any of its recordings, labels or machines
    fingerprints: RecordingHashes = RecordingHashes()  # the stored key of `Splits.residual_hashes`
    recording_ids: RecordingHashes = RecordingHashes()
    notes: tuple[str, ...] = ()

    def matches_task(self, task: Task) -> bool:
        """Return whether it has the task's rate and window, and its spelling of classes and sensors."""
        return (
            (self.sample_rate, self.window) == (task.sample_rate, task.window)
            and set(self.windows) <= set(task.classes)
            and set(self.sensors) <= set(task.sensors)
        )


class Recording(Protocol):
    """Samples that are read a slice at a time."""

    def read(self, start: int, stop: int, channels: Sequence[int] | None = None) -> NDArray[np.float32]:
        """Return samples with shape (channel_count, stop - start)."""


@dataclass(frozen=True)
class Clip:
    """One site's span of one recording, and how many windows to draw from it."""

    name: str
    label: str
    recording: Recording
    columns: Mapping[str, int]  # sensor -> the recording's channel index
    span: Span
    window_count: int
    condition: str = ""
    snr_db: float | None = None
    machine: Machine = field(default_factory=Machine)
    original: Signal | None = None  # `recording` before resampling; frames are measured at this rate
    scoring_site: str = ""  # the site that a test recording's score counts for, if not the one that holds it


@dataclass(frozen=True)
class Splits:
    """Every clip of one site. A clip is at `sample_rate`, or else at one of the task's slow rates.

    The fields from `notes` on are passed to `DataSummary`.
    """

    sample_rate: float
    window: int
    training: list[Clip] = field(default_factory=list)  # at the server: the calibration set
    validation: list[Clip] = field(default_factory=list)
    test: list[Clip] = field(default_factory=list)
    # Healthy recordings that serve only as a baseline. A site's healthy training clips serve as one too.
    baseline: list[Clip] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    longest_window: int = 0
    named_freely: bool = False
    has_speeds: bool = False
    digest: str = ""
    residual_hashes: RecordingHashes = field(default_factory=RecordingHashes)  # only in a lab
    recording_ids: RecordingHashes = field(default_factory=RecordingHashes)  # only of a user's files


class Source(Protocol):
    """Where recordings come from: a scenario, or a user's files."""

    name: str
    simulated: bool
    drops_a_test_sensor: bool
    has_test: bool  # if not, each site holds out the end of its recordings

    def list_sites(self) -> list[str]:
        """Return the names of the sites that train, without `SERVER`."""

    def fetch(self) -> None:
        """Ensure that every file exists, downloading a public data set if necessary."""

    def get_splits(self, site: str, task: Task | None) -> Splits:
        """Return a site's clips, with no validation. Without `task`, they keep its rate and spellings."""

    def negotiate_task(self, summaries: Sequence[DataSummary]) -> Task:
        """Return the task for the summaries of the sites and the server."""


def describe_digest_changes(previous: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Return a phrase each for the changed, removed and added sites. The arguments map sites to digests."""
    changed_sites = [site for site, digest in current.items() if previous.get(site, digest) != digest]
    changes = {
        "the recordings, labels or machines of {} have changed": changed_sites,
        "{} is gone": [site for site in previous if site not in current],
        "{} is new": [site for site in current if site not in previous],
    }
    return [phrase.format(format_truncated_list(sites, 5)) for phrase, sites in changes.items() if sites]
