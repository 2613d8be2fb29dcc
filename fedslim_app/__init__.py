"""The Flower apps, with their runs, reports and labs.

A lab's run brings this code to its sites, where pip has not checked its requirements. So the import checks
them, and this module must remain valid syntax on older Pythons.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

MIN_PYTHON_VERSION, MIN_FLOWER_VERSION = (3, 14), (1, 47)


def _require_version(name: str, installed: tuple, minimum: tuple) -> None:
    if installed < minimum:
        expected, actual = (".".join(map(str, version[:2])) for version in (minimum, installed))
        raise RuntimeError(
            f"This run needs {name} {expected}, not {actual}. Upgrade fedslim there, and restart it."
        )


def _require_unshadowed_packages() -> None:
    """Raises ImportError if a user's module, such as a `tasks.py`, shadows a package of fedslim."""
    for name in ("simulations", "strategies", "tasks"):
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).parent != Path(__file__).parent.with_name(name):
            raise ImportError(f"{spec.origin} hides fedslim's own package `{name}`. Rename it.")


_require_version("Python", tuple(sys.version_info), MIN_PYTHON_VERSION)
if _flower := sys.modules.get("flwr"):  # as at every site; `predict` and `monitor` need no Flower
    _require_version("Flower", tuple(map(int, _flower.__version__.split(".")[:2])), MIN_FLOWER_VERSION)
_require_unshadowed_packages()
