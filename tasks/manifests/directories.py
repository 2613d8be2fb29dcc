"""Classifies the files under a directory as recordings, manifests, program output and other files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tasks.errors import FedslimError, format_truncated_list
from tasks.files import LAUNCH_LOCK
from tasks.manifests.machine_file import MACHINE_FILE
from tasks.manifests.manifest_csv import is_manifest
from tasks.readers import is_recording

_NON_RECORDING_STEMS = {"notes", "manifest"}
_HIDDEN_PREFIXES = (".", "~$", "__MACOSX", "__pycache__")
# One of these files shows that a run, a comparison or a Python environment created the directory.
_OUTPUT_MARKERS = (LAUNCH_LOCK, "events.jsonl", "flower.log", "study.json", "pyvenv.cfg")
_OUTPUT_NAMES = ("runs", "site-state", "fedslim-check")
_DOCUMENT_SUFFIXES = {".png", ".jpg", ".jpeg", ".svg", ".pdf", ".html", ".md", ".docx", ".py", ".ipynb"}


@dataclass
class DirectoryContents:
    """The visible paths under a directory, at any depth, except `machine.toml` files."""

    recordings: list[Path] = field(default_factory=list)
    manifests: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    outputs: list[Path] = field(default_factory=list)  # directories that programs created

    def describe_skipped(self, root: Path) -> list[str]:
        """Return a note for each kind of path that is not a recording, with names relative to `root`."""
        paths_by_reason = {
            "not recordings": self.others,
            "a run's or a program's own folder": self.outputs,
            "manifests, which are read only when named": self.manifests,
        }
        return [
            f"Left out, as {reason}: {format_relative_paths(paths, root)}."
            for reason, paths in paths_by_reason.items()
            if paths
        ]


def scan_directory(directory: Path) -> DirectoryContents:
    """Classify the files under `directory` by their content."""
    contents = DirectoryContents()
    for path in _walk_directory(directory, directory.resolve(), frozenset()):
        if path.name.lower() == MACHINE_FILE:
            continue
        if path.is_dir():
            contents.outputs.append(path)
        elif is_manifest(path):
            contents.manifests.append(path)
        # A dangling link counts, so that reading it names the cause.
        elif path.stem.lower() not in _NON_RECORDING_STEMS and (is_recording(path) or not path.exists()):
            contents.recordings.append(path)
        else:
            contents.others.append(path)
    return contents


def list_recordings(directory: Path) -> list[Path]:
    """Return the recordings at any depth, whatever their suffixes."""
    return scan_directory(directory).recordings


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the immediate subdirectories that may be sites, machines or labels."""
    return [path for path in _list_visible_paths(directory) if path.is_dir() and not _has_output_marker(path)]


def is_auxiliary_directory(directory: Path) -> bool:
    """Return whether a directory with no recordings holds only output or documents, and so is not a site."""
    paths = _list_visible_paths(directory)
    is_auxiliary = (
        _has_output_marker(path) if path.is_dir() else path.suffix.lower() in _DOCUMENT_SUFFIXES
        for path in paths
    )
    return directory.name in _OUTPUT_NAMES or (bool(paths) and all(is_auxiliary))


def describe_skipped_files(root: Path, *, is_site: bool) -> list[str]:
    """Return notes on the files that a run does not use. `root` holds sites, or with `is_site` labels."""
    contents = scan_directory(root)
    contents.others = [
        path for path in contents.others if path.relative_to(root).parts[0] not in _OUTPUT_NAMES
    ]
    contents.outputs = [
        path for path in contents.outputs if path.parent == root or not is_auxiliary_directory(path.parent)
    ]
    notes = contents.describe_skipped(root)
    if not is_site and (paths := [path for path in contents.recordings if path.parent == root]):
        notes.insert(0, f"Left out, as in no site's folder: {format_relative_paths(paths, root)}.")
    return notes


def format_relative_paths(paths: list[Path], root: Path) -> str:
    """Return the first few of `paths`, relative to `root`, for a message."""
    return format_truncated_list([path.relative_to(root).as_posix() for path in paths], 8)


def _walk_directory(directory: Path, resolved: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Yield the files, and the directories that programs created. A link to an ancestor is not followed."""
    ancestors |= {resolved}
    for path in _list_visible_paths(directory):
        if not path.is_dir() or _has_output_marker(path):
            yield path
            continue
        target = path.resolve() if path.is_symlink() else resolved / path.name
        if not any(ancestor.is_relative_to(target) for ancestor in ancestors):
            yield from _walk_directory(path, target, ancestors)


def _list_visible_paths(directory: Path) -> list[Path]:
    names = (entry.name for entry in _list_entries(directory))
    return sorted(directory / name for name in names if not name.startswith(_HIDDEN_PREFIXES))


def _has_output_marker(directory: Path) -> bool:
    return any(entry.name in _OUTPUT_MARKERS and entry.is_file() for entry in _list_entries(directory))


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(directory))
    except OSError as error:
        raise FedslimError(f"{directory}: {error.strerror}.") from error
