"""Synthetic results for the tests of run reports and study reports."""

import csv

import numpy as np

from tasks.files import FORMAT_VERSION

# Text that is markup in HTML, CSV, Markdown or LaTeX. Matplotlib would raise if it parsed the last as math.
MARKUP_NAMES = ["<script>", "=1+1", "$x$", "a|b", "_%&", "[a](b) *c* `d`", "../轴承", r"$\nothing{$"]


def build_result(classes=("a", "b"), sites=("x", "y"), **overrides):
    """Returns the content of a result.json in which the last class is rare."""
    window_counts = dict.fromkeys(classes, 4)
    return {
        **dict.fromkeys(("accuracy", "macro_precision", "macro_f1", "rare_recall"), 0.5),
        **dict.fromkeys(("parameters", "nonzero_parameters", "trained_windows", "upload_bytes"), 1000),
        **{"traffic_bytes": 2000, "download_bytes": 1000, "unknown_rate": 0.1, "healthy": None},
        **{"scenario": "rig", "strategy": "fedavg", "model": "cnn", "seed": 0, "split": "test", "rounds": 1},
        **{"simulated": False, "window": 256, "sample_rate": 8000.0, "uploads": ["weights"], "notes": []},
        **{"teacher": None, "cost": None, "personal_models": {}, "accuracy_by_sensors": {}, "stages": []},
        "format_version": FORMAT_VERSION,
        "uses_symptoms": False,
        "classes": list(classes),
        "rare_classes": [classes[-1]],
        "recall": dict.fromkeys(classes, 0.5),
        "confusion": np.eye(len(classes), dtype=int).tolist(),
        "independent_test_windows": window_counts,
        "calibration_windows": window_counts,
        "recall_by_site": {site: dict.fromkeys(classes, 0.5) for site in sites},
        "recall_elsewhere": dict.fromkeys(classes),
        "sites": {
            site: {"windows": window_counts, "sensors": ["s"], "validation_accuracy": 0.9} for site in sites
        },
        **overrides,
    }


def list_figures(directory):
    return {path.stem for path in (directory / "figures").iterdir()}


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))
