"""Decides which sensor each channel of a site's recordings is."""

import re
from collections import defaultdict
from collections.abc import Mapping

from tasks.data.labels import get_class_key
from tasks.data.schema_negotiation import UNNAMED_SENSOR
from tasks.errors import FedslimError
from tasks.manifests.manifest import Entry
from tasks.readers.names import normalize_name

# In these formats a single channel is named after a variable, which says nothing about the sensor.
UNNAMED_FORMATS = {".mat", ".npy", ".npz", ".wav"}


def resolve_sensor_names(
    site: str, channels_by_entry: Mapping[Entry, tuple[str, ...]]
) -> Mapping[Entry, tuple[str, ...]]:
    """Return each recording's sensors. Raise FedslimError if a channel's presence reveals the label."""
    items = channels_by_entry.items()
    if all(len(channels) == 1 for _, channels in items):
        selected = {(entry.machine.name, normalize_name(name)) for entry, (name,) in items if entry.channels}
        if len(selected) == len(dict(selected)):  # no machine has two sensors that the manifest tells apart
            names = {
                normalize_name(name): name
                for entry, (name,) in reversed(list(items))
                if entry.channels
                or not (entry.path.suffix.lower() in UNNAMED_FORMATS or re.fullmatch(r"ch\d+", name))
            }
            sensors = tuple(names.values()) if len(names) == 1 else (UNNAMED_SENSOR,)
            return dict.fromkeys(channels_by_entry, sensors)
    classes_by_channel = defaultdict[str, set[str]](set)
    for entry, channels in items:
        for channel in channels:
            classes_by_channel[normalize_name(channel)].add(get_class_key(entry.label))
    class_count = len({get_class_key(entry.label) for entry in channels_by_entry})
    for entry, channels in items:
        for channel in channels:
            if not entry.channels and len(classes_by_channel[normalize_name(channel)]) == 1 < class_count:
                raise FedslimError(
                    f"At {site}, only recordings of '{entry.label}' have the channel '{channel}' "
                    f"({entry.path.name}). Name the channels to use in a manifest's `channels` column."
                )
    return channels_by_entry
