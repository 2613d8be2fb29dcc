"""The names outside Flower's public API that every engine needs."""

import sys
from typing import Any

from flwr.common.config import get_fused_config
from flwr.common.constant import SUPERLINK_NODE_ID as SUPERLINK_NODE_ID
from flwr.common.constant import ErrorCode as ErrorCode
from flwr.serverapp import Grid

# The keys of Flower's client-side clipping wrappers. Its own mods can't clip a NumPyClient's update.
from flwr.supercore.differential_privacy import KEY_CLIPPING_NORM as KEY_CLIPPING_NORM
from flwr.supercore.differential_privacy import KEY_NORM_BIT as KEY_NORM_BIT

NODE_UNAVAILABLE = ErrorCode.NODE_UNAVAILABLE


def get_run_config(grid: Grid) -> dict[str, Any]:
    """Returns the ServerApp's run config. `Strategy.start` receives a Grid, but no Context."""
    return dict(get_fused_config(grid.run) or grid.run.override_config)


def is_deployed(grid: Grid) -> bool:
    """Returns whether `grid` reaches its nodes through a SuperLink, without importing that Grid's class."""
    module = sys.modules.get("flwr.superlink.grid.http_grid")
    return module is not None and isinstance(grid, module.HttpGrid)
