"""The page of `predict --explain`: the evidence for one recording's diagnosis."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedslim_app.reports import signal_figures as figures
from fedslim_app.reports.drawing import apply_report_style
from fedslim_app.reports.page import Page, Part, Section, is_generated_page, write_html
from fedslim_app.reports.tables import Table, format_percent
from fedslim_app.results.run_directory import RunDirectory
from tasks.diagnosis.clips import ClipDiagnosis
from tasks.features import orders
from tasks.features.symptoms import SYMPTOMS
from tasks.files import find_unused_path
from tasks.inference.diagnoser import Diagnoser, Diagnosis, LoadedRecording

MAX_CLASSES, MIN_SYMPTOM_SHARE = 10, 0.01


def _build_tables(diagnosis: Diagnosis) -> list[Table]:
    ranking = sorted(diagnosis.probabilities.items(), key=lambda item: -item[1])[:MAX_CLASSES]
    rows = [(name, format_percent(probability)) for name, probability in ranking]
    tables = [Table("classes", ["Class", "Probability"], rows, "If the recording is of a known class.")]
    if diagnosis.finding and (shares := diagnosis.finding.evidence.symptoms) is not None:
        rows = [
            (description.capitalize(), format_percent(float(share)))
            for description, share in zip(SYMPTOMS.values(), shares[0], strict=True)
            if share > MIN_SYMPTOM_SHARE
        ]
        tables.append(Table("symptoms", ["Symptom", "Share of the evidence"], rows))
    return tables


def _select_sensor(recording: LoadedRecording, finding: ClipDiagnosis) -> str:
    """Returns the sensor with the highest peak at a bearing's fault order, or else the first."""
    if finding.frames is None:
        return next(iter(recording.clip.columns))
    peaks = np.nan_to_num(finding.frames.values[:, :, orders.OUTER : orders.BALL + 1]).mean(0).max(1)
    return recording.sensors[peaks.argmax()]


class ExplanationWriter:
    """Writes pages into `directory`. It overwrites the pages of earlier writers, and no other file."""

    def __init__(self, directory: Path, diagnoser: Diagnoser) -> None:
        RunDirectory(directory).create()
        self.directory, self.diagnoser = directory, diagnoser
        self.written_paths: set[Path] = set()

    def _is_writable(self, path: Path) -> bool:
        return path not in self.written_paths and (not path.exists() or is_generated_page(path))

    def _plot_evidence(self, recording: LoadedRecording, finding: ClipDiagnosis | None) -> list[Part]:
        clip = recording.clip
        assert clip.original is not None
        if finding is None:
            return [*figures.plot_waveforms(clip.original, 0, None, None)]
        extractor = self.diagnoser.get_streaming_diagnoser(recording.sensors, recording.rate).extractor
        sensor = _select_sensor(recording, finding)
        fault_span = clip.span.exclude_intervals([(0, round((finding.starts_at or 0) * recording.rate))])
        fault_span = fault_span.drop_short_intervals(self.diagnoser.card.window)
        clips = {figures.RECORDING: replace(clip, span=fault_span if len(fault_span) else clip.span)}
        for baseline_clip in extractor.select_baseline_clips(clip.machine):
            if sensor in baseline_clip.columns:
                clips.setdefault(figures.BASELINE, baseline_clip)
        return [
            figures.plot_envelope_spectrum(extractor, clips, sensor, finding.rpm),
            figures.plot_spectrum(extractor, clips, sensor, finding.rpm),
            *figures.plot_waveforms(clip.original, clip.columns[sensor], finding.starts_at, finding.rpm),
        ]

    def write_page(self, recording: LoadedRecording, diagnosis: Diagnosis) -> Path:
        """Writes the page of one diagnosis, named after its file, and returns the page's path."""
        with apply_report_style():
            evidence = Section("Evidence", self._plot_evidence(recording, diagnosis.finding))
        subtitle = f"{diagnosis.file}, model {self.diagnoser.model.path.name}"
        subtitle += f", {diagnosis.rpm:,.0f} r/min" if diagnosis.rpm else ""
        subtitle += f", bearing {bearing}" if (bearing := recording.clip.machine.bearing) else ""
        confidence = f" The confidence is {diagnosis.confidence:.0%}." if diagnosis.confidence else ""
        page = Page(
            title=f"{diagnosis.file.name}: {diagnosis.label}",
            subtitle=subtitle,
            verdict=[diagnosis.reason + confidence],
            warnings=diagnosis.notes,
            sections=[evidence, Section("Probabilities and symptoms", _build_tables(diagnosis))],
        )
        stem = re.sub(r"[^\w.-]", "_", diagnosis.file.stem)[:60].lstrip(".") or "recording"
        path = find_unused_path(self.directory / f"{stem}.html", self._is_writable)
        write_html(path, page)
        self.written_paths.add(path)
        return path
