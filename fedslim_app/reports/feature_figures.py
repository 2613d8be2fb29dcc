"""Figures of the final model's features. They use only windows that the server holds."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from fedslim_app.reports import drawing
from fedslim_app.reports.drawing import Chart, render_chart
from tasks.data.task import UNLABELLED
from tasks.diagnosis.evaluation import TestSet
from tasks.models.stored import StoredNetwork

MIN_WINDOWS, MAX_WINDOWS = 6, 160  # exact t-SNE is quadratic in the window count
MAX_CLASSES = 16  # what a legend holds
PERPLEXITY = 20


def _select_windows(labels: np.ndarray, rare_labels: Sequence[int]) -> list[int]:
    """Returns evenly spaced indices into `labels`, equally many for each class. Rare classes come first."""
    classes = sorted(set(labels.tolist()), key=lambda label: (label not in rare_labels, label))[:MAX_CLASSES]
    selected_indices = []
    for label in classes:
        indices = np.flatnonzero(labels == label)
        count = min(len(indices), MAX_WINDOWS // len(classes))
        selected_indices += indices[np.linspace(0, len(indices) - 1, count).astype(int)].tolist()
    return selected_indices


def _compute_standardised_features(network: StoredNetwork, samples: np.ndarray) -> np.ndarray:
    """Returns z-scores of shape (window_count, channel_count), without constant or non-finite channels."""
    by_sensor = zip(network.compute_features(samples), np.transpose(samples.any(2)), strict=True)
    features = np.hstack([values * is_present[:, None] for values, is_present in by_sensor], dtype=float)
    features = features[:, np.isfinite(features).all(0)]
    features = features[:, features.std(0) > 1e-9]
    return (features - features.mean(0)) / features.std(0)


def _plot_response_map(features: np.ndarray, class_masks: dict[str, np.ndarray]) -> Axes:
    responses = np.array([features[mask].mean(0) for mask in class_masks.values()])
    responses = responses[:, np.argsort(-responses[0])]
    classes = ("Class", list(class_masks))
    channels = ("Feature channel", [str(rank) for rank in range(features.shape[1])])
    unit = "Standard deviations from the mean"
    return drawing.plot_heatmap(responses, classes, channels, unit, cmap="RdBu_r", vmin=-2.5, vmax=2.5)


def _plot_embedding(features: np.ndarray, class_masks: dict[str, np.ndarray]) -> Axes:
    from sklearn.manifold import TSNE

    perplexity = min(PERPLEXITY, (len(features) - 1) / 3)
    points = TSNE(perplexity=perplexity, max_iter=400, method="exact", random_state=0).fit_transform(features)
    axes, handles = drawing.create_axes(xticks=[], yticks=[]), {}
    for index, (name, mask) in enumerate(class_masks.items()):
        style = drawing.get_series_style(index, s=18, alpha=0.85, linewidths=0)
        handles[name] = axes.scatter(points[mask, 0], points[mask, 1], **style)
    drawing.add_legend(axes, handles)
    return axes


def plot_features(network: StoredNetwork, test_set: TestSet, *, simulated: bool) -> list[Chart | str]:
    """Returns the channel response map and the t-SNE plot, or a sentence on why there are none.

    They show the server's test windows, or its calibration windows if the sites hold the test set.
    """
    task, clips = test_set.site.task, test_set.clips or test_set.site.training_clips
    windows = [test_set.get_windows(clip).windows for clip in clips if clip.label != UNLABELLED]
    labels = np.concatenate([np.zeros(0, int), *(batch.labels for batch in windows)])
    indices = _select_windows(labels, task.rare_indices)
    if network.spec.model == "symptoms" or len(indices) < MIN_WINDOWS:
        return [
            "The response map and t-SNE need a network of windows, and enough labelled ones at the server."
        ]
    samples, labels = np.concatenate([batch.samples for batch in windows])[indices], labels[indices]
    features = _compute_standardised_features(network, samples)
    if features.shape[1] < 2:
        return ["The model gives every window the same features, so there is no response map or t-SNE."]
    class_masks = {task.classes[label]: labels == label for label in dict.fromkeys(labels.tolist())}
    source = f"{len(labels)} of the server's {'test' if test_set.clips else 'calibration'} windows"
    if len(class_masks) < len(task.classes):
        source += f", from {len(class_masks)} of {len(task.classes)} classes"
    first_class = next(iter(class_masks))
    map_caption = (
        f"Each channel's mean response on {source}, sorted by the response to "
        f"{'the rare class ' if first_class in task.rare_classes else ''}{first_class}. "
        "A class is easy to recognise when its row is unlike the others."
    )
    embedding_caption = f"The model's features of {source}. Distances between clusters mean little."
    response_map = _plot_response_map(features, class_masks)
    embedding = _plot_embedding(features, class_masks)
    return [
        render_chart(response_map, "response-map", "Channel response map", map_caption, simulated=simulated),
        render_chart(embedding, "t-sne", "t-SNE", embedding_caption, simulated=simulated),
    ]
