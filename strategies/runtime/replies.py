"""Decodes and validates the sites' replies."""

from flwr.app import Message

from strategies.runtime.arrays import InvalidReplyError, require_finite, require_shapes
from strategies.runtime.payloads import NOTES, Reply
from strategies.runtime.records import decode_model
from strategies.runtime.transport import describe_site_failure
from tasks.data.task import DataSummary
from tasks.errors import FedslimError


def decode_reply(message: Message) -> Reply:
    """Decodes every part of a reply. Raises InvalidReplyError if one is malformed, non-finite or negative."""
    try:
        reply = Reply(message)
        require_finite(reply.arrays)
        counts = {
            "num-examples": reply.examples,
            "trained-windows": reply.trained_windows,
            "confusion": 0 if reply.confusion is None else int(reply.confusion.min()),
        }
    except (KeyError, ValueError, TypeError, EOFError) as error:
        raise InvalidReplyError(f"sent a reply that can't be read ({error})") from error
    for key, count in counts.items():
        if not isinstance(count, int) or count < 0:
            raise InvalidReplyError(f"sent {count} in `{key}`; expected a non-negative integer")
    if not isinstance(notes := reply.metrics.get(NOTES, []), list):
        raise InvalidReplyError(f"sent {notes!r} in `{NOTES}`; expected a list")
    return reply


def check_confusion_only(reply: Reply) -> None:
    """Raises InvalidReplyError unless the reply has a confusion matrix and no arrays."""
    require_shapes(reply.arrays, {})
    if reply.confusion is None:
        raise InvalidReplyError("sent no `confusion`")


def read_summary(message: Message, registered_name: str, key: str = "summary") -> DataSummary:
    """Returns the summary under `key` of a handshake reply. Raises FedslimError if it is not valid.

    `registered_name` is the name under which a lab registered the node's key, or "" in a simulation.
    """
    sender = registered_name or "A node"
    if message.has_error():
        raise FedslimError(f"{describe_site_failure(sender, message.error)}.")
    try:
        summary = decode_model(Reply(message).metrics, key, DataSummary)
    except KeyError, ValueError, TypeError:
        raise FedslimError(f"{sender} sent a summary that can't be read.") from None
    if registered_name not in ("", summary.site):
        raise FedslimError(f"The node with the key of {registered_name} calls itself {summary.site}.")
    if not _is_consistent(summary):
        values = summary.model_dump(
            include={"sample_rate", "window", "sensors", "windows", "distinct_windows"}
        )
        raise FedslimError(f"{summary.site} sent an inconsistent summary: {values}.")
    return summary


def _is_consistent(summary: DataSummary) -> bool:
    return (
        min(summary.sample_rate, summary.window, len(summary.sensors), sum(summary.windows.values())) > 0
        and min([*summary.windows.values(), *summary.distinct_windows.values()]) >= 0
        and summary.distinct_windows.keys() <= summary.windows.keys()
    )
