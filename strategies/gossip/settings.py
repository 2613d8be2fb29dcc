"""The settings of gossip."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from strategies.settings import MethodSettings


class GossipSettings(MethodSettings):
    """The settings of `gossip`."""

    defaults: ClassVar[Mapping[str, object]] = {
        "model": "lt-small",
        "rounds": 20,
        "learning-rate": 1e-2,
        "local-epochs": 1,
        "batch-size": 32,
        "schedule": "cosine",
        "augment": False,
        "min-sites": 2,
    }

    participation: float = Field(
        default=0.7, gt=0, le=1, description="The share of sites that train each round"
    )
