"""Reports withheld statistics: those of a class with so few samples that they would reveal a window."""

from collections.abc import Iterable

from strategies.runtime.federation import Federation
from tasks.data.task import DataSummary
from tasks.data.windows import MIN_DISTINCT_WINDOWS
from tasks.errors import FedslimError
from tasks.models.discriminant import Moments


class TooFewSamplesError(FedslimError):
    """So many statistics are withheld that no model can be solved from the rest."""


def list_withheld_classes(summary: DataSummary) -> list[str]:
    """Returns the site's classes whose samples fill fewer than MIN_DISTINCT_WINDOWS windows."""
    return [label for label, count in summary.distinct_windows.items() if count < MIN_DISTINCT_WINDOWS]


def warn_withheld_classes(federation: Federation) -> None:
    """Warns of the classes that the connected sites withhold, if any."""
    withheld = {site: list_withheld_classes(federation.summaries[site]) for site in federation.sites}
    if entries := [f"{', '.join(labels)} at {site}" for site, labels in withheld.items() if labels]:
        remainder = f", and at {len(entries) - 5} more sites" if len(entries) > 5 else ""
        federation.warn(
            f"Statistics are withheld for {'; '.join(entries[:5])}{remainder}: they cover less than "
            f"{MIN_DISTINCT_WINDOWS} windows' worth of samples. Record more, or use a smaller `window`."
        )


def require_known_classes(federation: Federation, site_moments: Iterable[dict[int, Moments]]) -> None:
    """Warns of each class with no moments. Raises TooFewSamplesError if fewer than two classes have any."""
    counts = [moments.counts for by_sensor in site_moments for moments in by_sensor.values()]
    labels = {label for class_counts in counts for label in class_counts.nonzero()[0].tolist()}
    if len(labels) < 2:
        raise TooFewSamplesError(
            f"Too few classes have enough samples to be shared: {len(labels)}, with "
            f"window={federation.task.window}. Use a smaller `window`."
        )
    if missing := [name for label, name in enumerate(federation.task.classes) if label not in labels]:
        federation.warn(f"The model CANNOT diagnose {', '.join(missing)}: nobody shared statistics of it.")
