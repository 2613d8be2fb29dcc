"""Scores the final model on the test recordings, wherever they are, for result.json."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from strategies.base import BaseMethod
from strategies.base_client import KNOWLEDGE, TEST_ACTION
from strategies.relation_kd.strategy import RelationKD
from strategies.runtime.arrays import COUNTS, WEIGHTS, InvalidReplyError, add_prefix, require_shapes
from strategies.runtime.payloads import SPEC, Reply, get_site_sort_key, read_replies
from strategies.runtime.result import TrainedModel
from tasks.data.task import SERVER, TEST, Task
from tasks.diagnosis.evaluation import NAMED_CONFIDENTLY, UNKNOWN_ANSWER, ConfusionCounts, TestSet
from tasks.diagnosis.knowledge import DiagnosisParameters
from tasks.diagnosis.pooling import AggregatedStatistics, map_class_indices
from tasks.diagnosis.statistics import Statistics
from tasks.models.stored import StoredNetwork
from tasks.scores import compute_scores

type Result = dict[str, Any]
type CountsBySite = dict[str, ConfusionCounts]  # by the site whose machine was tested
RECORDING_COUNTS = f"{COUNTS}/recordings"


def evaluate_model(method: BaseMethod, model: TrainedModel, test_set: TestSet) -> Result:
    """Scores the final model, its teacher and any personal models. A site's model goes to no other site."""
    task, summaries, knowledge = method.task, method.federation.summaries, model.knowledge
    network = StoredNetwork.from_network(model.network)
    personal_networks = {site: StoredNetwork.from_network(value) for site, value in model.personal.items()}
    personal_counts = _test_personal_networks(method, personal_networks, test_set)
    personal_scores = {site: _score_counts(counts, task) for site, counts in personal_counts.items()}
    if personal_networks:
        counts = _merge_counts(personal_counts.values())
    else:
        counts = _test_network(method, network, knowledge, test_set)
    teacher_scores = None
    if model.teacher:
        teacher_counts = _test_network(method, StoredNetwork.from_network(model.teacher), knowledge, test_set)
        teacher_scores = _score_counts(teacher_counts, task) | {"parameters": model.teacher.parameter_count}
    scores = _score_counts(counts, task)
    if untested_classes := [name for name, recall in scores["recall"].items() if recall is None]:
        names = ", ".join(untested_classes)
        method.federation.warn(f"There is NO score for {names}: no test recording has that label.")
    has_symptoms = network.spec.model == "symptoms" or bool(knowledge and knowledge.profiles[0].any())
    lacks_speeds = method.settings.data and not all(summary.has_speeds for summary in summaries.values())
    calibration_clips = method.server.training_clips if method.settings.calibration == "labelled" else []
    validation_accuracy = {site: compute_scores(matrix).accuracy for site, matrix in model.validation.items()}
    return {
        **(_average_scores(list(personal_scores.values())) if personal_scores and test_set.clips else scores),
        **_summarise_site_recall(method, counts),
        **_summarise_answers(counts, task),
        "uses_symptoms": has_symptoms and not lacks_speeds,
        "parameters": network.parameter_count,
        "nonzero_parameters": sum(int(np.count_nonzero(value)) for value in network.weights.values()),
        "teacher": teacher_scores,
        "confusion": _sum_counts(counts, task).windows.tolist(),
        "tested_at": "server" if test_set.clips else "sites",
        "independent_test_windows": test_set.independent_window_counts if test_set.clips else None,
        "accuracy_by_sensors": _score_sensor_subsets(test_set, list(personal_networks.values()) or [network]),
        "personal_models": personal_scores,
        "sites": {
            site: {
                "windows": summaries[site].windows,
                "sensors": summaries[site].sensors,
                "validation_accuracy": validation_accuracy.get(site),
            }
            for site in sorted(summaries, key=get_site_sort_key)
        },
        "calibration_windows": {
            name: sum(clip.window_count for clip in calibration_clips if clip.label == name)
            for name in task.classes
        },
    }


def _test_network(
    method: BaseMethod, network: StoredNetwork, knowledge: DiagnosisParameters | None, test_set: TestSet
) -> CountsBySite:
    """Tests a shared network at the server and at the sites. A run with a parent sends them no request."""
    server_counts = test_set.compute_confusion_counts(network, knowledge)
    if isinstance(method, RelationKD) and method.parent:
        site_counts = {
            name: score_test_prototypes(method.records[site].statistics, method.aggregated, knowledge)
            for site, name in list_prototype_scored_sites(method).items()
        }
    else:
        site_counts = _request_site_counts(method, [(network, method.federation.sites)], knowledge)
    return _merge_counts([server_counts, site_counts])


def _test_personal_networks(
    method: BaseMethod, networks: Mapping[str, StoredNetwork], test_set: TestSet
) -> dict[str, CountsBySite]:
    """Returns the counts of each site's network, on the server's test set and at that site."""
    site_counts = _request_site_counts(
        method, [(network, [site]) for site, network in networks.items()], None
    )
    counts = {site: test_set.compute_confusion_counts(network, None) for site, network in networks.items()}
    return counts | {site: _merge_counts([counts[site], {site: site_counts[site]}]) for site in site_counts}


def _request_site_counts(
    method: BaseMethod,
    assignments: Iterable[tuple[StoredNetwork, Iterable[str]]],
    knowledge: DiagnosisParameters | None,
) -> CountsBySite:
    """Sends each network to those of its assigned sites that have test recordings, in one exchange."""
    federation, class_count, messages = method.federation, len(method.task.classes), []
    knowledge_arrays = add_prefix(KNOWLEDGE, vars(knowledge) if knowledge else {})
    for network, sites in assignments:
        arrays = add_prefix(WEIGHTS, network.weights) | knowledge_arrays
        test_sites = [site for site in sites if federation.summaries[site].has_test]
        messages += federation.build_messages(TEST_ACTION, arrays, {SPEC: network.spec}, test_sites)

    def check_reply(reply: Reply) -> None:
        require_shapes(reply.arrays, {RECORDING_COUNTS: (class_count, class_count, 3)})
        if reply.confusion is None or reply.arrays[RECORDING_COUNTS].min() < 0:
            raise InvalidReplyError(f"sent no confusion matrix, or a negative count in {RECORDING_COUNTS!r}")

    replies = read_replies(federation.send_and_receive(messages, check_reply)) if messages else []
    return {
        reply.site: ConfusionCounts(reply.confusion, reply.arrays[RECORDING_COUNTS].astype(np.int64))
        for reply in replies
        if reply.confusion is not None
    }


def list_prototype_scored_sites(method: RelationKD) -> dict[str, str]:
    """Maps each site whose test recordings the server lacks to its name in `recall_by_site`."""
    return {
        site: TEST if site == SERVER else site
        for site, record in method.records.items()
        if record.summary.has_test and not (site == SERVER and method.server.splits.test)
    }


def score_test_prototypes(
    statistics: Statistics, aggregated: AggregatedStatistics, knowledge: DiagnosisParameters | None = None
) -> ConfusionCounts:
    """Tests the model of `aggregated` on the prototypes of a site's test recordings, in its known classes."""
    counts = ConfusionCounts.create_empty(len(aggregated.task.classes))
    labels = map_class_indices(statistics, aggregated.task)[statistics.held_out.label]
    prototypes, labels = statistics.held_out[labels >= 0], labels[labels >= 0]
    for row, decision in enumerate(aggregated.diagnose(prototypes, knowledge) if len(labels) else ()):
        counts.windows[labels[row], np.argmax(decision.probabilities[0])] += round(prototypes.windows[row])
        counts.add_decision(labels[row], decision, round(prototypes.recordings[row]))
    return counts


def _merge_counts(parts: Iterable[CountsBySite]) -> CountsBySite:
    merged: CountsBySite = {}
    for part in parts:
        for site, counts in part.items():
            merged[site] = merged[site] + counts if site in merged else counts
    return merged


def _sum_counts(counts: CountsBySite, task: Task) -> ConfusionCounts:
    return sum(counts.values(), ConfusionCounts.create_empty(len(task.classes)))


def _score_counts(counts: CountsBySite, task: Task) -> Result:
    """Returns the scores of all sites' windows together, with `recall` keyed by class name."""
    scores = compute_scores(_sum_counts(counts, task).windows, task.rare_indices)
    return asdict(scores) | {"recall": dict(zip(task.classes, scores.recall, strict=True))}


def _average_scores(scores: Sequence[Any]) -> Any:
    """Returns the mean of numbers without None, or else None. Dicts are averaged key by key."""
    if isinstance(scores[0], dict):
        return {key: _average_scores([entry[key] for entry in scores]) for key in scores[0]}
    values = [value for value in scores if value is not None]
    return float(np.mean(values)) if values else None


def _summarise_site_recall(method: BaseMethod, counts: CountsBySite) -> Result:
    """Returns each class's recall at each site, and its mean at the sites that did not train on it."""
    task, summaries = method.task, method.federation.summaries
    recall = {site: dict.fromkeys(task.classes) for site in sorted(summaries, key=get_site_sort_key)}
    recall |= {site: _score_counts({site: counts[site]}, task)["recall"] for site in counts}
    # A measurement on test recordings takes precedence over the method's cross-validated estimate.
    recall_elsewhere = method.details.pop("recall_elsewhere", None) or dict.fromkeys(task.classes)
    for name in task.classes:
        measurements = [
            recall[site][name]
            for site in counts
            if site != TEST and not (site in summaries and summaries[site].windows.get(name))
        ]
        if any(value is not None for value in measurements):
            recall_elsewhere[name] = _average_scores(measurements)
    return {"recall_by_site": recall, "recall_elsewhere": recall_elsewhere}


def _summarise_answers(counts: CountsBySite, task: Task) -> Result:
    """Returns the counts of answers for entire recordings."""
    answers = _sum_counts(counts, task).recordings
    confident_answers = answers[..., NAMED_CONFIDENTLY]
    return {
        "unknown_rate": float(answers[..., UNKNOWN_ANSWER].sum() / answers.sum()) if answers.any() else None,
        "confident_answers": {"given": int(confident_answers.sum()), "right": int(confident_answers.trace())},
        "recordings": {
            site: {
                "likeliest": site_counts.recordings.sum(2).tolist(),
                "named": site_counts.recordings[..., UNKNOWN_ANSWER + 1 :].sum(2).tolist(),
            }
            for site, site_counts in counts.items()
        },
    }


def _score_sensor_subsets(test_set: TestSet, networks: list[StoredNetwork]) -> Result:
    """Returns the accuracy with every sensor, with each alone, and with one dropped at random."""
    sensors, clip_count = test_set.site.task.sensors, len(test_set.clips)
    if len(networks[0].spec.widths) == 1 or not clip_count:
        return {}
    return {
        "all": test_set.compute_accuracy(networks, [np.ones(len(sensors), bool)] * clip_count),
        "one_dropped": test_set.compute_accuracy(networks, test_set.sensor_dropout_masks),
        "alone": {
            name: test_set.compute_accuracy(networks, [mask] * clip_count)
            for name, mask in zip(sensors, np.eye(len(sensors), dtype=bool), strict=True)
        },
    }
