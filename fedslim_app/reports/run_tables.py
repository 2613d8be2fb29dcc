"""The tables of a run's result."""

from collections.abc import Mapping, Sequence

from fedslim_app.reports.run_figures import Result, count_training_windows
from fedslim_app.reports.tables import Entry, Table, format_number, format_percent
from fedslim_app.results.score_names import SCORES
from fedslim_app.results.summary import UNTESTED, format_recall_cell

# By the key in result.json, or in its `cost`.
COST_NAMES = {
    "parameters": "Parameters",
    "nonzero_parameters": "Non-zero parameters",
    "onnx_bytes": "Bytes of model.onnx",
    "memory_bytes": "Bytes of memory",
    "flops": "FLOPs a window",
    "latency_us": "Microseconds a window",
    "upload_bytes": "Bytes up",
    "download_bytes": "Bytes down",
    "traffic_bytes": "Bytes in all",
    "trained_windows": "Trained windows",
    "rounds": "Rounds",
    "seconds": "Seconds",
}
COST_CAPTION = (
    "Bytes up and down are for one site and one round, and bytes in all are both, over the whole run. "
    "Trained windows are those through the optimiser, "
    "over all sites and rounds. Latency is ONNX Runtime's on one thread of the machine that ran this."
)
MAX_PAGE_CELLS = 5000  # a larger table is only written to tables/


def _format_caption(result: Result, caption: str = "") -> str:
    return f"Simulated data. {caption}" if result["simulated"] else caption


def build_score_table(result: Result) -> Table:
    """Tabulates the scores and sizes of the final model and of any teacher."""
    models = {"Final model": result} | ({"Teacher": result["teacher"]} if result["teacher"] else {})
    keys = [key for key in SCORES if result[key] is not None]
    rows: list[list[Entry]] = [
        [name, *(format_percent(model[key]) for key in keys), format_number(model["parameters"])]
        for name, model in models.items()
    ]
    columns = ["Model", *(SCORES[key] for key in keys), "Parameters"]
    caption = "The mean of the sites' own models." if result["personal_models"] else ""
    return Table("scores", columns, rows, _format_caption(result, caption))


def build_class_table(result: Result) -> Table:
    """Tabulates each class's recall and its number of test windows."""
    model_count = len(result["personal_models"]) or 1
    independent_counts = result["independent_test_windows"] or {}
    rows = [
        [
            name,
            "rare" if name in result["rare_classes"] else "",
            format_percent(result["recall"][name]),
            format_number(sum(counts) / model_count),
            format_number(independent_counts.get(name)),
        ]
        for name, counts in zip(result["classes"], result["confusion"], strict=True)
    ]
    caption = "Windows that overlap are not separate evidence: "
    caption += "go by the last column." if independent_counts else "sites don't report how many do."
    columns = ["Class", "Kind", "Recall", "Test windows", "Non-overlapping"]
    return Table("classes", columns, rows, _format_caption(result, caption), text_column_count=2)


def build_site_recall_table(result: Result) -> Table:
    """Tabulates the recall by site and class, below a row of `recall_elsewhere`."""
    classes = result["classes"]
    recalls = [result["recall_elsewhere"][name] for name in classes]
    rows = [["Elsewhere", *(UNTESTED if recall is None else f"{recall:.0%}" for recall in recalls)]]
    for site in result["recall_by_site"]:
        rows.append([site, *(format_recall_cell(result, site, name) for name in classes)])
    caption = _format_caption(
        result,
        "Recall on each site's machines. A star marks a class that the site did not train on. "
        "The first row is the recall at a site whose own recordings of the class are left out.",
    )
    is_on_page = len(rows) * len(classes) <= MAX_PAGE_CELLS
    return Table("recall-by-site", ["Site / class", *classes], rows, caption, is_on_page=is_on_page)


def build_sensor_table(result: Result) -> Table | None:
    """Tabulates the accuracy with subsets of the sensors. Returns None if that was not measured."""
    if not (accuracy := result["accuracy_by_sensors"]):
        return None
    cases = {"All": accuracy["all"], "One dropped at random": accuracy["one_dropped"]}
    cases |= {f"{name} alone": value for name, value in accuracy["alone"].items()}
    rows = [(name, format_percent(value)) for name, value in cases.items()]
    return Table("sensors", ["Sensors", "Accuracy"], rows, _format_caption(result, "When sensors fail."))


def build_site_table(result: Result) -> Table:
    """Tabulates each site's sensors, training data and accuracy."""
    columns, rows = ["Site", "Sensors", "Classes", "Training windows", "Validation accuracy"], []
    if personal_models := result["personal_models"]:
        columns.append("Test accuracy of its own model")
    for name, site in result["sites"].items():
        counts = site["windows"].values()
        row = [name, ", ".join(site["sensors"]), sum(map(bool, counts)), format_number(sum(counts))]
        row.append(format_percent(site["validation_accuracy"]))
        if personal_models:
            row.append(format_percent(personal_models.get(name, {}).get("accuracy")))
        rows.append(row)
    return Table("sites", columns, rows, _format_caption(result), text_column_count=2)


def build_cost_table(result: Result) -> Table:
    """Tabulates those of COST_NAMES that the run measured."""
    costs = {**result, **(result["cost"] or {})}
    rows = [(name, format_number(costs[key])) for key, name in COST_NAMES.items() if key in costs]
    caption = COST_CAPTION + ("" if result["cost"] else " Export was off, so latency was not measured.")
    return Table("costs", ["Cost", "Amount"], rows, caption)


def build_heatmap_tables(result: Result) -> list[Table]:
    """Tabulates the confusion matrix and the class distribution, which the page shows only as figures."""

    def build_table(name: str, row_title: str, counts: Mapping[str, Sequence[int]]) -> Table:
        rows: list[list[Entry]] = [[label, *row] for label, row in counts.items()]
        columns = [f"{row_title} / class", *result["classes"]]
        return Table(name, columns, rows, _format_caption(result), is_on_page=False)

    return [
        build_table("confusion", "True", dict(zip(result["classes"], result["confusion"], strict=True))),
        build_table("holdings", "Site", count_training_windows(result)),
    ]
