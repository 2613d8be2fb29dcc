"""Formats the reason for a diagnosis as a sentence."""

from collections.abc import Sequence

from tasks.diagnosis.clips import ClipDiagnosis
from tasks.diagnosis.decision import Reason
from tasks.features.symptoms import CHANGE, NONE, SYMPTOMS

CLOSED_SET_NOTE = (
    "This model can't answer `unknown`, so it names a class even for a fault or a machine "
    "that it has never met"
)
NOT_RUNNING_REASON = (
    "This is not a running machine: it is noise, hum or a tone, or far quieter than the baseline."
)


def get_dominant_symptom(finding: ClipDiagnosis) -> int | None:
    """Returns the index in SYMPTOMS of the largest share, or None if that is `none` or none is measured."""
    symptoms = finding.evidence.symptoms
    return None if symptoms is None or symptoms[0].argmax() == NONE else int(symptoms[0].argmax())


def format_reason(finding: ClipDiagnosis, classes: Sequence[str]) -> str:
    """Returns the sentence that explains `finding`. `classes` has the model's class names."""
    second, best = (classes[index] for index in finding.decision.probabilities[0].argsort()[-2:])
    symptom = get_dominant_symptom(finding)
    description = "" if symptom is None else list(SYMPTOMS.values())[symptom]
    clause = f", and shows {description}" if description else ""
    inputs = "a baseline" if finding.frames else "its speed, its bearing and a baseline"
    hint = "" if finding.baseline else f" If the model doesn't know this machine, give {inputs}."
    sentence = {
        Reason.FINGERPRINT: f"It matches known recordings of {best}{'' if symptom == CHANGE else clause}.",
        Reason.SYMPTOMS: f"It shows {description}, as {best} does on other machines.",
        Reason.LIKE_BASELINE: "It resembles the machine's baseline, and shows no symptom.",
        Reason.UNKNOWN_CLASS: f"It is unlike any known class{clause}.{hint}",
        Reason.UNKNOWN_MACHINE: f"It is unlike any machine that the model knows{clause}. Give {inputs}.",
        Reason.NOT_RUNNING: NOT_RUNNING_REASON,
        Reason.LOUD: "It sounds like the machine's baseline, but its level is far higher.",
        Reason.AMBIGUOUS: f"It shows {description}, which fits both {best} and {second}.",
        Reason.LIKELIEST: f"It is the likeliest class. {CLOSED_SET_NOTE}.",
    }[Reason(finding.decision.reason[0])]
    if not finding.starts_at:
        return sentence if finding.starts_at is None else f"At its start, {sentence[0].lower()}{sentence[1:]}"
    return f"From {finding.starts_at:.2f} s, {sentence[0].lower()}{sentence[1:]}"
