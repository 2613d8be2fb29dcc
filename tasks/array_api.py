"""Dispatch for functions that run on NumPy arrays, on traced arrays and on torch tensors."""

from importlib import import_module
from typing import Any

import numpy as np

Array = Any  # a NumPy array, a torch tensor, or a traced array that implements NumPy's protocols


def get_namespace(array: Array) -> Any:
    """Returns the array API namespace of `array`. Traced arrays use NumPy's."""
    # `array_api_compat.array_namespace` would import every NumPy submodule, which takes 0.3 s.
    return import_module("array_api_compat.torch") if hasattr(array, "requires_grad") else np
