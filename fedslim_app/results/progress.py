"""Polls a run's events.jsonl, whichever process writes it, and reports each event as a line of text."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fedslim_app.results.run_directory import RunDirectory
from strategies.runtime.events import Event, describe_event

type ProgressCallback = Callable[[str], None]  # takes a line of progress
POLL_INTERVAL_SECONDS = 0.2


class ProgressMonitor:
    """Shows the events that arrive from now on. The one that ends the run is stored in `last_event`."""

    def __init__(self, directory: RunDirectory, show: ProgressCallback) -> None:
        self.directory, self.show = directory, show
        self.last_event: Event | None = None
        self._offset = directory.events.stat().st_size if directory.events.exists() else 0
        self._first_round: Event | None = None

    def poll(self) -> bool:
        """Shows any new events. Returns whether the run has ended."""
        if self.directory.events.exists():
            with self.directory.events.open("rb") as file:
                file.seek(self._offset)
                for line in file:
                    if line.endswith(b"\n"):
                        self._offset += len(line)
                        self._handle_line(line)
        return self.last_event is not None

    def _handle_line(self, line: bytes) -> None:
        try:
            event = json.loads(line)
        except ValueError:  # the tail of a line that a full disk truncated
            return
        if event["kind"] in ("finished", "failed"):
            self.last_event = event
            return
        seconds_per_round = None
        if event["kind"] == "round":
            first_round = self._first_round = self._first_round or event
            if round_count := event["round"] - first_round["round"]:  # the first round also loads the data
                seconds_per_round = (event["seconds"] - first_round["seconds"]) / round_count
        self.show(describe_event(event, seconds_per_round))

    @contextmanager
    def poll_in_background(self) -> Iterator[None]:
        """Polls in a thread until the context exits, and then once more."""
        stop_event = threading.Event()

        def poll_until_stopped() -> None:
            while not stop_event.wait(POLL_INTERVAL_SECONDS):
                self.poll()

        thread = threading.Thread(target=poll_until_stopped, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
            self.poll()
