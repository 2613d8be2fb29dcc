"""The first stage at the server: fits a model to the sites' statistics, and cross-validates it by site."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tasks.data.labels import find_class
from tasks.data.task import SERVER, Task
from tasks.diagnosis.decision import Decision, Reason, classify_evidence
from tasks.diagnosis.evidence import Evidence
from tasks.diagnosis.knowledge import PRIOR_RELIABILITY, DiagnosisParameters, fit_diagnosis_parameters
from tasks.diagnosis.prototypes import Prototypes
from tasks.diagnosis.statistics import FEATURE_COUNT, Statistics, compute_feature_scale
from tasks.features.fingerprint import ENVELOPE_BIN_COUNT
from tasks.features.subsampling import compute_even_indices, subsample_evenly
from tasks.features.symptoms import RACES
from tasks.models.discriminant import HeadSettings, Moments, build_head_weights, fit_discriminant
from tasks.models.spec import ModelSpec
from tasks.models.stored import StoredNetwork, compute_head_logits, softmax
from tasks.signal.tables import to_float32

MAX_HELD_OUT_SITES = 6  # the number of cross-validation folds, each of which fits a model
MAX_SITES_PER_FOLD = 40


@dataclass(frozen=True)
class AggregatedStatistics:
    """All sites' statistics, with the task's class indices and with domain indices unique over sites."""

    task: Task
    settings: HeadSettings
    site_names: list[str]
    moments: list[dict[int, Moments]]  # by site, then by sensor
    scale: np.ndarray  # (sensors, features)
    prototypes: Prototypes
    sites: np.ndarray  # (prototypes,): indices into `site_names`

    @classmethod
    def from_site_statistics(
        cls, statistics: Mapping[str, Statistics], task: Task, settings: HeadSettings
    ) -> AggregatedStatistics:
        """Aggregates `statistics`, which is keyed by site name."""
        parts, moments, domain_offset = [], [], 0
        for site in statistics.values():
            indices, table = map_class_indices(site, task), site.prototypes
            parts.append(replace(table, label=indices[table.label], domain=table.domain + domain_offset))
            domain_offset += table.domain.max(initial=0) + 1
            one_hot = np.arange(len(task.classes))[:, None] == indices
            moments.append({sensor: _map_moments(item, one_hot) for sensor, item in site.moments.items()})
        sites = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        scale = compute_feature_scale([site.variance for site in statistics.values()])
        return cls(task, settings, list(statistics), moments, scale, Prototypes.concatenate(parts), sites)

    @cached_property
    def network(self) -> StoredNetwork:
        """A linear discriminant on each sensor's fingerprint."""
        window, class_count, sensor_count = self.task.window, len(self.task.classes), len(self.task.sensors)
        heads, invariant_count = [], FEATURE_COUNT - ENVELOPE_BIN_COUNT
        for sensor in range(sensor_count):
            moments = [site[sensor] for site in self.moments if sensor in site and site[sensor].counts.any()]
            heads.append(fit_discriminant(moments, self.settings, invariant_count) if moments else None)
        widths = ((),) * sensor_count
        spec = ModelSpec(model="spectral", window=window, classes=class_count, widths=widths, head="fitted")
        return StoredNetwork(spec, build_head_weights(heads, [FEATURE_COUNT] * sensor_count, class_count))

    @cached_property
    def knowledge(self) -> DiagnosisParameters:
        """The decision's parameters, with the prior reliability. `fit_reliability` refines that."""
        healthy = np.array([name == self.task.healthy for name in self.task.classes])
        return fit_diagnosis_parameters(self.prototypes, self.sites, self.scale, healthy)

    def exclude_site(self, site: int, label: int | None = None) -> AggregatedStatistics:
        """Returns a copy without `site`, or without its class `label`, and with other sites subsampled."""
        sampled_sites = compute_even_indices(len(self.site_names), MAX_SITES_PER_FOLD)
        label_sites = np.unique(self.sites[self.prototypes.label == label])[:MAX_HELD_OUT_SITES]
        fold_sites = {site, *sampled_sites.tolist(), *label_sites.tolist()}
        is_excluded = (np.arange(len(self.task.classes)) == label) | (label is None)
        moments = [item if index in fold_sites else {} for index, item in enumerate(self.moments)]
        moments[site] = {
            sensor: replace(item, counts=item.counts * ~is_excluded) for sensor, item in moments[site].items()
        }
        is_held_out = (self.sites == site) & is_excluded[self.prototypes.label]
        rows = np.isin(self.sites, list(fold_sites)) & ~is_held_out
        return replace(self, moments=moments, prototypes=self.prototypes[rows], sites=self.sites[rows])

    def diagnose(self, table: Prototypes, knowledge: DiagnosisParameters | None = None) -> list[Decision]:
        """Classifies each prototype of `table` as if it were a recording."""
        logits = compute_head_logits(self.network, list(table.mean.swapaxes(0, 1)), table.present)
        probabilities, decisions = softmax(logits), []
        for index, symptoms in enumerate(table.symptoms):
            row, has_baseline = table[[index]], bool(symptoms[1].any())
            fingerprint_fields = row.mean, row.present, row.windows[:, None], row.present * 0
            row_symptoms = symptoms[[int(has_baseline)]] if symptoms.any() else None
            evidence = Evidence(probabilities[[index]], *fingerprint_fields, row_symptoms, has_baseline)
            decisions.append(classify_evidence(knowledge or self.knowledge, evidence))
        return decisions

    def _select_prototypes(self, site: int, label: int | None = None) -> Prototypes:
        return self.prototypes[(self.sites == site) & ((self.prototypes.label == label) | (label is None))]

    def compute_cross_site_recall(self) -> dict[str, float | None]:
        """Returns each class's mean recall at a site whose data of it is held out. None for one site."""
        recalls: dict[str, float | None] = {}
        for label, name in enumerate(self.task.classes):
            sites = np.unique(self.sites[self.prototypes.label == label]).tolist()
            test_sites = [site for site in sites if self.site_names[site] != SERVER] if len(sites) > 1 else []
            by_site = []
            for site in subsample_evenly(test_sites, MAX_HELD_OUT_SITES):
                held_out = self._select_prototypes(site, label)
                decisions = self.exclude_site(site, label).diagnose(held_out)
                is_correct = [decision.probabilities[0].argmax() == label for decision in decisions]
                by_site.append(np.average(is_correct, weights=held_out.recordings))
            recalls[name] = float(np.mean(by_site)) if by_site else None
        return recalls

    def fit_reliability(self) -> DiagnosisParameters:
        """Returns `knowledge` with the MAP estimate of its reliability, by leave-one-site-out validation."""
        sites = np.unique(self.sites[self.prototypes.symptoms.any((1, 2))]).tolist()
        scores, weights = [], []  # the probability of the true class in each answer from symptoms
        for site in subsample_evenly(sites, MAX_HELD_OUT_SITES) if len(sites) > 1 else ():
            fold, held_out = self.exclude_site(site), self._select_prototypes(site)
            held_out = held_out[np.isin(held_out.label, fold.prototypes.label)]
            decisions = fold.diagnose(held_out, replace(fold.knowledge, reliability=to_float32([1])))
            for decision, label, count in zip(decisions, held_out.label, held_out.recordings, strict=True):
                if decision.reason[0] in (Reason.SYMPTOMS, Reason.LIKE_BASELINE):
                    scores.append(decision.probabilities[0, label])
                    weights.append(min(count, 3))
        grid, class_count = np.linspace(0.3, 0.99, 70)[:, None], len(self.task.classes)
        likelihood = np.log(grid * np.array(scores) + (1 - grid) / class_count) @ np.array(weights)
        # A beta prior with the weight of six answers, so that a few correct ones prove little.
        prior = 6 * (PRIOR_RELIABILITY * np.log(grid) + (1 - PRIOR_RELIABILITY) * np.log(1 - grid))[:, 0]
        return replace(self.knowledge, reliability=grid[(likelihood + prior).argmax()].astype(np.float32))

    def find_label_conflicts(self) -> list[str]:
        """Returns a note on each site, up to 10, whose class matches a different class of the other sites."""
        table, sites, labels = self.prototypes, self.sites, self.prototypes.label
        sample = np.unique(np.linspace(0, len(table) - 1, min(len(table), 400)).astype(int))
        is_near = table.compute_distances(table[sample], self.scale) < 0.8
        has_line = np.maximum(table.symptoms[:, 0, RACES], table.symptoms[:, 1, RACES]) > 0.8
        other_site, same_label = sites[:, None] != sites[sample], labels[:, None] == labels[sample]
        # A class with BPFO at one site and BPFI at another is mislabelled, unless a site shows both.
        site_lines = np.zeros((len(self.site_names), len(self.task.classes), 2), bool)
        np.logical_or.at(site_lines, (sites, labels), has_line)
        race = (site_lines & ~site_lines[..., ::-1])[sites, labels] & has_line
        same_race, other_race = race @ race[sample].T & other_site, race @ race[sample, ::-1].T & other_site
        is_swapped = same_race & (other_race & same_label).any(1, keepdims=True)
        conflicts = other_site & ~same_label & (is_near | is_swapped)
        support = other_site & same_label & (is_near | same_race)
        by_site: dict[str, Counter[tuple[str, str]]] = {}
        for row in np.flatnonzero(conflicts.any(1) & ~support.any(1)):
            other_label = Counter(labels[sample][conflicts[row]].tolist()).most_common(1)[0][0]
            # Two classes that are close within this site too are hard to separate, not mislabelled.
            neighbours = self._select_prototypes(sites[row], other_label)
            if not (table[[int(row)]].compute_distances(neighbours, self.scale) < 1.2).any():
                pair = self.task.classes[labels[row]], self.task.classes[other_label]
                by_site.setdefault(self.site_names[sites[row]], Counter())[pair] += 1
        return [
            f"The labels of {site} contradict the other sites': "
            + ", and ".join(f"its '{name}' is like their '{other_name}'" for name, other_name in pairs)
            + ". Check whether they are swapped."
            for site, pairs in list(by_site.items())[:10]
        ]


def _map_moments(moments: Moments, one_hot: np.ndarray) -> Moments:
    return replace(moments, counts=one_hot @ moments.counts, means=one_hot @ moments.means)


def map_class_indices(statistics: Statistics, task: Task) -> np.ndarray:
    """Returns the task's index of each of `statistics.classes`, or -1 for one that the task lacks."""
    indices: dict[str | None, int] = {name: index for index, name in enumerate(task.classes)}
    names = [find_class(label, task.classes, task.healthy) for label in statistics.classes]
    return np.array([indices.get(name, -1) for name in names], int)
