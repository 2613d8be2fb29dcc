"""Adapts a user's network, named as `module:Class`, to the branch interface."""

import torch
from torch import Tensor, nn

from tasks.errors import FedslimError
from tasks.models.spec import ModelSpec
from tasks.plugins import list_constructor_parameters, load_class


class CustomBranch(nn.Module):
    """Wraps a module that maps (windows, 1, samples) to features. A probe call determines `width`."""

    def __init__(self, spec: ModelSpec, widths: tuple[int, ...]) -> None:
        super().__init__()
        module_class = load_class(spec.model, nn.Module)
        arguments = {"window": spec.window} if "window" in list_constructor_parameters(module_class) else {}
        try:
            self.module, probe = module_class(**arguments), module_class(**arguments)
            rng_state = torch.get_rng_state()
            with torch.no_grad():
                self.width = probe.train()(torch.ones(2, 1, spec.window)).flatten(1).shape[1]
        except Exception as error:  # it is the user's code, and may raise anything
            raise FedslimError(
                f"{spec.model} must build with no arguments but `window`, and map a tensor of (windows, 1, "
                f"{spec.window}) to (windows, features). It raised {type(error).__name__}: {error}"
            ) from error
        self.is_random = not torch.equal(rng_state, torch.get_rng_state())  # as with dropout

    def forward(self, samples: Tensor) -> Tensor:
        return self.module(samples[:, None]).flatten(1)
