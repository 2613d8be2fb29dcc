"""Runs the steps that precede training, and reports every problem where a run would stop at the first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from tasks import DEFAULT_WINDOW
from tasks.data.labels import find_class, get_class_key
from tasks.data.schema_negotiation import describe_classes, find_class_problems, negotiate_task_locally
from tasks.data.task import SERVER, TEST, Task
from tasks.data.windows import MIN_DISTINCT_WINDOWS, split_validation, summarise_splits
from tasks.errors import FedslimError
from tasks.manifests.directories import describe_skipped_files, scan_directory
from tasks.manifests.manifest import Entry, choose_spellings, open_entry, require_rate, validate_manifest
from tasks.manifests.manifest_csv import is_manifest
from tasks.readers import Signal, read_signal
from tasks.settings import MIN_WINDOW, DataSettings
from tasks.sources.selection import require_training_site
from tasks.sources.site_files import TOO_SLOW
from tasks.sources.user_source import UserSource
from tasks.validation.signal_quality import describe_clipping, describe_flat_segments, explain_missing_window


@dataclass(frozen=True)
class CheckedRecording:
    """A recording that could be read."""

    entry: Entry  # with no site and no label for a standalone file
    signal: Signal
    window_count: int  # without overlap, at the rate that a run would use


@dataclass
class CheckReport:
    """The result of `check_data`. The data passes if `problems` is empty."""

    recordings: list[CheckedRecording] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    window: int = DEFAULT_WINDOW

    def count_windows_by_site_and_class(self) -> Counter[tuple[str, str]]:
        """Return the number of non-overlapping windows for each (site, label)."""
        counts: Counter[tuple[str, str]] = Counter()
        for recording in self.recordings:
            if recording.entry.site:
                counts[recording.entry.site, recording.entry.label] += recording.window_count
        return counts

    @contextmanager
    def catch_problem(self) -> Iterator[None]:
        """Suppress a FedslimError, and append its message to `problems`."""
        try:
            yield
        except FedslimError as error:
            self.problems.append(str(error))


class _ReportingSource(UserSource):
    """A run's source that reports a file's notes and errors, and continues with the next file."""

    def __init__(self, entries: list[Entry], settings: DataSettings, report: CheckReport) -> None:
        super().__init__("", entries, settings)
        self.report = report

    def _open_entry(self, entry: Entry) -> Signal:
        signal = open_entry(entry, self.settings.sample_rate, is_rate_required=False)
        self.report.notes += [f"{entry.path}: {note}" for note in signal.notes]
        if entry.site:
            with self.report.catch_problem():
                require_rate(signal)
        elif not signal.sample_rate:
            note = "It does not state its sampling rate, so training and diagnosis must be given one."
            self.report.notes.append(f"{entry.path}: {note}")
        return replace(signal, notes=())

    def _split_file(self, entry: Entry) -> tuple[list[tuple[Entry, Signal]], list[str]]:
        with self.report.catch_problem():
            if not entry.site:  # a standalone file needs no label
                return [(entry, self.get_signal(entry))], []
            parts, notes = super()._split_file(entry)
            self.report.notes += [f"{entry.path}: {note}" for note in notes]
            return parts, []
        return [], []


def check_data(
    paths: Sequence[Path],
    window: int | None = None,
    default_rate: float | None = None,
    channels: Sequence[str] = (),
) -> CheckReport:
    """Check any mix of recordings, manifests and directories.

    `window` is in samples, and defaults to a run's choice. `default_rate`, in Hz, is for files that state
    none. `channels` are read from every recording for which no manifest names any.
    """
    report, standalone_paths = CheckReport(window=window or DEFAULT_WINDOW), list[Path]()
    settings = DataSettings().replace(window=window, sample_rate=default_rate)
    for path in paths:
        with report.catch_problem():
            contents = scan_directory(path) if path.is_dir() else None
            if _has_site_layout(path, contents.recordings) if contents else is_manifest(path):
                report.notes += describe_skipped_files(path, is_site=False) if contents else []
                _check_dataset(path, settings, tuple(channels), report)
            elif contents:
                standalone_paths += contents.recordings
                report.notes += [f"{path}: {note}" for note in contents.describe_skipped(path)]
                report.problems += [] if contents.recordings else [f"{path}: it holds no recordings."]
            else:
                standalone_paths.append(path)
    entries = [Entry(path, "", "", channels=tuple(channels)) for path in standalone_paths]
    source = _ReportingSource(entries, settings, report)
    _check_recordings(source, None, window or DEFAULT_WINDOW, window or DEFAULT_WINDOW)
    report.problems, report.notes = list(dict.fromkeys(report.problems)), list(dict.fromkeys(report.notes))
    return report


def _has_site_layout(directory: Path, recordings: list[Path]) -> bool:
    """Return whether `directory` is laid out as SITE/LABEL/files, or as SITE/tables with a label column."""
    nested_paths = [path for path in recordings if path.parent != directory]
    if any(path.parent.parent != directory for path in nested_paths):
        return True
    try:
        return any(read_signal(path).labels for path in nested_paths[:1] + nested_paths[1:][-1:])
    except FedslimError:  # it is reported when the file is checked
        return False


def _check_dataset(
    path: Path, settings: DataSettings, channels: tuple[str, ...], report: CheckReport
) -> None:
    """Check the manifest or directory of sites at `path`."""
    previous_count, (entries, problems) = len(report.problems), validate_manifest(path)
    report.problems += problems
    if channels and not all(entry.channels for entry in entries):
        entries = [replace(entry, channels=entry.channels or channels) for entry in entries]
        names = ", ".join(channels)
        report.notes.append(f"{path}: to train on {names}, name them in a manifest's `channels` column.")
    source, task = _ReportingSource(entries, settings, report), None
    report.notes += source.stopped_notes
    recordings = source.list_recordings()
    if labelled_entries := [entry for entry in (*source.entries, *recordings) if entry.label]:
        classes = choose_spellings((entry.label for entry in labelled_entries), get_class_key)
        trained = {classes[get_class_key(entry.label)] for entry in labelled_entries if not entry.held_out}
        problems = find_class_problems(classes.values(), trained)
        report.problems += [f"{path}: {problem}" for problem in problems]
        with report.catch_problem():
            require_training_site(source, str(path))
    if len(report.problems) == previous_count:  # otherwise the run's error would repeat one of those
        with report.catch_problem():
            task = _prepare_training(path, source)
            report.window = task.window
    # Until a run's window is known, a file is too short only if no window at all would fit.
    _check_recordings(source, task, report.window, None if task else settings.window or MIN_WINDOW)
    rates = sorted(filter(None, (source.get_signal(entry).sample_rate for entry in recordings)))
    if rates and rates[-1] > 1.001 * rates[0]:
        report.notes.append(
            f"{path}: rates from {rates[0]:g} to {rates[-1]:g} Hz. "
            "Symptoms are measured at each recording's own."
        )


def _prepare_training(path: Path, source: _ReportingSource) -> Task:
    """Negotiate the task and split every site's recordings, as a run does. Raise what a run would raise."""
    task = negotiate_task_locally(source, DataSettings.from_mapping({"window": source.settings.window}))
    notes, learnable_classes, tested_classes = [], set[str](), set[str]()
    for site in (*source.list_sites(), SERVER):
        splits = source.get_splits(site, task)
        notes += [f"{site}: {note}" for note in splits.notes if TOO_SLOW in note]
        tested_classes.update(clip.label for clip in splits.test)
        splits = splits if site == SERVER else split_validation(splits)
        counts = summarise_splits(site, splits, 0).distinct_windows
        learnable_classes.update(label for label in counts if counts[label] >= MIN_DISTINCT_WINDOWS)
    if names := ", ".join(label for label in task.classes if label not in learnable_classes):
        raise FedslimError(
            f"{path}: no site has enough of {names} to learn from. That takes {MIN_DISTINCT_WINDOWS} "
            f"windows of {task.window} samples, besides those that are held out."
        )
    notes += describe_classes(task, (entry.label for entry in source.list_recordings()))
    if names := ", ".join(sorted(set(task.classes) - tested_classes)):
        notes.append(f"{path}: no test recording has {names}, so that gets no score.")
    source.report.notes += notes
    return task


def _check_recordings(
    source: _ReportingSource, task: Task | None, window: int, min_window: int | None
) -> None:
    """Count each recording's windows, and report what is dead, too short, clipped or duplicated.

    A recording is too short below `min_window` samples, or by default below `window` at the task's rate.
    """
    row_indices = {(entry.path, entry.origin): index for index, entry in enumerate(source.entries)}
    entries = sorted(source.list_recordings(), key=lambda entry: row_indices[entry.path, entry.origin])
    report = source.report
    classes = choose_spellings((entry.label for entry in entries), get_class_key)
    for entry in entries:
        signal, (span, live_channels, notes) = source.get_signal(entry), source.get_live_span(entry)
        label, rate, recorded_window = classes[get_class_key(entry.label)], signal.sample_rate, window
        if task and rate:
            label = find_class(label, task.classes, task.healthy) or label
            recorded_window = max(round(window * rate / task.get_window_rate(rate)), 1)
        problems, notes = list(describe_clipping(signal, live_channels)), list(notes)
        if span.count_windows(required_length := min_window or recorded_window):
            notes += describe_flat_segments(signal, live_channels)
        else:  # A short part of a long table is expected, and the run says if a label is left with none.
            (notes if entry.rows else problems).append(explain_missing_window(signal, required_length))
        report.notes += [f"{entry.name}: {note}" for note in notes if live_channels]
        report.problems += [f"{entry.name}: {problem}" for problem in problems]
        listed_entry = replace(entry, label=label, site=TEST if entry.held_out else entry.site)
        report.recordings.append(CheckedRecording(listed_entry, signal, span.count_windows(recorded_window)))
    has_test = source.has_test or not any(entry.site for entry in entries)
    report.problems += [message for message, _ in source.find_duplicates(entries, has_test)]
