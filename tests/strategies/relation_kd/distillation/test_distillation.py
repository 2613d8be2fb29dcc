"""RelationKD's teacher and student, in whole runs."""

import numpy as np
import pytest
import torch
from helpers import are_arrays_equal, get_message_arrays, load_network, load_weights
from lab_helpers import write_recordings

from tasks.errors import FedslimError
from tasks.models.discriminant import HeadSettings, Moments, fit_discriminant

PAPER = {"strategy": "relation-kd-paper", "rounds": 1}
DESCRIPTORS = "outputs prototype_relation sensitivity_relation counts reliability dispersion"


def collect_uploaded_names(wire):
    return {name for _, _, reply in wire.log for name in get_message_arrays(reply)}


def test_paper_method_uploads_only_descriptors(run, wire):
    result = run(**PAPER)
    assert collect_uploaded_names(wire) == {f"descriptors/{name}" for name in DESCRIPTORS.split()}
    records = [record for _, _, reply in wire.log for record in reply.content.values()]
    keys = {key.partition("/")[0] for record in records for key in record}
    counts = {"num-examples", "trained-windows", "confusion", "train_loss", "loss", "accuracy"}
    assert keys == {"packed", "site", "sensors", "summary", *counts}
    assert result["parameters"] <= 0.48 * result["teacher"]["parameters"]
    assert sum(value.size for value in load_weights(result).values()) == result["parameters"]


def test_each_loss_weight_changes_teacher(run, tmp_path):
    scenario = tmp_path / "uneven.toml"
    scenario.write_text(
        'dataset = "rig"\nconditions = ["20Hz"]\nrare-classes = ["healthy"]\ntest.windows = 1\n'
        "[[sites]]\nwindows = 12\nrare-windows = 4\n[[sites]]\nwindows = 6\n"
    )

    def train_teacher(**overrides):
        overrides["scenario"] = str(scenario)
        return load_weights(
            run(**PAPER, student_steps=1, server_steps=3, **overrides), "checkpoint.safetensors"
        )

    full = train_teacher()
    assert are_arrays_equal(full, train_teacher())
    terms = ("label", "output", "prototype", "sensitivity", "scarcity", "reliability", "dispersion")
    for key in ("balance_exponent", *(f"{term}_weight" for term in terms)):
        assert not are_arrays_equal(full, train_teacher(**{key: 0})), key


def test_solved_head_recalls_class_absent_from_calibration_set(run, wire):
    result = run(window=2048)
    assert {name.split("/")[0] for name in collect_uploaded_names(wire)} == {
        "statistics",
        "descriptors",
        "moments",
    }
    assert result["calibration_windows"]["broken-rotor-bar"] == 0
    assert result["rare_recall"] > 0.75 and result["accuracy"] > 0.93
    assert result["parameters"] <= 0.48 * result["teacher"]["parameters"]
    assert run(window=2048, fitted_head=False)["rare_recall"] < 0.2


def build_moments(means, counts, spread=1.0):
    root = spread * torch.eye(2)[tuple(torch.tril_indices(2, 2))]
    return Moments(
        torch.tensor(counts), torch.tensor(means, dtype=torch.float32), root, np.ones(len(means[0]))
    )


def test_solved_head_matches_linear_discriminant():
    plain = HeadSettings(site_offsets=False, site_spread=0)
    weights, biases, known = fit_discriminant(
        [build_moments([[0, 0], [4, 2], [9, 9]], [5, 500, 0], spread=2)], plain
    )
    # Equal priors despite the counts: the boundary is halfway, along (difference of means) / variance.
    np.testing.assert_allclose(weights[1] - weights[0], [1, 0.5], atol=1e-6)
    assert float(biases[1] - biases[0]) == pytest.approx(-2.5)
    assert known.tolist() == [True, True, False]


def test_solved_head_subtracts_site_offset_from_exclusive_class():
    reference = build_moments([[0, 0], [8, 0], [0, 0]], [900, 900, 0])
    shifted = build_moments([[0, 6], [8, 6], [4, 6]], [900, 900, 900])

    def measure_rare_offset(**settings):
        weights, _, _ = fit_discriminant([reference, shifted], HeadSettings(site_spread=0, **settings))
        return float(weights[2, 1] - weights[0, 1])

    assert measure_rare_offset(site_offsets=False) == pytest.approx(3)
    assert abs(measure_rare_offset()) < 0.7


def test_student_meets_budget_and_reports_failed_check(run):
    result = run(max_parameters=750, relaxations=1, accuracy_tolerance=0, window=1024)
    assert result["parameters"] <= 750
    assert not result["preservation"]["met"] and result["preservation"]["attempts"] == 2
    assert any("750" in note and "max-parameters" in note for note in result["notes"])
    with pytest.raises(FedslimError, match=r"max-parameters=50\D+\d+"):
        run(max_parameters=50)


def test_sparsity_closes_gates(run):
    gates = np.concatenate(run(student_steps=120, rounds=1)["gates"])
    assert (gates < 0.4).any() and (gates > 0.6).any()


def test_student_without_calibration_set_requires_shared_weights(run, wire):
    with pytest.raises(FedslimError, match=r"site `server`.*share-weights"):
        run(calibration="none", student=True)
    assert run(calibration="none")["teacher"] is None
    assert {name.split("/")[0] for name in collect_uploaded_names(wire)} == {"statistics"}
    result = run(calibration="none", share_weights=True, window=2048)
    assert any(name.startswith("weights/") for name in collect_uploaded_names(wire))
    assert result["accuracy"] > 0.9 and result["rare_recall"] > 0.7


def test_teacher_learns_from_unlabelled_calibration_set(run):
    result = run(
        calibration="unlabelled", fitted_head=False, window=2048, rounds=3, local_epochs=4, server_steps=30
    )
    assert result["teacher"]["accuracy"] > 0.7  # chance is 0.17


def test_single_window_class_is_withheld_with_warning(run, wire, tmp_path):
    scenario = tmp_path / "scarce.toml"
    scenario.write_text(
        'dataset = "rig"\nrare-classes = ["inner-race"]\nconditions = ["20Hz"]\n'
        "calibration.rare-windows = 0\n"
        "[[sites]]\nwindows = 8\nrare-windows = 1\n[[sites]]\nwindows = 8\nrare-windows = 0\n"
    )
    result, rare = run(scenario=str(scenario)), 2
    for _, _, reply in wire.log:
        for name, value in get_message_arrays(reply).items():
            if name.startswith("statistics/"):  # these count along the site's classes
                labels = reply.content["report"]["labels"]
                if rare in labels and name.endswith(("counts", "means")):
                    assert not value[labels.index(rare)].any(), name
                assert not name.endswith("label") or rare not in [labels[label] for label in value]
            elif not name.endswith(("root", "steps", "outputs")):
                assert not value[rare].any(), name
    assert {"site-1" in note for note in result["notes"] if "inner-race" in note} == {True, False}
    assert np.array(result["confusion"])[:, rare].sum() == 0


def test_moments_cover_only_sensors_of_site(run, wire, tmp_path):
    scenario = tmp_path / "fragmented.toml"
    scenario.write_text(
        'dataset = "rig"\nrare-classes = ["outer-race"]\nconditions = ["25Hz"]\n'
        "calibration.rare-windows = 0\n"
        '[[sites]]\nwindows = 40\nsensors = ["vibration"]\n'
        '[[sites]]\nwindows = 40\nrare-windows = 0\nsensors = ["sound"]\n'
    )
    result = run(scenario=str(scenario), window=2048)
    keys = {
        site: {name[:9] for name in get_message_arrays(reply)}
        for site, _, reply in wire.list_exchanges("moments")
    }
    assert keys == {"site-1": {"moments/0"}, "site-2": {"moments/1"}}
    # No site has sound of the rare fault, and that must not count against it.
    assert result["rare_recall"] > 0.9 and result["accuracy"] > 0.93


def test_lt_teacher_learns_calibration_set(run, tmp_path):
    for seed, site in enumerate(["site-1", "site-2", "server"]):
        write_recordings(tmp_path / "data" / site, seed)
    teacher = {"model": "lt", "lt_widths": "8,8,16,16", "lt_depths": "1,1,1,1", "server_steps": 40}
    # A solved head would separate the tones even behind an untrained teacher.
    result = run(
        data=str(tmp_path / "data"), **teacher, fitted_head=False, augment=False, rounds=1, window=2048
    )
    assert result["teacher"]["accuracy"] > 0.95
    assert load_network(result).spec.model == "spectral"


def test_mixed_precision_changes_weights_but_keeps_accuracy(run):
    exact, mixed = (run(window=2048, rounds=1, precision=name) for name in ("float32", "bfloat16"))
    assert mixed["precision"] == "bfloat16" and not are_arrays_equal(load_weights(exact), load_weights(mixed))
    assert mixed["accuracy"] == pytest.approx(exact["accuracy"], abs=0.02)
