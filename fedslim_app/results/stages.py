"""Names the stages that a run executed."""

from collections.abc import Mapping
from typing import Any

from strategies.relation_kd import STATISTICS_STAGE


def format_stage_qualifier(result: Mapping[str, Any]) -> str:
    """Returns the qualifier of a strategy's name for a run with no teacher and student, or else ""."""
    return f"{STATISTICS_STAGE} only" if result["stages"] == [STATISTICS_STAGE] else ""


def format_method_name(result: Mapping[str, Any]) -> str:
    """Returns the strategy's name with its qualifier, as in "relation-kd (statistics only)"."""
    qualifier = format_stage_qualifier(result)
    return f"{result['strategy']} ({qualifier})" if qualifier else str(result["strategy"])
