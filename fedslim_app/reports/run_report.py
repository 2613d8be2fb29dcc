"""A run's report: the verdict and its warnings, then the figures and tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedslim_app.reports import run_figures as figures
from fedslim_app.reports import run_tables as tables
from fedslim_app.reports.drawing import apply_report_style
from fedslim_app.reports.feature_figures import plot_features
from fedslim_app.reports.page import DEVELOPMENT_WARNING, SIMULATED_WARNING, Page, Section, write_report
from fedslim_app.reports.run_figures import MAIN_SCORES, Result, drop_missing
from fedslim_app.results.change_summary import format_changes
from fedslim_app.results.run_directory import RunDirectory
from fedslim_app.results.stages import format_method_name
from fedslim_app.results.summary import format_transfer_warnings, format_verdict
from tasks.diagnosis.evaluation import TestSet
from tasks.models.stored import StoredNetwork

MAX_LEADING_NOTES = 6  # below the verdict; each of 1,000 sites may have a note
PRESERVATION_WARNING = (
    "The preservation check was NOT met: validation does not show the student to be as good as its teacher."
)


def _list_verdict_lines(result: Result) -> list[str]:
    lines = [format_verdict(result), *format_changes(result), *format_transfer_warnings(result)]
    recall = drop_missing(result["recall"])
    if recall and recall[weakest_class := min(recall, key=recall.__getitem__)] < 1:
        lines.append(f"The weakest class is {weakest_class}, with a recall of {recall[weakest_class]:.1%}.")
    if window_counts := result["independent_test_windows"]:
        lines.append(
            f"This is one seed, on {sum(window_counts.values()):,} non-overlapping test windows; the class "
            f"with the fewest has {min(window_counts.values()):,}."
        )
    else:
        lines.append("This is one seed, on the windows that each site held out.")
    return lines


def _format_key_figures(result: Result) -> dict[str, str]:
    names = MAIN_SCORES | {"unknown_rate": "Recordings answered unknown"}
    key_figures = {name: f"{result[key]:.1%}" for key, name in names.items() if result[key] is not None}
    key_figures["Parameters"] = f"{result['parameters']:,.0f}"
    if result["cost"]:
        key_figures["A diagnosis takes"] = f"{result['cost']['latency_us'] / 1000:.2f} ms"
    key_figures["A site sends and receives"] = f"{result['traffic_bytes'] / 1000:,.1f} kB"
    return key_figures


def write_run_report(
    run_directory: RunDirectory,
    result: Result,
    history: Sequence[Mapping[str, Any]],
    network: StoredNetwork,
    test_set: TestSet,
) -> None:
    """Writes report.html, figures/ and tables/. `history` has a row for each round."""
    notes = result["notes"]
    if (result.get("preservation") or {}).get("met") is False:
        notes = [PRESERVATION_WARNING, *notes]
    conditions = {SIMULATED_WARNING: result["simulated"], DEVELOPMENT_WARNING: result["split"] != "test"}
    warnings = [text for text, applies in conditions.items() if applies] + notes[:MAX_LEADING_NOTES]
    if trailing_notes := notes[MAX_LEADING_NOTES:]:
        warnings.append(f"{len(trailing_notes)} more notes are at the end of this page.")
    with apply_report_style():
        class_charts = [figures.plot_confusion_matrix(result), figures.plot_class_recall(result)]
        site_charts = [figures.plot_class_distribution(result), figures.plot_site_accuracy(result)]
        learning_curves = figures.plot_learning_curves(result, history)
        method_charts = [figures.plot_fusion_weights(result), figures.plot_gates(result)]
        feature_charts = plot_features(network, test_set, simulated=result["simulated"])
    score_tables = [tables.build_score_table(result), tables.build_class_table(result)]
    uploads = f"Sites upload {' and '.join(result['uploads']) or 'no arrays'}, besides counts."
    rounds = "1 round" if result["rounds"] == 1 else f"{result['rounds']} rounds"
    page = Page(
        title=f"{format_method_name(result)} on {result['scenario']}",
        subtitle=(
            f"Model {result['model']}, {len(result['sites']):,} sites, {len(result['classes'])} classes, "
            f"{rounds}, seed {result['seed']}, windows of {result['window']:,} samples "
            f"at {result['sample_rate']:,g} Hz"
        ),
        verdict=_list_verdict_lines(result),
        warnings=warnings,
        key_figures=_format_key_figures(result),
        sections=[
            Section("Where each class was tested", [tables.build_site_recall_table(result)]),
            Section("Diagnosis", [*class_charts, *score_tables, tables.build_sensor_table(result)]),
            Section(
                "Sites", [*site_charts, tables.build_site_table(result), *tables.build_heatmap_tables(result)]
            ),
            Section("Training", [learning_curves, *method_charts]),
            Section("Features", feature_charts),
            Section("Size, latency and traffic", [uploads, tables.build_cost_table(result)]),
            Section("Further notes", trailing_notes),
        ],
    )
    write_report(run_directory.report, page)
