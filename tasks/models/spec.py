"""The description from which a network is built, and each built-in model's default sizes."""

from typing import Literal

from tasks.data.task import Task
from tasks.features.fingerprint import BAND_COUNT
from tasks.features.symptoms import SYMPTOMS
from tasks.name_lists import split_names
from tasks.settings import ModelSettings, Section

WIDTHS = {
    "spectral": (64, 24),
    "symptoms": (32, 16),
    "cnn": (16, 32, 64),
    "lt": (48, 96, 192, 384),
    "lt-small": (32, 32, 32, 32),
    "cnn-2d": (32, 64, 64),
    "uniformer": (64, 128, 320, 512),
}
DEPTHS: dict[str, tuple[int, ...]] = {"lt": (1, 1, 5, 1), "lt-small": (1, 1, 1, 1)}
# Chains of blocks, whose channels can be gated and removed.
SLIMMABLE_MODELS = ("spectral", "symptoms", "cnn")
DENSE_MODELS = ("spectral", "symptoms")  # dense layers on fixed features
HIDDEN_WIDTH, CNN_STRIDE = 64, 8


class ModelSpec(Section):
    """A network's architecture. It is stored as JSON beside the weights, under these field names."""

    model: str
    window: int  # input length: samples, or symptoms for the `symptoms` model
    classes: int
    widths: tuple[tuple[int, ...], ...]  # for each sensor, its branch's channels
    head: Literal["hidden", "linear", "fitted"]
    hidden: int = HIDDEN_WIDTH
    gated: bool = False
    bands: int = BAND_COUNT
    depths: tuple[int, ...] = ()
    expansion: int = 2
    se: str = "first"  # which blocks of each LT stage have squeeze-and-excitation


def build_model_spec(settings: ModelSettings, task: Task, model: str | None = None) -> ModelSpec:
    """Describes the network for a task: `model` if it is given, or else the one in the settings."""
    model = model or settings.model
    widths, depths = WIDTHS.get(model, ()), DEPTHS.get(model, ())
    if model in DEPTHS:
        widths = tuple(map(int, split_names(settings.lt_widths))) or widths
        depths = tuple(map(int, split_names(settings.lt_depths))) or depths
    return ModelSpec(
        model=model,
        window=len(SYMPTOMS) if model == "symptoms" else task.window,
        classes=len(task.classes),
        widths=(widths,) * (1 if model == "symptoms" else len(task.sensors)),
        head="hidden" if model in SLIMMABLE_MODELS else "linear",
        depths=depths,
        expansion=settings.lt_expansion,
        se=settings.lt_se,
    )
