"""The events that a run reports: its stages, rounds and notes."""

import logging
from collections.abc import Mapping
from typing import Any

type Event = Mapping[str, Any]  # its `kind` is stage, round, note, finished or failed


def format_percent(fraction: float | None) -> str:
    """Formats 0.123 as "12.3%", and None as "-"."""
    return "-" if fraction is None else f"{fraction:.1%}"


def describe_event(event: Event, seconds_per_round: float | None = None) -> str:
    """Formats an event as one line. With `seconds_per_round`, a round's line has the remaining time."""
    if event["kind"] != "round":
        return f"Note: {event['text']}" if event["kind"] == "note" else event["text"]
    if event["validation_accuracy"] is None:
        return f"Round {event['round']}/{event['rounds']} is done"
    accuracy, f1, rare = (
        format_percent(event[f"validation_{key}"]) for key in ("accuracy", "macro_f1", "rare_recall")
    )
    line = f"Round {event['round']}/{event['rounds']}  validation: accuracy {accuracy}, macro-F1 {f1}"
    if event["validation_rare_recall"] is not None:
        line += f", rare recall {rare}"
    if seconds_per_round is None:
        return line
    return f"{line}  up to {seconds_per_round * (event['rounds'] - event['round']):.0f} s left"


def log_event(event: Event) -> None:
    """Writes the event to Flower's logger."""
    logging.getLogger("flwr").info("%s", describe_event(event))
