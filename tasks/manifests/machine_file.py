"""Reads `machine.toml`, which gives the machine's name, speed and bearing for a directory's recordings."""

import tomllib
from pathlib import Path

from pydantic import ValidationError

from tasks.errors import FedslimError, format_validation_error
from tasks.kinematics.machine import Bearing, Machine, parse_bearing
from tasks.manifests.quantities import parse_rpm
from tasks.readers import read_text_file
from tasks.readers.names import normalize_name
from tasks.settings import Section

MACHINE_FILE = "machine.toml"


class _MachineTable(Section):
    machine: str | None = None
    rpm: str | None = None
    bearing: str | dict[str, float] | list[str | dict[str, float]] | None = None


def read_machine_file(path: Path, inherited: Machine) -> Machine:
    """Return `inherited`, with the keys in the file at `path` overriding it."""
    text = "\n".join(read_text_file(path).replace("\xa0", " ").splitlines())
    try:
        table = _MachineTable.model_validate(_normalise_keys(tomllib.loads(text)))
        return Machine(
            name=table.machine or inherited.name,
            rpm=parse_rpm(table.rpm) if table.rpm else inherited.rpm,
            bearing=_parse_bearing_value(table.bearing) if table.bearing else inherited.bearing,
        )
    except ValidationError as error:
        cause = f"{format_validation_error(error)}. It takes machine, rpm and bearing."
    except tomllib.TOMLDecodeError as error:
        cause = f"it is not valid TOML: {error}."
    except FedslimError as error:
        cause = str(error)
    raise FedslimError(f"{path}: {cause}")


def _normalise_keys(table: dict[str, object]) -> dict[str, object]:
    spellings: dict[str, str] = {}
    for key in table:
        if (first_spelling := spellings.setdefault(normalize_name(key), key)) != key:
            raise FedslimError(f"'{first_spelling}' and '{key}' are the same key. Keep one.")
    return {normalised_key: table[key] for normalised_key, key in spellings.items()}


def _parse_bearing_value(value: str | dict[str, float] | list[str | dict[str, float]]) -> Bearing:
    if isinstance(value, str):
        return parse_bearing(value)
    if isinstance(value, dict):
        return parse_bearing(" ".join(f"{key}={number:f}" for key, number in value.items()))
    if len(bearings := set(map(_parse_bearing_value, value))) > 1:
        raise FedslimError(f"`bearing` lists {value}, and only the one at the sensor can be given.")
    return bearings.pop()


def find_recording_machine(recording: Path, cache: dict[Path, Machine]) -> Machine:
    """Return what `machine.toml` files say in the directory of `recording` and in the one above it."""
    directory = recording.absolute().parent
    return resolve_machine(directory, directory.parent, cache)


def resolve_machine(directory: Path, root: Path, cache: dict[Path, Machine]) -> Machine:
    """Apply each `machine.toml` from `root` down to `directory`. `cache` holds the results by directory."""
    if directory not in cache:
        inherited = Machine() if directory == root else resolve_machine(directory.parent, root, cache)
        cache[directory] = read_directory_machine(directory, inherited)
    return cache[directory]


def read_directory_machine(directory: Path, inherited: Machine) -> Machine:
    """Return `inherited`, with the keys of a `machine.toml` directly in `directory` overriding it."""
    paths = [path for path in directory.glob("*.[tT][oO][mM][lL]") if path.name.lower() == MACHINE_FILE]
    return read_machine_file(paths[0], inherited) if paths else inherited
