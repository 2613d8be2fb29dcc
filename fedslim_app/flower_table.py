"""Rewrites the last table of pyproject.toml from the settings: `make flower-table`."""

from pathlib import Path

import tomli_w

from fedslim_app.settings import KEYS
from strategies.settings import KEY_ALIASES, UNSET

HEADING = "[tool.flwr.app.config]\n"


def update_config_table(pyproject: str) -> str:
    """Returns `pyproject` with every key declared, as Flower requires, and unset, so that defaults apply."""
    table = dict.fromkeys([*KEY_ALIASES, *KEYS], UNSET)
    return pyproject.partition(HEADING)[0] + HEADING + tomli_w.dumps(table)


if __name__ == "__main__":
    path = Path("pyproject.toml")
    path.write_text(update_config_table(path.read_text()))
