"""Recordings that a program passes as arrays."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tasks.errors import FedslimError
from tasks.readers.assemble import assemble_signal
from tasks.readers.containers import split_matrix
from tasks.readers.signal import Signal

Samples = Any  # whatever NumPy can make an array of, a dict of such by channel, or a DataFrame


def to_named_arrays(samples: Samples) -> dict[str, np.ndarray]:
    """Returns a dict's or DataFrame's channels by name, or else the whole array under an empty name."""
    is_named = isinstance(samples, Mapping) or hasattr(samples, "columns")
    try:
        items = samples.items() if is_named else [("", samples)]
        arrays = {str(name): np.asarray(values) for name, values in items}
    except ValueError as error:
        raise FedslimError(f"The array cannot be read: {error}") from None
    if not arrays or any(array.dtype.kind not in "iuf" for array in arrays.values()):
        dtypes = [str(array.dtype) for array in arrays.values()]
        raise FedslimError(
            f"The recording has dtypes {dtypes}; expected real numbers, in an array or a dict."
        )
    shapes = [array.shape for array in arrays.values()]
    if is_named and (len(set(shapes)) > 1 or len(shapes[0]) != 1):
        raise FedslimError(f"The channels have shapes {shapes}; expected vectors of one length.")
    return arrays


def convert_to_signal(samples: Samples, requested_names: Sequence[str] = ()) -> Signal:
    """Opens an array as `read_signal` opens a file."""
    columns = [column for item in to_named_arrays(samples).items() for column in split_matrix(*item)]
    try:
        return assemble_signal(Path("array"), columns, requested_names, [])
    except FedslimError as error:
        raise FedslimError(f"array: {error}") from error
