"""Opens a scenario's splits without running it."""

from collections import defaultdict
from itertools import pairwise

from strategies.settings import MethodSettings
from tasks.data.windows import split_validation
from tasks.sources.selection import open_source


def load_scenario_splits(**overrides):
    """Return the source, and the splits of each site, with validation, and then of the server."""
    source = open_source(MethodSettings.select({key.replace("_", "-"): overrides[key] for key in overrides}))
    splits = {site: split_validation(source.get_splits(site, None)) for site in source.list_sites()}
    return source, splits | {"server": source.get_splits("server", None)}


def assert_disjoint_spans(splits_by_site):
    """Assert that no raw sample lies in two training, validation or test clips."""
    intervals_by_recording = defaultdict(list)
    for splits in splits_by_site.values():
        for clip in (*splits.training, *splits.validation, *splits.test):
            intervals_by_recording[clip.name, clip.condition] += clip.span.intervals
    for intervals in intervals_by_recording.values():
        assert all(first[1] <= second[0] for first, second in pairwise(sorted(intervals)))
