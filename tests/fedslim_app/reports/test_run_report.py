import csv
import html
import re
from types import SimpleNamespace

import numpy as np
from report_helpers import MARKUP_NAMES, build_result, list_figures, read_csv_rows

from fedslim_app.reports.page import SIMULATED_WARNING
from fedslim_app.reports.run_report import MAX_LEADING_NOTES, PRESERVATION_WARNING, write_run_report
from fedslim_app.results.run_directory import RunDirectory
from tasks.data.task import Task

HISTORY = [
    {"round": 1, "validation_accuracy": 0.5, "validation_macro_f1": 0.4, "validation_rare_recall": None}
]
IDENTITY_NETWORK = SimpleNamespace(
    compute_features=lambda samples: [samples[:, 0]], spec=SimpleNamespace(model="cnn")
)
BASIC_FIGURES = {"confusion", "recall", "holdings", "site-accuracy", "learning-curves"}


def render_report(directory, result, windows_per_class=4):
    classes, random = result["classes"], np.random.default_rng(0)
    task = Task(classes=classes, sensors=["s"], sample_rate=1, window=12, rare_classes=result["rare_classes"])
    clips = []
    for label, name in enumerate(classes):
        samples, labels = random.normal(size=(windows_per_class, 1, 12)), np.full(windows_per_class, label)
        clips.append(SimpleNamespace(label=name, windows=SimpleNamespace(samples=samples, labels=labels)))
    test_set = SimpleNamespace(site=SimpleNamespace(task=task), clips=clips, get_windows=lambda clip: clip)
    write_run_report(RunDirectory(directory), result, HISTORY, IDENTITY_NETWORK, test_set)
    return (directory / "report.html").read_text()


def test_run_report_is_self_contained(run):
    result = run(report=True)
    directory = result["folder"]
    page = (directory / "report.html").read_text()
    assert list_figures(directory) == BASIC_FIGURES | {"fusion-weights", "gates", "response-map", "t-sne"}
    assert re.findall(r'(?:src|href)="([^,"]*)', page) == ["data:image/png;base64"] * 9
    assert page.index(f"{result['accuracy']:.1%}") < page.index(SIMULATED_WARNING) < page.index("<img")
    final_model, teacher = read_csv_rows(directory / "tables/scores.csv")
    assert float(final_model["Accuracy"]) == result["accuracy"]
    assert int(teacher["Parameters"]) == result["teacher"]["parameters"]
    confusion = [list(row.values())[1:] for row in read_csv_rows(directory / "tables/confusion.csv")]
    assert np.array(confusion, int).tolist() == result["confusion"]


def test_run_report_escapes_user_text(tmp_path):
    result = build_result(MARKUP_NAMES, MARKUP_NAMES, scenario="<script>", notes=["<script>"])
    page = render_report(tmp_path, result)
    assert "<script" not in page
    assert all(name in html.unescape(page) for name in MARKUP_NAMES)
    assert all(re.fullmatch(r"[a-z.-]+", path.name) for path in tmp_path.rglob("*"))
    lines = [line for path in tmp_path.glob("tables/*.csv") for line in path.read_text().splitlines()]
    cells = {cell for row in csv.reader(lines) for cell in row}
    assert "'=1+1" in cells and not any(cell.startswith("=") for cell in cells)


def test_run_report_handles_missing_scores_and_orders_warnings(tmp_path):
    missing = {"rare_classes": [], "rare_recall": None, "independent_test_windows": None}
    notes = [f"note {index}" for index in range(MAX_LEADING_NOTES)]
    page = render_report(tmp_path, build_result(**missing, preservation={"met": False}, notes=notes), 0)
    positions = [page.index(text) for text in (PRESERVATION_WARNING, *notes[:-1], "<h2>", notes[-1])]
    assert positions == sorted(positions)
    assert "Rare recall" not in page
    assert list_figures(tmp_path) == BASIC_FIGURES


def test_run_report_stays_small_with_many_sites_and_classes(tmp_path):
    classes, sites = [f"class-{index}" for index in range(40)], [f"site-{index}" for index in range(1000)]
    result = build_result(classes, sites, fusion_weights={site: [0.001] * 40 for site in sites})
    page = render_report(tmp_path, result)
    assert len(page) < 2_000_000
    assert "16 of 40" in page and "Site / class" not in page
    assert [row["Site / class"] for row in read_csv_rows(tmp_path / "tables/holdings.csv")] == [
        *sites,
        "server",
    ]
