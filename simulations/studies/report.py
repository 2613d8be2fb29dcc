"""A comparison's report, as a page and in the terminal."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fedslim_app.reports.drawing import apply_report_style
from fedslim_app.reports.page import DEVELOPMENT_WARNING, SIMULATED_WARNING, Page, Part, Section, write_report
from fedslim_app.reports.tables import replace_unprintable
from simulations.studies import report_figures as figures
from simulations.studies import report_findings as findings
from simulations.studies import report_tables as tables
from simulations.studies.study import Arm, Plan
from simulations.studies.summary import SettingResults, list_rows
from tasks.readers.listing import format_plain_table

MAX_PLOTTED_SETTINGS, MAX_RUN_NOTES = 3, 100
TERMINAL_COLUMNS = ("Method", "Seeds", "Accuracy", "Macro-F1", "Rare recall", "Parameters", "Trained windows")


def _plot_trade_offs(groups: Sequence[SettingResults]) -> list[Part]:
    parts: list[Part] = []
    if len(groups) > MAX_PLOTTED_SETTINGS:
        parts.append(f"These show the first {MAX_PLOTTED_SETTINGS} of {len(groups)} settings.")
    for number, group in enumerate(groups[:MAX_PLOTTED_SETTINGS], 1):
        suffix = f"-{number}" if len(groups) > 1 else ""
        parts += [figures.plot_seeds(group, suffix), figures.plot_radar(group, suffix)]
        parts += [figures.plot_score_against_cost(cost, group, suffix) for cost in figures.COST_AXES]
    return parts


def _plot_sweeps(plan: Plan, groups: Sequence[SettingResults]) -> list[Part]:
    keys = dict.fromkeys(key for cell in plan.cells for key in cell.arm.setting | cell.arm.tuning)
    charts = [figures.plot_sweep(key, score, groups) for key in keys for score in findings.VERDICT_SCORES]
    advice = "Noise was not varied. For accuracy against noise, add --sweep snr-db=-4,0,4,8."
    return [*charts, advice if keys.keys().isdisjoint(figures.NOISE_KEYS) else None]


def _list_run_notes(groups: Sequence[SettingResults]) -> list[str]:
    """Lists each distinct note once, after the label of the first run that has it."""
    lines: dict[str, str] = {}
    for row in list_rows(groups):
        for note, label in row.notes.items():
            lines.setdefault(note, f"{label}: {note}")
    notes = list(lines.values())
    if len(notes) > MAX_RUN_NOTES:
        notes[MAX_RUN_NOTES:] = [f"{len(notes) - MAX_RUN_NOTES} more are in the runs' result.json."]
    return notes


def write_study_report(
    path: Path, plan: Plan, groups: Sequence[SettingResults], failures: Mapping[str, str]
) -> None:
    """Writes the page to `path`, with figures/ and tables/. `failures` has causes by cell label."""
    conditions = {
        SIMULATED_WARNING: any(group.simulated for group in groups),
        DEVELOPMENT_WARNING: any(group.split != "test" for group in groups),
        f"{len(failures)} of {len(plan.cells)} runs failed, and are in no table or figure.": bool(failures),
    }
    with apply_report_style():
        trade_offs, sweeps = _plot_trade_offs(groups), _plot_sweeps(plan, groups)
    scores: list[Part] = [*plan.notes, findings.describe_unequal_training(groups)]
    scores += dict.fromkeys(map(findings.describe_test_set, groups))
    scores += [tables.build_score_table(groups), *tables.build_accuracy_tables(groups)]
    qualifiers = {row.arm.stage_qualifier for row in list_rows(groups) if row.role == "lead"}
    lead_name = Arm(plan.lead_strategy, "", {}, {}, qualifiers.pop() if len(qualifiers) == 1 else "").method
    page = Page(
        title=f"{lead_name} compared, on {', '.join(dict.fromkeys(group.scenario for group in groups))}",
        subtitle=plan.description,
        verdict=findings.list_verdicts(groups) or [f"No run of {plan.lead_strategy} finished."],
        warnings=[text for text, applies in conditions.items() if applies] + findings.list_warnings(groups),
        sections=[
            Section("Scores", scores),
            Section("Trade-offs", trade_offs),
            Section("Noise and other swept settings", sweeps),
            Section("Paired tests", [tables.build_test_table(groups)]),
            Section("Size, latency and traffic", [tables.build_cost_table(groups)]),
            Section("Failed runs", [f"{label}: {cause}" for label, cause in failures.items()]),
            Section("Notes from the runs", _list_run_notes(groups)),
        ],
    )
    write_report(path, page)


def format_terminal_summary(plan: Plan, groups: Sequence[SettingResults]) -> str:
    """Returns each setting's main scores as plain text, and the findings under them."""
    lines = []
    for group in groups:
        table = tables.build_score_table([group])
        indices = [index for index, name in enumerate(table.columns) if name in TERMINAL_COLUMNS]
        header, *rows = ([str(row[index]) for index in indices] for row in (table.columns, *table.rows))
        heading = (f"At {group.setting}: " if group.setting else "") + findings.describe_test_set(group)
        lines += ["", replace_unprintable(heading), format_plain_table(header, rows)]
    notes = [*findings.list_verdicts(groups), *findings.list_warnings(groups), *plan.notes]
    return "\n".join([*lines, "", *map(replace_unprintable, notes)])
