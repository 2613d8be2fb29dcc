"""Keeps copies of the baseline's recordings in the monitor's output directory."""

import io
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from tasks.errors import FedslimError
from tasks.files import compute_digest, write_atomically
from tasks.monitoring.records import Record
from tasks.readers.arrays import Samples, to_named_arrays

RECORDINGS_DIRECTORY = "monitor-recordings"
_COPY_NAME = re.compile(r"(\d+-[0-9a-f]{24}|array-[0-9a-f]{24})(\.\w{1,8})?")


class RecordingArchive:
    """Exact copies of the few files that a later model must be able to measure again."""

    def __init__(self, output_directory: Path) -> None:
        self.directory = output_directory.absolute() / RECORDINGS_DIRECTORY
        paths = self.directory.iterdir() if self.directory.is_dir() else ()
        self._paths = {path.stem: path for path in paths if _COPY_NAME.fullmatch(path.name)}

    def get_path(self, record: Record) -> Path | None:
        return self._paths.get(f"{record.id}-{record.file_digest}")

    def write_array(self, samples: Samples) -> Path:
        """Saves an array or a dict of channels as a file, which the next `keep_only` removes."""
        arrays, buffer = to_named_arrays(samples), io.BytesIO()
        if "" in arrays:
            np.save(buffer, arrays[""])
        else:
            np.savez(buffer, allow_pickle=False, **arrays)
        path = (
            self.directory
            / f"array-{compute_digest([], buffer.getvalue())}.{'npy' if '' in arrays else 'npz'}"
        )
        self.directory.mkdir(exist_ok=True)
        write_atomically(path, buffer.getvalue(), durable=False)
        self._paths[path.stem] = path
        return path

    def add_copies(self, records: Iterable[Record], available: Mapping[Record, str]) -> None:
        for record in records:
            if record in available and not self.get_path(record):
                source = Path(available[record])
                suffix = source.suffix if re.fullmatch(r"\.[A-Za-z]\w{0,7}", source.suffix) else ""
                self._copy_file(source, self.directory / f"{record.id}-{record.file_digest}{suffix}", record)

    def _copy_file(self, source: Path, target: Path, record: Record) -> None:
        draft = self.directory / ".copy.part"
        try:
            self.directory.mkdir(exist_ok=True)
            draft.unlink(missing_ok=True)
            shutil.copy(source, draft)
            if compute_digest([draft]) == record.file_digest:  # the logger may have overwritten it since
                self._paths[target.stem] = draft.replace(target)
        except FileNotFoundError:
            return
        except OSError as error:
            raise FedslimError(f"Cannot copy {source} to {self.directory}: {error.strerror}.") from error

    def delete_other_copies(self, records: Iterable[Record]) -> None:
        for path in set(self._paths.values()) - set(map(self.get_path, records)):
            self._paths.pop(path.stem).unlink(missing_ok=True)
