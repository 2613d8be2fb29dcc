"""Comma-separated lists of names. As in CSV, a name that contains a comma is enclosed in double quotes."""

import csv
import io
from collections.abc import Iterable

from tasks.errors import FedslimError


def split_names(text: str | None) -> tuple[str, ...]:
    """Splits `north, "Acme, Inc."` into `north` and `Acme, Inc.`."""
    rows = csv.reader(io.StringIO(text or "", newline=""), skipinitialspace=True)
    return tuple(name.strip() for row in rows for name in row if name.strip())


def join_names(names: Iterable[object]) -> str:
    """Returns the text that `split_names` splits into `names`. Only names that need quotes get them."""
    return ",".join(map(_quote_name, map(str, names)))


def resolve_names(text: str | None, known_names: Iterable[str]) -> tuple[str, ...]:
    """Splits like `split_names`, but also recognises a known name whose commas are not quoted.

    A shell removes the quotes from `drop-sites="Acme, Inc."`. Names that are not known are returned as typed.
    """
    names, known_names = split_names(text), list(known_names)
    names_by_parts = {tuple(map(str.casefold, split_names(name))): name for name in known_names}
    resolved_names, start = [], 0
    while start < len(names):
        for stop in range(len(names), start + 1, -1):
            parts = tuple(map(str.casefold, names[start:stop]))
            if (name := names_by_parts.get(parts)) is None:
                continue
            if not all((part,) in names_by_parts for part in parts):
                break
            if name.casefold() in (text or "").casefold():
                quoted_parts = ",".join(f'"{part}"' for part in names[start:stop])
                raise FedslimError(
                    f"'{name}' is both one name and a list of {len(parts)} names. "
                    f"Write '{_quote_name(name)}' for the name, or '{quoted_parts}' for the list."
                )
        else:
            name, stop = names[start], start + 1
        resolved_names.append(name)
        start = stop
    return tuple(resolved_names)


def _quote_name(name: str) -> str:
    if "," in name or name.lstrip().startswith('"'):
        return '"' + name.replace('"', '""') + '"'
    return name
