"""Training rows for the `symptoms` network: each frame's symptoms, in place of a window's samples."""

from collections.abc import Sequence

import numpy as np

from tasks.data.task import UNLABELLED, Clip, Task
from tasks.data.windows import NO_LABEL
from tasks.errors import FedslimError
from tasks.features.frames import OrderFeatureExtractor
from tasks.features.symptoms import SYMPTOMS

MAX_FRAMES_PER_CLIP, MAX_ROWS_PER_CLIP = 12, 48


def build_symptom_rows(
    clips: Sequence[Clip], task: Task, extractor: OrderFeatureExtractor, snr_db: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns (rows, 1, symptoms) and their labels. Frames are few, so they repeat to fill an epoch."""
    rows, labels = [np.zeros((0, len(SYMPTOMS)), np.float32)], [np.zeros(0, np.int64)]
    for clip in clips:
        if frames := extractor.extract_frames(clip, MAX_FRAMES_PER_CLIP, snr_db=snr_db):
            baseline = extractor.compute_baseline(clip, excluded_clip=clip)
            symptoms = frames.compute_symptoms(baseline or extractor.compute_baseline(clip), pooled=False)
            row_count = min(clip.window_count, MAX_ROWS_PER_CLIP)
            label = NO_LABEL if clip.label == UNLABELLED else task.classes.index(clip.label)
            rows.append(symptoms[np.arange(row_count) % len(symptoms)])
            labels.append(np.full(row_count, label))
        elif clip.machine.rpm is None:
            error = extractor.get_framing_error(clip)
            raise FedslimError(f"The model `symptoms` can't use {clip.name}: {error}.")
    return np.concatenate(rows)[:, None].astype(np.float32), np.concatenate(labels)
