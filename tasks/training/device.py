"""Chooses the device, and sets the process up for training on it."""

from functools import partial

import torch

from tasks.errors import FedslimError
from tasks.process import enable_memory_retention, register_restore_callback
from tasks.settings import TrainingSettings


def prepare_device(settings: TrainingSettings) -> torch.device:
    """Returns the device to train on. Call it in each thread that trains."""
    register_restore_callback("threads", partial(torch.set_num_threads, torch.get_num_threads()))
    # Rounding depends on the thread count, so each site uses one, and sites run in parallel.
    torch.set_num_threads(1)
    enable_memory_retention()
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise FedslimError("device=cuda, but torch sees no GPU here.")
    if settings.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    cudnn = torch.backends.cudnn
    for name, value in {"deterministic": True, "allow_tf32": False}.items():  # TF32 is not float32
        register_restore_callback(name, partial(setattr, cudnn, name, getattr(cudnn, name)))
        setattr(cudnn, name, value)
    return torch.device("cuda")
