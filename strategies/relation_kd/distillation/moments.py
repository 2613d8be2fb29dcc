"""Class moments of a network's features, and the replacement of its head by one solved from them."""

from collections.abc import Sequence

import torch

from strategies.runtime.arrays import Arrays, InvalidReplyError, Shapes, require_shapes
from tasks.models.batch_inference import compute_features
from tasks.models.discriminant import LinearHead, Moments, build_head_weights, count_noised_copies
from tasks.models.network import Network, build_network
from tasks.models.tensors import Windows
from tasks.training.augmentation import add_random_noise

MOMENTS = "moments"


def _draw_noised_copies(windows: Windows, generator: torch.Generator) -> Windows:
    selected_rows = []
    for label in windows.labels.unique():
        rows = (windows.labels == label).nonzero()[:, 0]
        indices = torch.arange(count_noised_copies(len(rows))) % len(rows)
        selected_rows.append(rows[torch.randperm(len(rows), generator=generator)[indices].to(rows.device)])
    copies = windows[torch.cat(selected_rows)]
    return Windows(add_random_noise(copies.samples, generator), copies.labels)


def compute_feature_moments(
    network: Network, windows: Windows, generator: torch.Generator | None
) -> dict[int, Moments]:
    """Returns the moments by sensor index. With a generator, noised copies enter all but the counts."""
    parts = [windows]
    if generator and len(windows) and network.spec.model != "symptoms":
        parts.append(_draw_noised_copies(windows, generator))
    labels = torch.cat([part.labels for part in parts]).cpu()
    present = torch.cat([part.present for part in parts]).cpu()
    features = torch.cat([compute_features(network, part) for part in parts]).cpu()
    moments, is_original = {}, torch.arange(len(labels)) < len(windows)
    for sensor, values in enumerate(features.split(network.widths, 1)):
        if (rows := present[:, sensor]).any():
            counts = torch.bincount(labels[rows & is_original], minlength=network.spec.classes)
            moments[sensor] = Moments.from_features(
                values[rows].numpy(), labels[rows].numpy(), counts.numpy()
            )
    return moments


def encode_moments(by_sensor: dict[int, Moments]) -> Arrays:
    """Returns the arrays under names such as `moments/0.counts`."""
    return {
        f"{MOMENTS}/{sensor}.{name}": value
        for sensor, moments in by_sensor.items()
        for name, value in moments.to_arrays().items()
    }


def decode_moments(arrays: Arrays, network: Network, window_count: int) -> dict[int, Moments]:
    """Inverts `encode_moments`. Raises InvalidReplyError for a wrong shape or invalid class counts."""
    shapes: Shapes = {}
    names_by_sensor = {}
    for sensor, width in enumerate(network.widths):
        if f"{MOMENTS}/{sensor}.counts" in arrays:
            field_shapes = Moments.get_shapes(network.spec.classes, width)
            names_by_sensor[sensor] = [f"{MOMENTS}/{sensor}.{name}" for name in field_shapes]
            shapes.update(zip(names_by_sensor[sensor], field_shapes.values(), strict=True))
    require_shapes(arrays, shapes)
    moments = {
        sensor: Moments(*(arrays[name] for name in names)) for sensor, names in names_by_sensor.items()
    }
    for counts in (entry.counts for entry in moments.values()):
        if counts.min() < 0 or not 0 < counts.sum() <= window_count:
            raise InvalidReplyError(f"sent the class counts {counts.tolist()} for {window_count} windows")
    return moments


def replace_head(network: Network, heads: Sequence[LinearHead | None]) -> Network:
    """Returns a copy of the network's branches with a linear head for each sensor. None ignores a sensor."""
    fitted = build_network(network.spec.replace(head="fitted"), next(network.parameters()).device)
    fitted.branches.load_state_dict(network.branches.state_dict())
    return fitted.load(build_head_weights(heads, network.widths, network.spec.classes), allow_missing=True)
