"""Data sets described in TOML: the public ones in this package, and those that users write."""

import hashlib
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from urllib.parse import quote

from pydantic import Field, NonNegativeInt

from tasks.datasets.download import download_file
from tasks.errors import FedslimError, build_unknown_name_error
from tasks.files import get_cache_directory
from tasks.kinematics.machine import MAX_RPM, MIN_RPM
from tasks.readers import Signal, read_signal
from tasks.readers.names import find_matching_names
from tasks.settings import Section, is_toml_path

BUILT_IN_DIRECTORY = Path(__file__).parent


class Row(Section):
    """One recording of a data set. Stored digests hash its `repr`, so no name in that may change."""

    label: str
    condition: str = ""
    file: str = ""
    sha256: str | None = None
    rpm: float | None = Field(default=None, ge=MIN_RPM, le=MAX_RPM)
    remote: str | None = None  # its path below `url`, if that is not `file`
    sample_rate: float | None = Field(default=None, gt=0)  # if it is not the data set's


class MachineTable(Section):
    """One machine of a rig, with labels that are the same on every rig."""

    name: str
    channel: list[NonNegativeInt | str]
    bearing: str | None = None
    recordings: list[Row]


class Dataset(Section):
    """A data set's TOML file."""

    name: str = ""  # by default, its file's name
    credit: str = ""
    sample_rate: float = Field(gt=0)
    # For each sensor, a channel's index or patterns of its name, in order of preference.
    sensors: dict[str, list[NonNegativeInt | str]] = Field(min_length=1)
    recordings: list[Row] = Field(default_factory=list)
    folder: str | None = None  # holds the files, unless they are downloaded
    bearing: str | None = None
    healthy: str | None = None
    machines: list[MachineTable] = Field(default_factory=list)
    header_lines: int = 0  # the hashes leave these out, and the kind of line ending
    url: str | None = None
    manual: str | None = None
    simulated: bool = False

    @property
    def cache_directory(self) -> Path:
        """Where its files are downloaded to."""
        return get_cache_directory() / self.name

    def locate_file(self, row: Row, data_dir: str | None) -> Path:
        """Return the path of the row's file, with its hash verified. Download it unless `data_dir` is set."""
        directory = Path(data_dir or self.folder or self.cache_directory)
        path = directory / row.file
        if not path.is_file() and (directory / self.name).is_dir():  # one --data-dir holds several data sets
            path = directory / self.name / row.file
        if not path.is_file():
            if self.manual:
                raise FedslimError(
                    f"{path} is missing. {self.name} is a manual download: get it from {self.manual} and "
                    f"put its files in {self.cache_directory}, or name their folder with --data-dir."
                )
            if not self.url:
                raise FedslimError(f"{path} is missing, though the data set {self.name} lists it.")
            if data_dir:
                raise FedslimError(f"{path} is missing. `fedslim data fetch {self.name}` downloads it.")
            download_file(f"{self.url}{quote(row.remote or row.file)}", path, partial(self._is_intact, row))
        if not self._is_intact(row, path):
            raise FedslimError(
                f"{path} is truncated or damaged: its hash is not that of the published file. "
                f"Delete it and run `fedslim data fetch {self.name}`."
            )
        return path

    def _is_intact(self, row: Row, path: Path) -> bool:
        hashes = (other.sha256 for other in (row, *self.all_rows) if other.file == row.file)
        if (expected := next(filter(None, hashes), None)) is None:
            return True
        content = path.read_bytes()
        if self.header_lines:
            content = b"\n".join(content.splitlines()[self.header_lines :])
        return hashlib.sha256(content).hexdigest() == expected

    @property
    def all_rows(self) -> list[Row]:
        """The rows of `recordings` and of every machine."""
        return [*self.recordings, *(row for machine in self.machines for row in machine.recordings)]

    def read_file(self, path: Path, patterns: Sequence[int | str] = ()) -> Signal:
        """Open one of its files, requesting the channels that `patterns`, or else its sensors, name."""
        patterns = patterns or list(chain.from_iterable(self.sensors.values()))
        return read_signal(path, [name.format(stem=path.stem) for name in patterns if isinstance(name, str)])

    def find_channel_index(
        self, sensor: str, path: Path, channels: Sequence[str], patterns: Sequence[int | str] = ()
    ) -> int:
        """Return the index in `channels` for the first of `patterns`, or of the sensor's, with one match."""
        for pattern in patterns or self.sensors[sensor]:
            if isinstance(pattern, int):
                matches = [pattern] if pattern < len(channels) else []
            else:
                matches = find_matching_names(pattern.format(stem=path.stem), channels, allow_partial=False)
            if len(matches) == 1:
                return matches[0]
        raise FedslimError(f"{path} has no single channel for {sensor}: it holds {', '.join(channels)}.")


def list_dataset_names() -> list[str]:
    """Return the names of the built-in data sets."""
    return sorted(table.stem for table in BUILT_IN_DIRECTORY.glob("*.toml"))


def load_dataset(name: str) -> Dataset:
    """Read a built-in data set, or a file. Unless it names a download, its recordings are relative to it."""
    if not is_toml_path(name) and name not in list_dataset_names():
        raise build_unknown_name_error("data set", name, list_dataset_names())
    path = Path(name) if is_toml_path(name) else BUILT_IN_DIRECTORY / f"{name}.toml"
    dataset = Dataset.from_toml(path, "the data set")
    if dataset.folder or not (dataset.url or dataset.manual):
        dataset = dataset.replace(folder=str(path.parent / Path(dataset.folder or "").expanduser()))
    return dataset.replace(name=dataset.name or path.stem)
