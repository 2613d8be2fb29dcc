"""Opens each site's files once, and finds the usable recordings in them, for a run and for `data check`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median_high

from tasks import DEFAULT_WINDOW
from tasks.data.duplicates.leaks import RecordingUse, describe_leak
from tasks.data.duplicates.sample_search import find_duplicate_pairs
from tasks.data.labels import get_class_key, get_spelling_key
from tasks.data.task import SERVER, TEST, UNLABELLED
from tasks.errors import FedslimError, format_truncated_list
from tasks.files import compute_digest
from tasks.manifests.directories import describe_skipped_files
from tasks.manifests.long_tables import split_long_table
from tasks.manifests.manifest import Entry, choose_spellings, open_entry
from tasks.readers import Signal
from tasks.settings import MIN_WINDOW, DataSettings
from tasks.signal.dead_sensors import find_live_span
from tasks.signal.spans import Span

TOO_SLOW = "it is shorter than a window, and far slower than the site's other recordings"


class SiteFiles:
    """The files of `entries`, by site, without those of stopped machines. `SERVER` includes the test set."""

    def __init__(self, entries: list[Entry], settings: DataSettings) -> None:
        self.settings = settings
        self.entries = [entry for entry in entries if entry.machine.rpm != 0]
        names = format_truncated_list([entry.short_name for entry in entries if entry.machine.rpm == 0], 8)
        self.stopped_notes = [f"Left out, as the machine is stopped (rpm 0): {names}."] if names else []
        self._entries_by_site = defaultdict[str, list[Entry]](list)
        for entry in self.entries:
            self._entries_by_site[SERVER if entry.site == TEST else entry.site].append(entry)
        self._sites = sorted(self._entries_by_site.keys() - {SERVER})
        self._signals: dict[Entry, Signal] = {}
        self._recordings: dict[str, tuple[list[Entry], list[str]]] = {}
        self._live_spans: dict[Signal, tuple[Span, list[int], list[str]]] = {}
        self._digests: dict[str, str] = {}

    def list_sites(self) -> list[str]:
        """Return the names of the sites that train, in alphabetical order."""
        return list(self._sites)

    def fetch(self) -> None:
        """Raise FedslimError if a file is missing."""
        if missing := [str(entry.path) for entry in self.entries if not entry.path.is_file()]:
            raise FedslimError(f"These recordings are missing: {', '.join(missing[:10])}.")

    def get_signal(self, entry: Entry) -> Signal:
        """Return the signal of one of `entries`, or of a recording from `get_recordings`."""
        if entry not in self._signals:
            self._signals[entry] = self._open_entry(entry)
        return self._signals[entry]

    def get_live_span(self, entry: Entry) -> tuple[Span, list[int], list[str]]:
        """Return the cached result of `find_live_span`: the span, the live channels' indices and notes."""
        if (signal := self.get_signal(entry)) not in self._live_spans:
            self._live_spans[signal] = find_live_span(signal)
        return self._live_spans[signal]

    def get_recordings(self, site: str) -> tuple[list[Entry], list[str]]:
        """Open a site's files. Return their recordings, of which a long table has several, and notes."""
        if site not in self._recordings:
            parts, names_by_note = [], defaultdict[str, list[str]](list)
            for entry in self._entries_by_site[site]:
                file_parts, file_notes = self._split_file(entry)
                parts += file_parts
                for note in file_notes:
                    names_by_note[note].append(entry.short_name)
            notes = [f"{format_truncated_list(names, 1)}: {note}" for note, names in names_by_note.items()]
            labels = choose_spellings((entry.label for entry, _ in parts), get_spelling_key)
            parts = [
                (replace(entry, label=labels[get_spelling_key(entry.label)]), part) for entry, part in parts
            ]
            self._signals.update(parts)
            self._recordings[site] = [entry for entry, _ in parts], notes + self._describe_skipped_files(site)
        return self._recordings[site]

    def list_recordings(self) -> list[Entry]:
        """Return the recordings of every site and of the server."""
        return [entry for site in list(self._entries_by_site) for entry in self.get_recordings(site)[0]]

    def find_duplicates(self, entries: Sequence[Entry], has_test: bool) -> Iterator[tuple[str, bool]]:
        """Yield a message for each pair of `entries` that share samples, and whether the pair is a leak."""
        for indices in find_duplicate_pairs([self.get_signal(entry) for entry in entries]):
            first, second = pair = [entries[index] for index in indices]
            first_use, second_use = (RecordingUse(entry.site, entry.label, entry.held_out) for entry in pair)
            leak = describe_leak(first_use, second_use, has_test)
            if (first.path, first.rows) == (second.path, second.rows):
                subject = f"{first.name}: the same recording is listed"
            else:
                subject = f"{first.name} and {second.name}: the same recording, in whole or in part, is"
            yield f"{subject} {leak or 'in duplicate'}.", bool(leak)

    def _open_entry(self, entry: Entry) -> Signal:
        return open_entry(entry, self.settings.sample_rate)

    def _split_file(self, entry: Entry) -> tuple[list[tuple[Entry, Signal]], list[str]]:
        """Return the recordings in one file, and the notes on it."""
        signal = self.get_signal(entry)
        parts, notes = split_long_table(entry, signal)
        return parts, [*signal.notes, *notes]

    def _describe_skipped_files(self, site: str) -> list[str]:
        """Return notes on the unused files. Only in a lab does each site have a separate directory."""
        if site != SERVER and not self.settings.lab_sites:
            return []
        if (data := self.settings.data) and Path(data).is_dir():
            return [*self.stopped_notes, *describe_skipped_files(Path(data), is_site=site != SERVER)]
        return self.stopped_notes

    def _select_usable(self, site: str) -> tuple[list[Entry], list[str]]:
        """Return the recordings that have a live sensor and could hold a window, and notes on all of them."""
        entries, file_notes = self.get_recordings(site)
        usable_entries, notes = [], list(file_notes)
        for entry in entries:
            span, _, sensor_notes = self.get_live_span(entry)
            notes += [f"{entry.short_name}: {note}" for note in sensor_notes]
            if span.count_windows(MIN_WINDOW):
                usable_entries.append(entry)
            else:
                notes.append(f"{entry.short_name} is left out: it is flat, or too short for a window.")
        listed_entries = [*entries, *self._entries_by_site[site]]
        require_every_label(site, listed_entries, usable_entries, "flat, dead or too short")
        outliers = self._find_rate_outliers(usable_entries)
        notes += [
            f"{entry.short_name} is left out: {TOO_SLOW}." for entry in usable_entries if entry in outliers
        ]
        return [entry for entry in usable_entries if entry not in outliers], notes

    def _find_rate_outliers(self, entries: list[Entry]) -> set[Entry]:
        """Return the files that fill a window only after upsampling, where their class has other files."""
        rates = {entry: self.get_signal(entry).sample_rate or 0 for entry in entries}
        median_rate, window = median_high(rates.values() or [0]), self.settings.window or DEFAULT_WINDOW
        slow_entries = {
            entry
            for entry in entries
            if 2 * rates[entry] <= median_rate and not self.get_live_span(entry)[0].count_windows(window)
        }
        covered_classes = {(entry.label, entry.held_out) for entry in entries if entry not in slow_entries}
        return {entry for entry in slow_entries if (entry.label, entry.held_out) in covered_classes}

    def _get_digest(self, site: str) -> str:
        if site not in self._digests:
            entries = self._entries_by_site[site]
            metadata = [replace(entry, path=Path(entry.path.name)) for entry in entries]
            self._digests[site] = compute_digest((self.get_signal(entry).path for entry in entries), metadata)
        return self._digests[site]


def require_every_label(site: str, entries: list[Entry], usable_entries: list[Entry], reason: str) -> None:
    """Raise FedslimError, with `reason`, if a class of `entries` has none of `usable_entries`."""
    usable_keys = {UNLABELLED, *(get_class_key(entry.label) for entry in usable_entries)}
    if lost_labels := {entry.label for entry in entries if get_class_key(entry.label) not in usable_keys}:
        raise FedslimError(f"{site} has no usable recording of '{min(lost_labels)}': they are {reason}.")
