"""The scenarios across machines, in which each public rig is a site with all of its recordings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tasks.data.task import TEST
from tasks.datasets import Dataset, MachineTable, Row, load_dataset
from tasks.errors import FedslimError, resolve_choice
from tasks.kinematics.machine import Machine, parse_bearing
from tasks.manifests.manifest import Entry
from tasks.name_lists import split_names
from tasks.readers import Signal
from tasks.scenarios import Scenario
from tasks.settings import DataSettings
from tasks.sources.user_source import UserSource

HEALTHY, SENSOR = "healthy", "vibration"
_ENTIRE_RIG = ""  # the fault of an `unseen` item that names only a rig


class RigsSource(UserSource):
    """Holds out entire recordings: every one of a rig, or those of one fault at a rig.

    A rig that is tested also holds out healthy recordings, for false alarms. Its first ones are the baseline.
    """

    def __init__(self, scenario: Scenario, settings: DataSettings) -> None:
        if settings.split != "test":
            raise FedslimError(f"`split` is '{settings.split}', but so few rigs allow only 'test'.")
        items = [name.partition(":") for name in split_names(settings.unseen or scenario.unseen)]
        unseen = {(resolve_choice("rig", rig, scenario.rigs), fault) for rig, _, fault in items}
        self._rows: dict[Entry, tuple[Dataset, MachineTable, Row]] = {}
        for dataset in map(load_dataset, scenario.rigs):
            labels = {row.label for table in dataset.machines for row in table.recordings} - {HEALTHY}
            names = [fault for rig, fault in unseen if rig == dataset.name]
            faults = {name and resolve_choice("fault", name, labels) for name in names}
            for table in dataset.machines:
                for entry, row in _build_entries(dataset, table, faults):
                    self._rows[entry] = dataset, table, row
        super().__init__(Path(settings.scenario).stem, list(self._rows), settings, has_test=True)

    def fetch(self) -> None:
        for dataset, _, row in self._rows.values():
            dataset.locate_file(row, self.settings.data_dir)

    def require_no_leaks(self) -> None:
        """Do nothing, since the tables list each recording once."""

    def _select_entries(self, entries: Sequence[Entry]) -> list[Entry]:
        return list(entries)

    def _open_entry(self, entry: Entry) -> Signal:
        dataset, table, row = self._rows[entry]
        path = dataset.locate_file(row, self.settings.data_dir)
        signal = dataset.read_file(path, table.channel)
        index = dataset.find_channel_index(SENSOR, path, signal.channels, table.channel)
        signal = signal.select_channels([index])
        return replace(signal, channels=(SENSOR,), notes=()).replace_rate(entry.sample_rate or 0)


def _build_entries(
    dataset: Dataset, table: MachineTable, unseen_faults: set[str]
) -> Iterator[tuple[Entry, Row]]:
    """Yield one machine's entries, each with its row. With an unseen fault, healthy data is held out too."""
    bearing = parse_bearing(table.bearing) if table.bearing else None
    site = TEST if _ENTIRE_RIG in unseen_faults else dataset.name
    for row in table.recordings:
        machine, rate = Machine(table.name, row.rpm, bearing), row.sample_rate or dataset.sample_rate
        entry = Entry(Path(dataset.name, row.file), row.label, site, rate, (SENSOR,), machine=machine)
        healthy_rows = [other for other in table.recordings if (other.label, other.rpm) == (HEALTHY, row.rpm)]
        if row.label != HEALTHY or not unseen_faults or site == TEST:
            yield replace(entry, held_out=site == TEST or row.label in unseen_faults), row
        elif len(healthy_rows) > 1:
            yield replace(entry, held_out=healthy_rows.index(row) >= len(healthy_rows) // 2), row
        else:
            yield replace(entry, share=(0, 0.5)), row
            yield replace(entry, share=(0.5, 1), held_out=True), row
