"""The settings of RelationKD. A weight of 0 switches its term off."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, Literal, Self

from pydantic import Field

from strategies.settings import EXCHANGE_KEYS, PRESETS, CalibrationSettings, SlimmingSettings
from tasks.models.discriminant import HeadSettings
from tasks.name_lists import split_names
from tasks.settings import DataSettings, Section

FIRST_STAGE_KEYS = frozenset(
    [
        *DataSettings.list_keys(),
        *HeadSettings.list_keys(),
        *EXCHANGE_KEYS,
        *("int8", "device", "student", "student-keys"),
    ]
)
NO_KEYS = "none"  # an empty string would mean that `student-keys` is unset


class TeacherSettings(Section):
    """The sites' descriptors, their fusion, and the teacher's loss."""

    share_weights: bool = Field(
        default=False, description="Sites also upload weights; needs no calibration set"
    )
    temperature: float = Field(default=3.0, gt=0, description="T, Eq. 3")
    balance_exponent: float = Field(default=0.5, ge=0, description="Eta, Eq. 2")
    scarcity_weight: float = Field(default=1.0, ge=0, description="Beta 1, Eq. 10")
    reliability_weight: float = Field(default=1.0, ge=0, description="Beta 2, Eq. 10")
    dispersion_weight: float = Field(default=0.5, ge=0, description="Beta 3, Eq. 10")
    label_weight: float = Field(default=1.0, ge=0, description="Of the teacher's supervised loss, Eq. 12")
    output_weight: float = Field(default=1.0, ge=0, description="Lambda o and mu o, Eq. 12 and 14")
    prototype_weight: float = Field(default=0.5, ge=0, description="Lambda p and mu p, Eq. 12 and 14")
    sensitivity_weight: float = Field(default=0.5, ge=0, description="Lambda s and mu s, Eq. 12 and 14")


class StudentSettings(Section):
    """The gated student, its slimming, and the check that it preserves the teacher's scores."""

    student_model: Literal["spectral", "cnn"] = Field(default="spectral", description="`spectral` or `cnn`")
    student_steps: int = Field(
        default=200, ge=1, description="Steps of gated distillation; fine-tuning takes half"
    )
    student_learning_rate: float = Field(default=3e-3, gt=0, description="For the student's weights")
    gate_learning_rate: float = Field(default=2e-2, gt=0, description="For its gates")
    sparsity_weight: float = Field(
        default=1e-4, ge=0, description="Mu g, Eq. 14; rises while over the budget"
    )
    binary_weight: float = Field(default=1e-3, ge=0, description="Mu b, Eq. 14")
    retention_threshold: float = Field(default=0.5, ge=0, le=1, description="Xi, Eq. 15")
    accuracy_tolerance: float = Field(default=0.01, ge=0, le=1, description="Delta a, Eq. 16")
    rare_tolerance: float = Field(default=0.02, ge=0, le=1, description="Delta r, Eq. 16")
    relaxations: int = Field(default=2, ge=0, description="Times to relax and fine-tune if Eq. 16 fails")


class PaperSettings(StudentSettings, TeacherSettings, SlimmingSettings, CalibrationSettings):
    """RelationKD as published, with the paper's training settings as defaults."""

    defaults: ClassVar[Mapping[str, object]] = PRESETS["relation-kd-paper"]

    mask_absent_classes: bool = Field(
        default=False, description="A site's softmax leaves out classes it lacks"
    )


class RelationKDSettings(HeadSettings, PaperSettings):
    """Both stages of the default method. FIRST_STAGE_KEYS lists those that need no teacher or student."""

    defaults: ClassVar[Mapping[str, object]] = {"rounds": 5, "mask-absent-classes": True}

    fitted_head: bool = Field(default=True, description="Solve the head from the sites' class moments")
    student: bool | None = Field(
        default=None,
        description="Also train a teacher and a student; unset: in a scenario, or if a key of theirs is set",
    )
    student_keys: str | None = Field(
        default=None, description="Their keys that were set; a run fills this in"
    )

    @classmethod
    def select_scenario_defaults(cls, scenario_settings: Mapping[str, object]) -> dict[str, object]:
        """Ignores `model=symptoms`, since the first stage uses the symptoms with any model."""
        return {
            key: value for key, value in scenario_settings.items() if (key, value) != ("model", "symptoms")
        }

    @classmethod
    def record_explicit_keys(cls, keys: Iterable[str]) -> dict[str, object]:
        """Returns `student-keys`, which lists those of `keys` that only the second stage reads."""
        second_stage_keys = set(keys) - FIRST_STAGE_KEYS
        return {
            "student-keys": ",".join(key for key in cls.list_keys() if key in second_stage_keys) or NO_KEYS
        }

    @classmethod
    def select(cls, values: Mapping[str, object]) -> Self:
        """Also resolves an unset `student` to False where `data` is set and no second-stage key is."""
        settings = super().select(values)
        is_off = settings.student is None and settings.data is not None and not settings.get_student_keys()
        return settings.replace(student=False) if is_off else settings

    def get_student_keys(self) -> tuple[str, ...]:
        """Returns the explicitly set keys that only the second stage reads."""
        return () if self.student_keys == NO_KEYS else split_names(self.student_keys)
