"""Formats a run's result as text: its scores, and their limits."""

from collections.abc import Mapping
from functools import partial
from statistics import mean
from typing import Any

from fedslim_app.results.change_summary import format_changes
from fedslim_app.results.stages import format_stage_qualifier
from strategies.runtime.events import format_percent
from tasks.errors import format_truncated_list
from tasks.readers.listing import format_plain_table

type Result = Mapping[str, Any]
MIN_TRANSFER_RECALL = 0.7  # the recall elsewhere below which a site can't rely on another's recordings
MAX_TABLE_SITES, MAX_TABLE_CLASSES = 12, 36  # a larger table does not fit a terminal
UNTESTED = "untested"
_format_list = partial(format_truncated_list, max_count=6)


def format_verdict(result: Result) -> str:
    """Returns a result's scores and stages in one line."""
    rare_recall = f", rare recall {format_percent(result['rare_recall'])}" if result["rare_classes"] else ""
    split = f"Simulated {result['split']}" if result["simulated"] else result["split"].capitalize()
    stages = format_stage_qualifier(result) or ", ".join(result["stages"])
    return (
        f"{split} set: accuracy {format_percent(result['accuracy'])}, "
        f"macro-F1 {format_percent(result['macro_f1'])}{rare_recall}, "
        f"with {result['parameters']:,} parameters."
    ) + (f" Stages: {stages}." if stages else "")


def format_transfer_warnings(result: Result) -> list[str]:
    """Returns lines on the faults whose recall is low or unmeasured at sites that did not train on them."""
    faults = {name: value for name, value in result["recall_elsewhere"].items() if name != result["healthy"]}
    recalls, lines = {name: value for name, value in faults.items() if value is not None}, []
    advice = "" if result["uses_symptoms"] else " Give each machine's `rpm` and `bearing`."
    if recalls and mean(recalls.values()) < MIN_TRANSFER_RECALL:
        lines.append(
            "Warning: faults don't carry over between these sites. At a site without its own recordings of "
            f"a fault, recall is {format_percent(mean(recalls.values()))}.{advice}"
        )
    elif low_recalls := [
        f"{name} ({format_percent(value)})" for name, value in recalls.items() if value < MIN_TRANSFER_RECALL
    ]:
        lines.append(
            f"Warning: recall is low at a site without its own recordings of {_format_list(low_recalls)}, "
            f"so that does not carry over.{advice}"
        )
    if untested_faults := [name for name in faults if name not in recalls]:
        lines.append(
            f"Nothing here shows that {_format_list(untested_faults)} would carry over to another site's "
            "machine. Each was tested only on the machines that gave its training recordings."
        )
    return lines


def format_recall_cell(result: Result, site: str, name: str) -> str:
    """Returns one site's recall of the class `name`. An asterisk marks a class that it did not train on."""
    recall = result["recall_by_site"][site][name]
    is_unseen = site != "test" and not result["sites"].get(site, {}).get("windows", {}).get(name)
    return UNTESTED if recall is None else f"{recall:.0%}{'*' if is_unseen else ''}"


def list_verdict_lines(result: Result) -> list[str]:
    """Returns the verdict, any changes from a parent run, and the transfer warnings."""
    return [format_verdict(result), *format_changes(result), *format_transfer_warnings(result)]


def format_full_verdict(result: Result) -> str:
    """Returns the verdict's lines, and the recall by site and class if that fits a terminal."""
    lines, sites = list_verdict_lines(result), list(result["recall_by_site"])
    if 0 < len(sites) <= MAX_TABLE_SITES and len(result["classes"]) <= MAX_TABLE_CLASSES:
        cells = {
            name: [format_recall_cell(result, site, name) for site in sites] for name in result["classes"]
        }
        rows = [[name, *cells[name], format_percent(result["recall_elsewhere"][name])] for name in cells]
        lines += ["", format_plain_table(["Recall", *sites, "Elsewhere"], rows)]
        lines.append("Elsewhere is the recall at a site without its own recordings of that class.")
        if any("*" in cell for row in cells.values() for cell in row):
            lines.append("* The site did not train on this class.")
        lines.append("")
    return "\n".join(lines)
