"""The figures of a run's result and history. A function returns None if it has nothing to plot."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from fedslim_app.reports import drawing
from fedslim_app.reports.drawing import BLUE, GREY, MAX_TICK_LABELS, ORANGE, Chart, render_chart
from fedslim_app.results.score_names import SCORES

type Result = Mapping[str, Any]  # the content of result.json
MAIN_SCORES = {key: SCORES[key] for key in ("accuracy", "macro_f1", "rare_recall")}


def drop_missing(scores: Mapping[str, float | None]) -> dict[str, float]:
    """Returns the items of `scores` whose value is not None."""
    return {name: score for name, score in scores.items() if score is not None}


def plot_learning_curves(result: Result, history: Sequence[Mapping[str, Any]]) -> Chart | None:
    """Plots MAIN_SCORES on the validation windows against the number of finished rounds."""
    axes, lines = drawing.create_axes(), {}
    for index, (key, name) in enumerate(MAIN_SCORES.items()):
        # A round's scores describe the model that it began with.
        points = [(row["round"] - 1, row[f"validation_{key}"]) for row in history]
        if points := [point for point in points if point[1] is not None]:
            style = drawing.get_series_style(index, markersize=4 if len(points) <= 40 else 0)
            (lines[name],) = axes.plot(*zip(*points, strict=True), **style)
    if not lines:
        return None
    axes.set(xlabel="Rounds finished", ylabel="On the sites' validation windows", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    drawing.set_percent_ticks(axes.yaxis)
    drawing.add_legend(axes, lines, below=True)
    caption = (
        "Sites score the model that each round begins with, so the curves start untrained and end before "
        "the last round. They don't show what is done after the rounds, such as slimming."
    )
    return render_chart(axes, "learning-curves", "Learning curves", caption, simulated=result["simulated"])


def plot_confusion_matrix(result: Result) -> Chart:
    """Plots the confusion matrix, normalised by true class and annotated with window counts."""
    counts, classes = np.array(result["confusion"]), result["classes"]
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    axes = drawing.plot_heatmap(
        shares, ("True class", classes), ("Diagnosis", classes), "Share of the true class", counts, vmax=1
    )
    caption = "Test windows by true class and diagnosis"
    caption += ", summed over the sites' own models." if result["personal_models"] else "."
    return render_chart(axes, "confusion", "Confusion matrix", caption, simulated=result["simulated"])


def plot_class_recall(result: Result) -> Chart | None:
    """Plots the recall of up to MAX_TICK_LABELS classes. The rare and then the worst take precedence."""
    if not (recall := drop_missing(result["recall"])):
        return None
    rare_classes, names = set(result["rare_classes"]), list(recall)
    caption = "The share of each class's test windows that is diagnosed correctly."
    caption += " Rare classes are orange." if rare_classes else ""
    if len(names) > MAX_TICK_LABELS:
        names = sorted(names, key=lambda name: (name not in rare_classes, recall[name]))[:MAX_TICK_LABELS]
        caption += f" Of {len(recall)} classes, the rare and the worst are drawn."
    colours = [ORANGE if name in rare_classes else BLUE for name in names]
    axes = drawing.plot_score_bars({name: recall[name] for name in names}, colours)
    return render_chart(axes, "recall", "Recall per class", caption, simulated=result["simulated"])


def plot_site_accuracy(result: Result) -> Chart | None:
    """Plots each site's validation accuracy: as bars, or beyond MAX_TICK_LABELS sites as a histogram."""
    scores = drop_missing({name: site["validation_accuracy"] for name, site in result["sites"].items()})
    if not scores:
        return None
    if len(scores) <= MAX_TICK_LABELS:
        axes = drawing.plot_score_bars(scores)
    else:
        axes = drawing.create_axes()
        axes.hist(list(scores.values()), bins=25, range=(0, 1), color=BLUE)
        axes.set(xlabel="Accuracy", ylabel="Sites")
        drawing.set_percent_ticks(axes.xaxis)
    caption = "On each site's own validation windows, which cover only the classes that it holds."
    return render_chart(axes, "site-accuracy", "Accuracy per site", caption, simulated=result["simulated"])


def count_training_windows(result: Result) -> dict[str, list[int]]:
    """Returns each site's window counts in class order, and those of any calibration set as `server`."""
    counts = {name: site["windows"] for name, site in result["sites"].items()}
    if any(result["calibration_windows"].values()):
        counts["server"] = result["calibration_windows"]
    return {site: [by_class.get(name, 0) for name in result["classes"]] for site, by_class in counts.items()}


def plot_class_distribution(result: Result) -> Chart:
    """Plots the number of training windows by site and class."""
    by_site = count_training_windows(result)
    counts = np.array(list(by_site.values()))
    sites, classes = ("Site", list(by_site)), ("Class", result["classes"])
    axes = drawing.plot_heatmap(np.ma.masked_equal(counts, 0), sites, classes, "Windows", counts)
    caption = "Training windows. Blank means that the site has never seen the class."
    caption += " The server's are its calibration set." if "server" in by_site else ""
    return render_chart(axes, "holdings", "Who holds which class", caption, simulated=result["simulated"])


def plot_fusion_weights(result: Result) -> Chart | None:
    """Plots the last round's fusion weights by site and class."""
    if not (by_site := result.get("fusion_weights")):
        return None
    weights = np.array(list(by_site.values()))
    sites, classes = ("Site", list(by_site)), ("Class", result["classes"])
    # With many sites, the weight of a rare class's only site would dominate the colour scale.
    max_weight = 1 if len(by_site) <= MAX_TICK_LABELS else float(np.quantile(weights[weights > 0], 0.99))
    axes = drawing.plot_heatmap(weights, sites, classes, "Weight", weights.round(2), vmax=max_weight)
    caption = "How much the server trusted each site about each class, in the last round."
    return render_chart(axes, "fusion-weights", "Fusion weights", caption, simulated=result["simulated"])


def plot_gates(result: Result) -> Chart | None:
    """Plots the student's channel gates in descending order, with one line for each layer."""
    if not (layers := result.get("gates")):
        return None
    axes, lines = drawing.create_axes(), {}
    for index, gates in enumerate(layers):
        ranks, style = range(1, len(gates) + 1), drawing.get_series_style(index, markersize=3)
        (lines[f"Layer {index + 1}"],) = axes.plot(ranks, sorted(gates, reverse=True), **style)
    if preservation := result.get("preservation"):
        lines["Threshold"] = axes.axhline(preservation["threshold"], color=GREY, linestyle="--")
    axes.set(xlabel="Channel, from the most open", ylabel="Gate", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    drawing.add_legend(axes, lines)
    caption = "The student's channel gates, layer by layer and sensor by sensor. Slimming drops the lowest."
    return render_chart(axes, "gates", "Gates", caption, simulated=result["simulated"])
