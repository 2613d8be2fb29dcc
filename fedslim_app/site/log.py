"""Logs a site's notes and errors, and redacts what the server receives of them."""

import contextlib
import logging
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tasks.errors import FedslimError, ShareableError

LOG_NAME = "site.log"


@dataclass(frozen=True)
class SiteLog:
    """A site's log, which goes to Flower's logger and to the file `path`.

    With `private`, as in a lab, file names and other free text stay in the log. The server learns only that
    there is an entry. A simulation's user owns every site, and receives the full text.
    """

    site: str
    path: Path | None
    private: bool

    def _write_entry(self, text: str, level: int) -> None:
        logging.getLogger("flwr").log(level, "%s: %s", self.site, text)
        if self.path:
            with contextlib.suppress(OSError):  # a full disk must not hide the cause
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                with self.path.open("a", encoding="utf-8") as file:
                    file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {self.site}: {text}\n")

    def redact_notes(self, notes: Sequence[str]) -> tuple[str, ...]:
        """Returns the notes for the server. A private log records them, and returns only their count."""
        if not self.private or not notes:
            return tuple(notes)
        self._write_entry("\n".join(notes), logging.WARNING)
        return (
            f"Its own {LOG_NAME} has {len(notes)} note{'s' if len(notes) > 1 else ''} on its recordings.",
        )

    def redact_error(self, error: Exception) -> str:
        """Logs `error`, and returns its description for the server."""
        is_expected = isinstance(error, FedslimError)
        if self.private or not is_expected:
            text = str(error) if is_expected else "".join(traceback.format_exception(error))
            self._write_entry(text, logging.ERROR if self.private else logging.INFO)
        if self.private and not isinstance(error, ShareableError):
            category = (
                "It can't use its recordings or settings" if is_expected else "Its code raised an error"
            )
            return f"{category}. Its own {LOG_NAME} says why"
        if is_expected:
            return str(error)
        location = f". The traceback is in {self.path}" if self.path else ""
        return f"{type(error).__name__}: {error}{location}"
