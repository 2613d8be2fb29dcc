"""Process-wide settings that apply inside `process_settings` and are restored afterwards."""

import ctypes
import gc
import logging
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec

# The libraries read these when they are imported.
OFFLINE_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "ORT_DISABLE_TELEMETRY": "1",
}
# Importing torch creates a million objects, which the default threshold would scan again and again.
GC_THRESHOLD = 100_000
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
MIB = 1 << 20
# glibc returns each step's activations to the system, and faulting them back in can double a step.
RETAINING_MALLOC_OPTIONS = {M_MMAP_THRESHOLD: 32 * MIB, M_TRIM_THRESHOLD: 256 * MIB, M_TOP_PAD: 64 * MIB}
# glibc's options can't be queried. These are the values that it adapts to once large arrays are freed.
DEFAULT_MALLOC_OPTIONS = {M_TRIM_THRESHOLD: 64 * MIB, M_TOP_PAD: MIB // 8}

_lock = threading.RLock()
_entry_count = 0
_restore_callbacks: dict[str, Callable[[], object]] = {}


def register_restore_callback(setting: str, callback: Callable[[], object]) -> None:
    """Registers `callback` to run when `process_settings` exits. Only the first for a `setting` is kept."""
    with _lock:
        if _entry_count:
            _restore_callbacks.setdefault(setting, callback)


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in saved.items() if os.environ.get(name) != value})


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _set_allocator(options: dict[int, int]) -> None:
    if library := _load_glibc():
        for option, value in options.items():
            library.mallopt(option, value)


def enable_memory_retention() -> None:
    """Makes glibc keep large freed blocks for reuse, until `process_settings` exits."""
    register_restore_callback("allocator", partial(_set_allocator, DEFAULT_MALLOC_OPTIONS))
    _set_allocator(RETAINING_MALLOC_OPTIONS)


def _limit_blas_threads() -> None:
    """Limits BLAS to one thread. Sites run in parallel, and contending BLAS threads are much slower."""
    if "numpy" not in sys.modules:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
    elif find_spec("threadpoolctl"):  # The edge install lacks it, and runs no sites
        from threadpoolctl import threadpool_limits

        register_restore_callback("blas", threadpool_limits(1, "blas").restore_original_limits)


def disable_flower_logging() -> None:
    """Sets Flower's logger to ERROR until `process_settings` exits. Flower must already be imported."""
    logger = logging.getLogger("flwr")
    register_restore_callback("flower logger", partial(logger.setLevel, logger.level))
    logger.setLevel(logging.ERROR)


@contextmanager
def process_settings() -> Iterator[None]:
    """Disables the libraries' telemetry and tunes GC and BLAS. It is reentrant and thread-safe."""
    global _entry_count
    with _lock:
        _entry_count += 1
        if _entry_count == 1:
            register_restore_callback("environment", partial(_restore_environment, dict(os.environ)))
            register_restore_callback("collector", partial(gc.set_threshold, *gc.get_threshold()))
            register_restore_callback("path", partial(sys.path.__setitem__, slice(None), list(sys.path)))
            os.environ.update(OFFLINE_ENVIRONMENT)
            gc.set_threshold(GC_THRESHOLD)
            _limit_blas_threads()
    try:
        yield
    finally:
        with _lock:
            _entry_count -= 1
            while not _entry_count and _restore_callbacks:
                _restore_callbacks.popitem()[1]()
