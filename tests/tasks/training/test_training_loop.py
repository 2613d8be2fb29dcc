"""The training loop, its optimiser and its augmentation."""

import pytest
import torch
from network_helpers import build_task, build_task_network, generate_windows

from tasks.models.tensors import Windows
from tasks.settings import TrainingSettings
from tasks.training.augmentation import SENSOR_DROPOUT, add_random_noise, augment_batch
from tasks.training.loop import torch_generator, train_network
from tasks.training.optimiser import Optimiser

TASK = build_task(sensor_count=2, window=256, class_count=3)


def test_train_network_cached_fingerprints_match_recomputed_ones():
    network = build_task_network(TASK, {"widths": ((8, 4),) * 2})
    windows, errors = Windows(generate_windows(TASK, 20), torch.arange(20) % 3), []

    def compute_loss(network, batch):
        for _ in range(2):
            logits = network(batch.samples)
            errors.append(float((logits - network(batch.samples.clone())).detach().abs().max()))
            batch.samples[0] = batch.samples[0].flip(1).roll(9).square()  # as a user's loss might
        return logits.sum()

    settings, random = TrainingSettings(augment=True), torch_generator("cache")
    result = train_network(network, windows, settings, random, steps=3, learning_rate=1e-3, loss=compute_loss)
    assert len(errors) == 6 and max(errors) < 1e-5
    assert result.window_count == 60 and not network.training


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_optimiser_matches_update_equations(name):
    parameter = torch.tensor([1.0, -2.0], requires_grad=True)
    optimiser = Optimiser([([parameter], 0.1)], TrainingSettings(optimizer=name, momentum=0.5))
    for _ in range(2):
        (parameter * torch.tensor([3.0, -4.0])).sum().backward()
        optimiser.apply_gradients()
    # With a constant gradient g, SGD moves by 0.1 x (g + 1.5 g), and Adam by 0.1 x sign(g) in each step.
    assert parameter.tolist() == pytest.approx({"sgd": [0.25, -1.0], "adam": [0.8, -1.8]}[name], abs=1e-5)


def test_add_random_noise_keeps_unit_power_and_absent_sensors():
    samples = generate_windows(build_task(sensor_count=2), 200)
    samples[:, 1] = 0
    noised = add_random_noise(samples, torch_generator("noise"))
    assert not noised[:, 1].any()
    assert noised[:, 0].square().mean(1).numpy() == pytest.approx(1, abs=0.12)
    gain = (noised[:, 0] * samples[:, 0]).mean(1, keepdim=True)
    snr_db = 10 * torch.log10(gain[:, 0].square() / (noised[:, 0] - gain * samples[:, 0]).square().mean(1))
    assert (float(snr_db.min()), float(snr_db.max())) == pytest.approx((0, 30), abs=1)


def test_augment_batch_reports_changed_rows_and_keeps_one_sensor():
    original = generate_windows(TASK, 400)
    samples = original.clone()
    changed_rows = augment_batch(samples, torch_generator("augment"))
    is_present = samples.any(2)
    is_changed = (samples != original * is_present[:, :, None]).flatten(1).any(1)
    assert is_changed[changed_rows].all() and is_changed.sum() == len(samples[changed_rows]) == 200
    assert is_present.any(1).all()
    expected_rate = SENSOR_DROPOUT - SENSOR_DROPOUT**2 / 2  # where both would be dropped, one stays
    assert float((~is_present).float().mean()) == pytest.approx(expected_rate, abs=0.04)
