"""Compares a run with its parent, for `changes` in result.json."""

from collections.abc import Container, Iterable, Mapping

from fedslim_app.run.evaluation import Result, list_prototype_scored_sites, score_test_prototypes
from fedslim_app.run.parent_run import ParentRun
from strategies.relation_kd.settings import RelationKDSettings
from strategies.relation_kd.statistics.client import compute_summary_key
from strategies.relation_kd.statistics.handshake import UpdateHandshake
from strategies.relation_kd.strategy import RelationKD
from tasks.data.labels import find_class
from tasks.data.task import SERVER, Task
from tasks.scores import compute_scores

MIN_RECALL_CHANGE = 0.005
type RecallByClass = Mapping[str, float | None]


def describe_changes(
    parent: ParentRun, method: RelationKD, handshake: UpdateHandshake, result: Result
) -> Result:
    """Returns `changes` for the finished `method`, whose scores `result` holds."""
    old_keys, new_keys = (
        {site: compute_summary_key(record.native_summary) for site, record in records.items()}
        for records in (parent.statistics.records, method.records)
    )
    old_sites, sites = _exclude(old_keys, {SERVER}), _exclude(new_keys, {SERVER})
    added_sites = _exclude(sites, old_keys)
    scored_sites = list_prototype_scored_sites(method)
    old_recall = _compute_parent_recall(parent, scored_sites)
    recall_changes = [
        change
        for site, recall in result["recall_by_site"].items()
        for change in _list_recall_changes(site, old_recall.get(site, {}), recall)
    ]
    recall_changes += _list_recall_changes(
        None, parent.result["recall_elsewhere"], result["recall_elsewhere"]
    )
    return {
        "from": str(parent.directory.path),
        "added": added_sites,
        "changed": [site for site in _exclude(new_keys, added_sites) if new_keys[site] != old_keys.get(site)],
        "extended": [site for site in new_keys if site in handshake.stored and site in handshake.received],
        "retained": [site for site in new_keys if site in handshake.partial_updates],
        "dropped": _exclude(old_sites, new_keys),
        "unchanged": _exclude(method.federation.sites, handshake.received),
        "away": _exclude(sites, method.federation.nodes),
        "kept_out": _exclude(handshake.parent.dropped_sites, old_sites),
        **_describe_task_changes(parent.statistics.task, method.task, handshake.fresh_task),
        "recalls": recall_changes,
        "scored_by_prototypes": list(scored_sites.values()),
        "earlier_had_student": parent.result["teacher"] is not None,
    }


def _exclude(names: Iterable[str], excluded_names: Container[str]) -> list[str]:
    return [name for name in names if name not in excluded_names]


def _describe_task_changes(old: Task, new: Task, fresh: Task) -> Result:
    # A model's only sensor accepts any channel, so a new name for it changes nothing.
    has_one_sensor = len(old.main_sensors) == 1 == len(new.main_sensors)
    fresh_windowing = fresh.model_dump(mode="json", include={"sample_rate", "window", "slow_rates"})
    return {
        "new_classes": _exclude(new.classes, old.classes),
        "lost_classes": [name for name in old.classes if find_class(name, new.classes, new.healthy) is None],
        "new_sensors": [] if has_one_sensor else _exclude(new.sensors, old.sensors),
        "lost_sensors": [] if has_one_sensor else _exclude(old.sensors, new.sensors),
        "fresh_run_would_take": None if fresh.copy_windowing_from(new) == fresh else fresh_windowing,
    }


def _compute_parent_recall(parent: ParentRun, scored_sites: Mapping[str, str]) -> dict[str, RecallByClass]:
    """Returns the parent's recall by site. Where prototypes score the new model, they score its model too."""
    stored, recall = parent.statistics, dict(parent.result["recall_by_site"])
    # With `data` set, the parent's scenario file need not exist.
    aggregated = stored.aggregate(RelationKDSettings.select({**parent.settings, "data": "any"}))
    for site, name in scored_sites.items():
        if site in stored.records:
            counts = score_test_prototypes(stored.records[site].statistics, aggregated)
            recall[name] = dict(zip(stored.task.classes, compute_scores(counts.windows).recall, strict=True))
    return recall


def _list_recall_changes(site: str | None, before: RecallByClass, after: RecallByClass) -> list[Result]:
    return [
        {"site": site, "class": name, "before": old, "after": new}
        for name, new in after.items()
        if new is not None and ((old := before.get(name)) is None or abs(new - old) >= MIN_RECALL_CHANGE)
    ]
