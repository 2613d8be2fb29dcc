"""Federated fault diagnosis for motors and bearings.

    run = fedslim.run(data="recordings/", engine="inprocess", out="runs/a")
    answer = fedslim.load("runs/a").diagnose("pump.wav")

Each function loads what it needs when it is first used, so diagnosing imports neither torch nor Flower.
"""

from importlib import import_module
from typing import TYPE_CHECKING

import fedslim_app  # noqa: F401  (fails clearly if a user's module hides one of fedslim's packages)

if TYPE_CHECKING:
    from fedslim.models import Model, load, monitor
    from fedslim.runs import Run, compare, run
    from tasks.errors import FedslimError
    from tasks.inference.diagnoser import Diagnosis
    from tasks.monitoring.history import History, Verdict

__all__ = [
    "Diagnosis",
    "FedslimError",
    "History",
    "Model",
    "Run",
    "Verdict",
    "compare",
    "load",
    "monitor",
    "run",
]
_MODULES = {
    "Diagnosis": "tasks.inference.diagnoser",
    "FedslimError": "tasks.errors",
    **dict.fromkeys(("History", "Verdict"), "tasks.monitoring.history"),
    **dict.fromkeys(("Model", "load", "monitor"), "fedslim.models"),
    **dict.fromkeys(("Run", "compare", "run"), "fedslim.runs"),
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'fedslim' has no attribute '{name}'")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
