"""Errors that are shown to users, and helpers that format their messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class FedslimError(Exception):
    """A failure whose message names the cause, and is shown without a traceback."""


def build_unknown_name_error(kind: str, name: str, choices: Iterable[str]) -> FedslimError:
    """Returns an error that names the unknown `name` of a `kind`, and the closest of `choices`."""
    choices = sorted(choices)
    matches = get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {', '.join(choices)}."
    return FedslimError(f"Unknown {kind} '{name}'. {hint}")


def resolve_choice(kind: str, name: str, choices: Iterable[str], *, case_sensitive: bool = False) -> str:
    """Returns the member of `choices` that equals `name`, ignoring case unless `case_sensitive`."""
    if name in (choices := list(choices)):
        return name
    for choice in choices:
        if not case_sensitive and choice.casefold() == name.casefold():
            return choice
    raise build_unknown_name_error(kind, name, choices)


def format_validation_error(error: ValidationError) -> str:
    """Returns each rejected key with its reason and its value, on one line."""
    return "; ".join(
        f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}"
        + ("" if detail["type"] in ("missing", "extra_forbidden") else f" (got {detail['input']!r})")
        for detail in error.errors()
    )


class ShareableError(FedslimError):
    """An error whose message contains no path or data of a site, so the site may send it to the server."""


def format_truncated_list(names: Sequence[str], max_count: int) -> str:
    """Joins the first `max_count` names and counts the rest, as in "A, B and 7 more"."""
    text = ", ".join(names[:max_count])
    return f"{text} and {len(names) - max_count:,} more" if len(names) > max_count else text
