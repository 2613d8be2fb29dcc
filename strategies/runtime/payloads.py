"""The wire format, which is the same on every engine.

A request has an ArrayRecord and a ConfigRecord. A reply has an ArrayRecord, a MetricRecord with its numbers,
and a ConfigRecord with everything else, because Flower's strategies accept only one MetricRecord.

A deployed Flower transfers each array in separate HTTP requests, so the transport packs a message's arrays
into one. A reply is packed if its request was.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from numpy.typing import NDArray

from strategies.runtime.arrays import Arrays
from strategies.runtime.records import encode_models
from strategies.runtime.storage import deserialise, serialise
from tasks.scores import ConfusionMatrix

# The values are scalars, lists of one scalar type, or pydantic models (see `records`).
type Config = dict[str, Any]
PACKED = "packed"
SPEC = "spec"  # the config key of the ModelSpec that describes a request's weights
ARRAY_NAMES = "array-names"  # one per line, for the unnamed arrays that a NumPyClient takes and returns
NOTES = "notes"  # a metric with warnings for the user; a lab's site writes them to its own log instead
SITE_FAILED = 100  # the code of an error whose reason the ClientApp has formatted
# Message types. Those with a dot are Flower's named actions, and a method may add its own.
TRAIN, EVALUATE, SUMMARY, PARAMETERS = "train", "evaluate", "query.summary", "query.parameters"
NODE_COUNT = "query.node_count"  # a simulated node replies with `num-partitions`
UPDATE = "query.update"  # a handshake whose reply includes the statistics of a new or changed site


@dataclass(frozen=True)
class Request:
    """The arrays and the config that a site receives in one message."""

    arrays: Arrays
    config: Config

    @property
    def round(self) -> int:
        """The server round, counted from 1."""
        return int(self.config.get("server-round", 1))


@dataclass(frozen=True)
class Upload:
    """What a client's handler returns, and the server receives as a `Reply`."""

    arrays: Arrays = field(default_factory=dict)
    trained_windows: int = 0  # windows that passed through the optimiser, counting each epoch
    confusion: ConfusionMatrix | None = None  # on the site's validation windows, or its test windows
    metrics: Config = field(default_factory=dict)

    def to_metrics(self) -> Config:
        """Returns every field but `arrays` as a NumPyClient's metrics."""
        confusion = b"" if self.confusion is None else encode_confusion(self.confusion)
        return {**self.metrics, "trained-windows": self.trained_windows, "confusion": confusion}


class Reply:
    """A site's upload, decoded from its message."""

    def __init__(self, message: Message) -> None:
        self._content = content = message.content
        self.metrics = read_content_config(content)
        for record in content.metric_records.values():
            self.metrics.update(record)
        self.site = str(self.metrics.get("site", message.metadata.src_node_id))
        self.sensors: list[bool] = list(self.metrics.get("sensors", []))  # a mask over the task's sensors
        self.examples: int = self.metrics["num-examples"]
        self.trained_windows: int = self.metrics.get("trained-windows", 0)

    @cached_property
    def arrays(self) -> Arrays:
        """The uploaded arrays by name."""
        return read_content_arrays(self._content)

    @cached_property
    def confusion(self) -> ConfusionMatrix | None:
        """Window counts of shape (class_count, class_count), or None if the site sent none."""
        cells = np.frombuffer(self.metrics.get("confusion", b""), np.int32).astype(np.int64)
        return cells.reshape(round(len(cells) ** 0.5), -1) if len(cells) else None


def encode_confusion(confusion: ConfusionMatrix) -> bytes:
    """Returns the matrix as row-major int32 bytes, which Flower's strategies do not try to average."""
    return confusion.astype(np.int32).tobytes()


def get_site_sort_key(site: str) -> tuple[int, str]:
    """Returns the key that sorts `site-2` before `site-10`."""
    return len(site), site


def read_replies(messages: Iterable[Message]) -> list[Reply]:
    """Decodes the messages that hold no error, sorted by site so that sums are reproducible."""
    replies = [Reply(message) for message in messages if message.has_content()]
    return sorted(replies, key=lambda reply: get_site_sort_key(reply.site))


def confusions_in(replies: Iterable[Reply]) -> dict[str, ConfusionMatrix]:
    """Returns the confusion matrix of each site that sent one."""
    return {reply.site: reply.confusion for reply in replies if reply.confusion is not None}


def to_record(arrays: Mapping[str, NDArray[Any]], *, packed: bool = False) -> ArrayRecord:
    """Converts named arrays to a record: one entry each, or if `packed` one entry of safetensors bytes."""
    if packed:
        return ArrayRecord({PACKED: Array(np.frombuffer(serialise(arrays), np.uint8))})
    return ArrayRecord({name: Array(np.asarray(value)) for name, value in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    """Converts a packed or unpacked record to named arrays."""
    if PACKED in record:
        packed = record[PACKED]  # slicing skips the .npy header, which is slow to parse
        return deserialise(packed.data[-packed.shape[0] :])[0]
    return {name: array.numpy() for name, array in record.items()}


def read_content_arrays(content: RecordDict) -> Arrays:
    """Merges the arrays of all of a message's ArrayRecords."""
    records = content.array_records.values()
    return {name: value for record in records for name, value in from_record(record).items()}


def read_content_config(content: RecordDict) -> Config:
    """Merges the entries of all of a message's ConfigRecords."""
    return {key: value for record in content.config_records.values() for key, value in record.items()}


def is_packed(content: RecordDict) -> bool:
    """Returns whether any ArrayRecord of the message is packed."""
    return any(PACKED in record for record in content.array_records.values())


def repack_content(content: RecordDict, *, packed: bool) -> RecordDict:
    """Returns the same content with its arrays packed, or unpacked."""
    repacked = {
        key: to_record(from_record(record), packed=packed) for key, record in content.array_records.items()
    }
    return RecordDict({**content, **repacked})


def build_reply_content(
    arrays: Arrays, examples: int, metrics: Mapping[str, Any], *, packed: bool
) -> RecordDict:
    """Builds a reply, with the numeric `metrics` in the MetricRecord and the others in the ConfigRecord."""
    numbers = {key: value for key, value in metrics.items() if type(value) in (int, float)}
    others = {key: value for key, value in metrics.items() if key not in numbers}
    return RecordDict(
        {
            "arrays": to_record(arrays, packed=packed),
            "metrics": MetricRecord({"num-examples": examples, **numbers}),
            "report": ConfigRecord(encode_models(others)),
        }
    )


def count_content_bytes(content: RecordDict) -> int:
    """Counts a message's bytes as Flower serialises it, without copying its arrays."""
    return sum(
        len(key) + (record.count_bytes() if isinstance(record, ArrayRecord) else len(record.deflate()))
        for key, record in content.items()
    )
