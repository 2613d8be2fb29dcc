"""Named arrays: grouping by prefix, validation and averaging."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Arrays = dict[str, NDArray[Any]]
type Shapes = dict[str, tuple[int, ...]]
# An array is named `prefix/name`. A method declares the prefixes that its sites upload.
WEIGHTS, RAW_WINDOWS = "weights", "windows"
COUNTS = "counts"  # confusion counts, which every method may upload


class InvalidReplyError(Exception):
    """Drops a site's reply. The message follows the site's name, as in "sent NaN or infinity in 'bias'"."""


def add_prefix(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> Arrays:
    """Returns the arrays under the names `prefix/name`."""
    return {f"{prefix}/{name}": value for name, value in arrays.items()}


def select_prefix(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> Arrays:
    """Returns the arrays that have this prefix, without it."""
    return {name[len(prefix) + 1 :]: value for name, value in arrays.items() if name.startswith(f"{prefix}/")}


def get_prefixes(arrays: Mapping[str, NDArray[Any]]) -> set[str]:
    """Returns the prefix of each name, or the name itself if it has none."""
    return {name.partition("/")[0] for name in arrays}


def shapes_of(arrays: Mapping[str, NDArray[Any]]) -> Shapes:
    """Returns each array's shape, by name."""
    return {name: value.shape for name, value in arrays.items()}


def select_weight_shapes(arrays: Mapping[str, NDArray[Any]]) -> Shapes:
    """Returns the shapes of the arrays under WEIGHTS, by their full names."""
    return {name: value.shape for name, value in arrays.items() if name.startswith(f"{WEIGHTS}/")}


def require_shapes(arrays: Mapping[str, NDArray[Any]], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raises InvalidReplyError unless `arrays` has exactly the names and shapes in `shapes`."""
    for name in sorted(arrays.keys() | shapes.keys()):
        shape, expected = arrays[name].shape if name in arrays else "missing", shapes.get(name, "nothing")
        if shape != expected:
            raise InvalidReplyError(f"sent '{name}' as {shape}, where {expected} was expected")


def require_finite(arrays: Mapping[str, NDArray[Any]]) -> None:
    """Raises InvalidReplyError for a non-numeric or non-finite value, or a negative BatchNorm variance."""
    for name, value in arrays.items():
        if value.dtype.kind not in "fiub" or not np.isfinite(value).all():
            raise InvalidReplyError(f"sent NaN or infinity in '{name}'")
        if name.endswith("running_var") and name.startswith(WEIGHTS) and (value < 0).any():
            raise InvalidReplyError(f"sent a negative variance in '{name}'")


def average_models(
    models: Sequence[Arrays], weights: Sequence[float], sensor_masks: Sequence[Sequence[bool]]
) -> Arrays:
    """Returns the weighted mean of unprefixed arrays, summed in float64 and in the order of `models`.

    `sensor_masks` has shape (model_count, sensor_count). A sensor's branch is averaged over the models whose
    mask includes that sensor, if any does.
    """
    mean = {}
    for name, first in models[0].items():
        shares = np.array(weights, np.float64)
        if name.startswith("branches.") and all(len(mask) for mask in sensor_masks):
            has_sensor = np.array([mask[int(name.split(".")[1])] for mask in sensor_masks])
            shares = shares * has_sensor if has_sensor.any() else shares
        total = np.zeros(first.shape, np.float64)
        for model, share in zip(models, shares / shares.sum(), strict=True):
            total += share * model[name]
        mean[name] = total.astype(first.dtype)
    return mean
