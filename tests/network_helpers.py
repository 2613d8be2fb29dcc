"""Builds tasks, networks and inputs for the tests of the models, their training and their export."""

import torch
from helpers import CPU

from tasks.data.task import Task
from tasks.models.network import build_network
from tasks.models.spec import build_model_spec
from tasks.settings import ModelSettings
from tasks.signal.spectra import standardise_rows

NARROW_LT = {"model": "lt", "lt_widths": "8,8,16,16", "lt_depths": "1,1,2,1"}


def build_task(sensor_count=1, window=2048, class_count=10):
    names = tuple(f"class {index}" for index in range(class_count))
    return Task(classes=names, sensors=("a", "b")[:sensor_count], sample_rate=48000, window=window)


def build_task_network(task, spec_changes=(), **settings):
    return build_network(build_model_spec(ModelSettings(**settings), task).replace(**dict(spec_changes)), CPU)


def generate_windows(task, count=5):
    """Returns standardised coloured noise, as (count, sensors, window)."""
    noise = torch.randn(count, len(task.sensors), task.window, generator=torch.Generator().manual_seed(0))
    return torch.from_numpy(standardise_rows((noise + noise.cumsum(2) / 10).numpy()))
