"""Cuts a data set's recordings into the spans that a scenario gives each site.

Along each recording come the sites' spans, then the calibration span, and then the test span.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

from tasks import DEFAULT_WINDOW
from tasks.data.labels import find_healthy_class, require_no_reserved_label
from tasks.data.rig import SimulatedRecording, get_machine_design
from tasks.data.task import SERVER, Clip, DataSummary, Recording, Source, Splits, Task
from tasks.datasets import Row, load_dataset
from tasks.errors import FedslimError, resolve_choice
from tasks.files import compute_digest
from tasks.kinematics.machine import Machine, parse_bearing
from tasks.name_lists import resolve_names
from tasks.scenarios import CalibrationPlan, SitePlan, load_scenario
from tasks.settings import DataSettings
from tasks.signal.spans import Span

EVERY_CONDITION = ""
UNSEEN_BASELINE_FRACTION = 0.5  # of the healthy recording, where nobody trains on its condition
RATE_TOLERANCE = 0.01
RIG_WINDOWS_PER_SITE = 4096  # so long that every window is simulated independently

type Bounds = tuple[float, float]  # the fractions of a recording at which a span starts and stops


class ScenarioSource(Source):
    """The sites, calibration set and test set that `settings.scenario` describes."""

    has_test = True

    def __init__(self, settings: DataSettings) -> None:
        self.settings, self.name = settings, Path(settings.scenario).stem
        self.scenario = load_scenario(settings.scenario)
        self.dataset = load_dataset(self.scenario.dataset)
        self.simulated = self.dataset.simulated
        self.drops_a_test_sensor = self.scenario.test.drop_a_sensor
        self.rows, self.unseen = self._select_rows()
        self._seen_rows = [row for row in self.rows if row.condition != self.unseen]
        self._test_start = 1 - self.scenario.test.share
        self._calibration_start = self._test_start - self.scenario.calibration.share
        self.plans = self._build_site_plans()
        self.task = self._build_task()
        self._recordings: dict[Row, tuple[Recording, dict[str, int], Span]] = {}

    def list_sites(self) -> list[str]:
        return list(self.plans)

    def fetch(self) -> None:
        for row in [] if self.simulated else self._site_bounds:
            self.dataset.locate_file(row, self.settings.data_dir)

    def negotiate_task(self, summaries: Sequence[DataSummary]) -> Task:
        return self.task

    def get_splits(self, site: str, task: Task | None) -> Splits:
        training, test = list[Clip](), list[Clip]()
        for label in self.task.classes:
            if site == SERVER:
                training += self._build_calibration_clips(label)
                test += self._build_test_clips(label)
            else:
                training += self._build_site_clips(resolve_choice("site", site, self.plans), label)
        rate, window, baseline = self.task.sample_rate, self.task.window, self._build_baseline_clips(test)
        return Splits(rate, window, training, test=test, baseline=baseline, digest=self._digest)

    def _select_rows(self) -> tuple[list[Row], str | None]:
        """Return the rows of the selected conditions, relabelled, and the condition that is held out."""
        rows = self.dataset.recordings
        known_conditions = {row.condition for row in rows}
        if names := resolve_names(self.settings.conditions, known_conditions) or self.scenario.conditions:
            selected = {resolve_choice("condition", name, known_conditions) for name in names}
            rows = [row for row in rows if row.condition in selected]
        if pattern := self.scenario.relabel:
            matches = ((row, pattern.fullmatch(row.label)) for row in rows)
            rows = [row.replace(**match.groupdict("")) for row, match in matches if match]
        unseen = self.settings.unseen or self.scenario.unseen
        if unseen is None:
            return rows, None
        conditions = [name for name in dict.fromkeys(row.condition for row in rows) if name]
        # On the command line, 07 may have been typed as the number 7.
        unseen = resolve_choice("condition", unseen.zfill(2) if unseen.isdigit() else unseen, conditions)
        if self.settings.split == "development":
            conditions.remove(unseen)
            rows = [row for row in rows if row.condition != unseen]
            unseen = conditions[-1] if conditions else unseen
        if len(conditions) < 2:
            raise FedslimError(f"Holding '{unseen}' out of {self.name} leaves no condition to train on.")
        return rows, unseen

    def _build_site_plans(self) -> dict[str, SitePlan]:
        plans = [plan for plan in self.scenario.sites for _ in range(plan.copies)]
        if self.simulated and (client_count := self.settings.clients):
            # Each further site is like the last one, but runs at a single condition.
            conditions = dict.fromkeys(row.condition for row in self._seen_rows)
            extra_plans = [plans[-1].replace(conditions=[condition]) for condition in conditions]
            plans = (plans + extra_plans * client_count)[:client_count]
        known_conditions = {row.condition for row in self.dataset.recordings + self.rows}
        for plan in plans:
            for condition in plan.conditions or ():
                resolve_choice("condition", condition, known_conditions, case_sensitive=True)
            for sensor in plan.sensors or ():
                resolve_choice("sensor", sensor, self.dataset.sensors, case_sensitive=True)
        return {f"site-{number}": plan for number, plan in enumerate(plans, 1)}

    def _build_task(self) -> Task:
        classes = tuple(dict.fromkeys(row.label for row in self.rows))
        require_no_reserved_label(classes, self.name)
        setting = self.settings.rare_classes
        rare_names = self.scenario.rare_classes if setting is None else resolve_names(setting, classes)
        default_healthy = self.dataset.healthy if self.dataset.healthy in classes else None
        return Task(
            classes=classes,
            sensors=tuple(self.dataset.sensors),
            sample_rate=self.dataset.sample_rate,
            window=self.settings.window or DEFAULT_WINDOW,
            healthy=find_healthy_class(classes, self.settings.healthy or default_healthy),
            rare_classes=tuple(dict.fromkeys(resolve_choice("class", name, classes) for name in rare_names)),
        )

    @cached_property
    def _site_bounds(self) -> dict[Row, dict[str, Bounds]]:
        """For each recording, the bounds of the span of each site that holds it."""
        site_weights: dict[Row, dict[str, float]] = {row: {} for row in self.rows}
        for site, plan in self.plans.items():
            for row in self._select_site_rows(plan):
                site_weights.setdefault(row, {})[site] = plan.share
        site_bounds = {}
        for row, weights in site_weights.items():
            edges = list(accumulate(weights.values(), initial=0.0))
            scale = self._calibration_start / (edges[-1] or 1)
            site_bounds[row] = dict(zip(weights, pairwise(edge * scale for edge in edges), strict=True))
        return site_bounds

    @cached_property
    def _digest(self) -> str:
        unhashed_rows = [row for row in self._site_bounds if not (self.simulated or row.sha256)]
        paths = [self.dataset.locate_file(row, self.settings.data_dir) for row in unhashed_rows]
        layout = self.scenario.model_dump(exclude={"description", "dataset", "augment"})
        return compute_digest(paths, layout, self.rows)

    def _select_site_rows(self, plan: SitePlan) -> list[Row]:
        """Return the rows of the plan's conditions, or else every row that is not held out."""
        conditions = set(plan.conditions or ()) - {self.unseen}
        rows = self.dataset.recordings + self.rows
        rows = [row for row in rows if row.condition in conditions and row.label in self.task.classes]
        if self.settings.split == "development" and self.unseen:
            rows = [row for row in rows if row in self.rows]
        return rows or self._seen_rows

    def _build_site_clips(self, site: str, label: str) -> list[Clip]:
        plan = self.plans[site]
        rows = [row for row, bounds in self._site_bounds.items() if row.label == label and site in bounds]
        counts = _distribute_windows(rows, self._get_window_count(label, plan, plan.windows * len(rows)))
        return [self._build_clip(row, self._site_bounds[row][site], count, plan) for row, count in counts]

    def _build_calibration_clips(self, label: str) -> list[Clip]:
        plan, rows = self.scenario.calibration, [row for row in self._seen_rows if row.label == label]
        counts = _distribute_windows(rows, self._get_window_count(label, plan, plan.windows))
        bounds = self._calibration_start, self._test_start
        return [self._build_clip(row, bounds, count) for row, count in counts]

    def _get_window_count(self, label: str, plan: SitePlan | CalibrationPlan, default: int) -> int:
        is_rare = label in self.task.rare_classes
        return plan.rare_windows if is_rare and plan.rare_windows is not None else default

    def _build_test_clips(self, label: str) -> list[Clip]:
        rows, start = [row for row in self.rows if row.label == label], self._test_start
        if unseen_rows := [row for row in rows if row.condition == self.unseen]:
            has_baseline = self.scenario.machines and label == self.task.healthy
            rows, start = unseen_rows, UNSEEN_BASELINE_FRACTION if has_baseline else 0.0
        elif self.unseen:
            rows = [row for row in rows if row.condition == EVERY_CONDITION]
        counts = _distribute_windows(rows, self.scenario.test.windows)
        return [self._build_clip(row, (start, 1), count) for row, count in counts]

    def _build_baseline_clips(self, test: list[Clip]) -> list[Clip]:
        """Return the healthy recording of each machine in `test`, up to any test data."""
        tested_machines, clips = {clip.machine for clip in test if clip.machine.rpm}, []
        for row in self.rows:
            if row.label == self.task.healthy and self._get_machine(row) in tested_machines:
                stop = UNSEEN_BASELINE_FRACTION if row.condition == self.unseen else self._calibration_start
                clips.append(self._build_clip(row, (0, stop), 1))
        return clips

    def _build_clip(self, row: Row, bounds: Bounds, window_count: int, plan: SitePlan | None = None) -> Clip:
        if row not in self._recordings:
            self._recordings[row] = self._open_recording(row)
        (recording, columns, span), sites = self._recordings[row], list(self._site_bounds.get(row, ()))
        if self.settings.split == "development":
            span = span.slice_fraction(0, self._test_start)
        return Clip(
            name=row.file or f"the simulated {row.label} recording",
            label=row.label,
            recording=recording,
            columns={sensor: columns[sensor] for sensor in (plan and plan.sensors) or columns},
            span=span.slice_fraction(*bounds),
            window_count=window_count,
            condition=row.condition,
            snr_db=plan.snr_db if plan else None,
            machine=self._get_machine(row),
            scoring_site=sites[0] if len(sites) == 1 else "",
        )

    def _get_machine(self, row: Row) -> Machine:
        if not self.scenario.machines:
            return Machine(row.condition)
        if self.simulated:
            return get_machine_design(row.condition).to_machine(row.condition)
        bearing = self.dataset.bearing if self.settings.bearings else None
        return Machine(self.dataset.name, row.rpm, parse_bearing(bearing) if bearing else None)

    def _open_recording(self, row: Row) -> tuple[Recording, dict[str, int], Span]:
        """Return the row's recording, each sensor's channel index, and the span that has no gaps."""
        dataset, sensors = self.dataset, self.task.sensors
        if self.simulated:
            span = Span(((0, len(self.plans) * RIG_WINDOWS_PER_SITE * self.task.window),))
            columns = {sensor: index for index, sensor in enumerate(sensors)}
            return SimulatedRecording(row.label, get_machine_design(row.condition)), columns, span
        signal = dataset.read_file(path := dataset.locate_file(row, self.settings.data_dir))
        is_user_dataset, rate = self.scenario.dataset != dataset.name, signal.sample_rate
        if is_user_dataset and rate and abs(rate / dataset.sample_rate - 1) > RATE_TOLERANCE:
            raise FedslimError(
                f"{path} states {rate:g} Hz, but its data set's `sample-rate` is {dataset.sample_rate:g}."
            )
        columns = {sensor: dataset.find_channel_index(sensor, path, signal.channels) for sensor in sensors}
        return signal, columns, Span(tuple(signal.find_segments(list(columns.values()))))


def _distribute_windows(rows: list[Row], total_count: int) -> list[tuple[Row, int]]:
    """Divide `total_count` evenly among `rows`, and return the rows that get any with their counts."""
    counts = (len(range(index, total_count, len(rows))) for index in range(len(rows)))
    return [(row, count) for row, count in zip(rows, counts, strict=True) if count]
