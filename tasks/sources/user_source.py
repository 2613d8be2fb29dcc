"""Splits a user's recordings into each site's training, test and baseline clips."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import replace
from statistics import median_high
from typing import Self

from tasks import DEFAULT_WINDOW
from tasks.data.duplicates.residual_hashes import compute_residual_hashes
from tasks.data.holdout import compute_max_window, split_baseline, split_holdout
from tasks.data.labels import find_class, find_healthy_class, get_class_key
from tasks.data.rates import add_rate_suffix, find_slow_rate
from tasks.data.recording_ids import compute_content_hash, compute_recording_id
from tasks.data.schema_negotiation import negotiate_task_schema
from tasks.data.task import SERVER, TEST, UNLABELLED, Clip, DataSummary, RecordingHashes, Source, Splits, Task
from tasks.data.windows import MAX_SAMPLES_PER_SITE
from tasks.errors import FedslimError
from tasks.kinematics.machine import MAX_RPM, MIN_RPM
from tasks.manifests.conditions import select_entries
from tasks.manifests.manifest import Entry
from tasks.readers.names import normalize_name, split_unit
from tasks.settings import DataSettings
from tasks.signal.resampling import resample_signal
from tasks.sources.sensor_names import resolve_sensor_names
from tasks.sources.site_files import SiteFiles, require_every_label

WINDOW_OVERLAP = 4  # a window begins, on average, every quarter of its length
CALIBRATION_WINDOWS = 100
MAX_NOTES = 20


class UserSource(SiteFiles, Source):
    """A user's recordings. `has_test` declares a test set that `entries` don't show, as at a lab's site."""

    simulated = False
    drops_a_test_sensor = False

    def __init__(
        self, name: str, entries: Sequence[Entry], settings: DataSettings, has_test: bool = False
    ) -> None:
        self.name, self.settings = name, settings
        self.has_test = has_test or bool(settings.unseen) or any(entry.site == TEST for entry in entries)
        super().__init__(self._select_entries(entries), settings)
        self._splits: dict[tuple[str, Task | None, bool], Splits] = {}
        self._excluded_hashes: Collection[str] = ()

    def exclude_recordings(self, content_hashes: Collection[str]) -> Self:
        """Return a view in which these recordings serve only as baselines, if they are healthy."""
        view = copy(self)
        view._splits, view._excluded_hashes = {}, content_hashes
        return view

    def require_no_leaks(self) -> None:
        """Read every recording, and raise FedslimError if duplicates would invalidate the scores."""
        duplicates = self.find_duplicates(self.list_recordings(), self.has_test)
        if leaks := [message for message, is_leak in duplicates if is_leak]:
            raise FedslimError("\n".join(leaks[:10]))

    def negotiate_task(self, summaries: Sequence[DataSummary]) -> Task:
        return negotiate_task_schema(summaries, self.settings)

    def get_splits(self, site: str, task: Task | None) -> Splits:
        if (key := (site, task, self.has_test)) not in self._splits:
            self._splits[key] = self._build_splits(site, task)
        return self._splits[key]

    def _select_entries(self, entries: Sequence[Entry]) -> list[Entry]:
        return select_entries(entries, self.settings)

    def _build_splits(self, site: str, task: Task | None) -> Splits:
        entries, notes = self._select_usable(site)
        site_rate = self._choose_site_rate(entries)
        rate = task.sample_rate if task else site_rate
        slow_rate = find_slow_rate(site_rate, task.slow_rates) if task else None
        if entries and (slow_rate or abs(site_rate / rate - 1) > 0.01):
            suffix = " They are kept apart from the faster sites' windows." if slow_rate else ""
            notes.append(
                f"It records at {site_rate:g} Hz, and its windows are at {slow_rate or rate:g} Hz.{suffix}"
            )
        clips, extra_baseline = self._build_clips(site, entries, rate, task)
        entries = [entry for entry, _ in clips]
        training, test = _separate_held_out(clips)
        max_window = compute_max_window([] if site == SERVER else training, test)
        window = task.window if task else self.settings.window or min(max_window, DEFAULT_WINDOW)
        if window == max_window < DEFAULT_WINDOW and not self.settings.window:
            notes.append(f"Its shortest class limits every site's window to {window} samples.")
        training, test = _separate_held_out(_drop_short_clips(site, clips, window, notes))
        if site != SERVER and not self.has_test:
            training, test = split_holdout(training, window)
        if site != SERVER and self.settings.split == "development":
            training, test = split_holdout(training, window)
        baseline, test = _split_baselines(training, test, task)
        max_count = CALIBRATION_WINDOWS if site == SERVER else self.settings.max_windows
        splits = Splits(
            rate,
            window,
            training=_assign_window_counts(training, max_count, window),
            test=_assign_window_counts(test, self.settings.max_windows, window),
            baseline=baseline + [clip for clip in extra_baseline if clip.span.count_windows(window)],
            notes=_truncate_notes(notes),
            named_freely=all(entry.machine.rpm or len(entry.channels) == 1 for entry in entries),
            longest_window=max_window,
            has_speeds=all(clip.machine.rpm for _, clip in clips),
            digest=self._get_digest(site),
        )
        return splits if task else self._add_hashes(splits, entries)  # only the handshake carries hashes

    def _add_hashes(self, splits: Splits, entries: list[Entry]) -> Splits:
        live_recordings, recording_ids = [], []
        for entry in entries:
            signal, first_sample = self.get_signal(entry), entry.rows[0] if entry.rows else 0
            if self.settings.lab_sites:
                live_signal = signal.select_channels(self.get_live_span(entry)[1])
                live_recordings.append((live_signal, entry.label, entry.held_out))
            if self.settings.data:
                recording_id = compute_recording_id(signal, entry.path, first_sample)
                recording_ids.append((recording_id, entry.label, entry.held_out))
        hashes = compute_residual_hashes(live_recordings)
        return replace(splits, residual_hashes=hashes, recording_ids=RecordingHashes.pack(recording_ids))

    def _choose_site_rate(self, entries: list[Entry]) -> float:
        """Return the rate of the site's slowest class, whose narrower band would otherwise reveal it.

        Where speeds are known, symptoms tell the faults apart in any band, so the median rate serves.
        """
        has_speeds = all(entry.machine.rpm or self.get_signal(entry).rpm for entry in entries)
        rates_by_class = defaultdict(list)
        for entry in entries:
            key = "" if has_speeds else get_class_key(entry.label)
            rates_by_class[key].append(self.get_signal(entry).sample_rate or 0)
        return min(map(median_high, rates_by_class.values()), default=0)

    def _build_clips(
        self, site: str, entries: list[Entry], rate: float, task: Task | None
    ) -> tuple[list[tuple[Entry, Clip]], list[Clip]]:
        """Return a clip for each entry that is not excluded, and the healthy clips among the excluded."""
        sensors = resolve_sensor_names(site, {entry: self.get_signal(entry).channels for entry in entries})
        clips, excluded_healthy_clips, excluded = [], [], self._excluded_hashes
        for entry in entries:
            clip = self._build_clip(entry, sensors[entry], rate, task)
            if not excluded or compute_content_hash(self.get_signal(entry)) not in excluded:
                clips.append((entry, clip))
            elif task and clip.label == task.healthy and not entry.held_out:
                excluded_healthy_clips.append(clip)
        return clips, excluded_healthy_clips

    def _build_clip(self, entry: Entry, sensors: Sequence[str], rate: float, task: Task | None) -> Clip:
        original, (span, live_channels, _) = self.get_signal(entry), self.get_live_span(entry)
        slow_rate = find_slow_rate(original.sample_rate or 0, task.slow_rates) if task else None
        signal = resample_signal(original, slow_rate or rate)
        label, columns = entry.label, {sensors[index]: index for index in live_channels}
        if task:
            label, columns = _map_to_task(task, entry, columns, len(sensors))
        file_rpm = original.rpm if MIN_RPM <= (original.rpm or 0) <= MAX_RPM else None
        machine = replace(entry.machine, rpm=entry.machine.rpm or file_rpm)
        return Clip(
            name=str(entry.path),
            label=label,
            recording=signal,
            columns={add_rate_suffix(name, slow_rate): index for name, index in columns.items()},
            span=span.scale_rate(signal.length / original.length).slice_fraction(*entry.share),
            window_count=0,
            condition=entry.condition,
            machine=machine if self.settings.bearings else replace(machine, bearing=None),
            original=original,
            scoring_site=machine.name if entry.site == TEST else "",
        )


def _map_to_task(
    task: Task, entry: Entry, columns: dict[str, int], channel_count: int
) -> tuple[str, dict[str, int]]:
    """Return a recording's label and its `columns`, as the task spells them."""
    sensors = task.main_sensors
    spellings = {normalize_name(split_unit(name)[0]): name for name in sensors}  # format 1 kept the unit
    spellings |= {normalize_name(name): name for name in sensors}
    if len(sensors) == 1 == channel_count:
        spellings = dict.fromkeys(map(normalize_name, columns), sensors[0])
    label = find_class(entry.label, (*task.classes, UNLABELLED), task.healthy)
    unknown_names = [name for name in columns if normalize_name(name) not in spellings]
    if unknown_names or label is None:
        raise FedslimError(
            f"{entry.path.name} has '{(*unknown_names, entry.label)[0]}', which this run lacks."
        )
    return label, {spellings[normalize_name(name)]: index for name, index in columns.items()}


def _separate_held_out(clips: list[tuple[Entry, Clip]]) -> tuple[list[Clip], list[Clip]]:
    """Return the training clips and the test clips."""
    training = [clip for entry, clip in clips if not entry.held_out]
    return training, [clip for entry, clip in clips if entry.held_out]


def _drop_short_clips(
    site: str, clips: list[tuple[Entry, Clip]], window: int, notes: list[str]
) -> list[tuple[Entry, Clip]]:
    """Keep the intervals that hold a window, and append to `notes` the clips that have none."""
    usable_clips = []
    for entry, clip in clips:
        if clip.span.count_windows(window):
            usable_clips.append((entry, replace(clip, span=clip.span.drop_short_intervals(window))))
        else:
            notes.append(f"{entry.short_name} is left out: it is too short for a window.")
    usable_entries = [entry for entry, _ in usable_clips]
    if site != SERVER and all(entry.held_out for entry in usable_entries):
        raise FedslimError(
            f"No recording of {site} holds a training window of {window} samples: they are flat or too "
            "short. `fedslim data check` lists each file."
        )
    # A calibration set may lose a label.
    required_entries = [entry for entry, _ in clips if site != SERVER or entry.held_out]
    require_every_label(site, required_entries, usable_entries, f"too short for a window of {window}")
    return usable_clips


def _split_baselines(
    training: list[Clip], test: list[Clip], task: Task | None
) -> tuple[list[Clip], list[Clip]]:
    """Return baseline and test clips. A machine and speed with no healthy training clip gets a baseline."""
    healthy = task.healthy if task else find_healthy_class({clip.label for clip in test}, None)
    trained_machines = {clip.machine for clip in training if clip.label == healthy}

    def is_baseline_candidate(clip: Clip) -> bool:
        return clip.label == healthy and bool(clip.machine.rpm) and clip.machine not in trained_machines

    baseline, remainder = split_baseline(list(filter(is_baseline_candidate, test)))
    return baseline, [clip for clip in test if not is_baseline_candidate(clip)] + remainder


def _truncate_notes(notes: list[str]) -> tuple[str, ...]:
    """Return at most `MAX_NOTES` distinct notes and a count of the rest, with omitted files first."""
    notes = sorted(dict.fromkeys(notes), key=lambda note: "left out" not in note.lower())
    if len(notes) > MAX_NOTES:
        notes[MAX_NOTES:] = [f"`fedslim data check` has {len(notes) - MAX_NOTES:,} more notes."]
    return tuple(notes)


def _assign_window_counts(clips: list[Clip], max_count: int, window: int) -> list[Clip]:
    """Give each clip windows in proportion to its length, up to `max_count` for its class."""
    clips = [clip for clip in clips if clip.span.count_windows(window)]
    requested_counts = [1 + (len(clip.span) - window) * WINDOW_OVERLAP // window for clip in clips]
    class_totals = Counter[str]()
    for clip, count in zip(clips, requested_counts, strict=True):
        class_totals[clip.label] += count
    sensor_count = len({sensor for clip in clips for sensor in clip.columns})
    max_count = min(max_count, MAX_SAMPLES_PER_SITE // 4 // max(window * sensor_count * len(class_totals), 1))
    return [
        replace(clip, window_count=max(1, min(count, count * max_count // class_totals[clip.label])))
        for clip, count in zip(clips, requested_counts, strict=True)
    ]
