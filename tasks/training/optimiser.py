"""SGD and Adam through torch's functional API.

The classes in `torch.optim` import torch's compiler, which takes about a second in each process.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from tasks.settings import TrainingSettings

type ParameterGroup = tuple[Sequence[Tensor], float]  # parameters and their learning rate

_apply_sgd = partial(sgd, foreach=True, weight_decay=0.0, dampening=0.0, nesterov=False, maximize=False)
_apply_adam = partial(
    adam, fused=True, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0, amsgrad=False, maximize=False
)


class Optimiser:
    """SGD with momentum or Adam, as `settings.optimizer` selects, without weight decay."""

    def __init__(self, groups: Sequence[ParameterGroup], settings: TrainingSettings) -> None:
        self.groups, self.settings = groups, settings
        self.state = {
            parameter: (torch.zeros_like(parameter), torch.zeros_like(parameter), parameter.new_zeros(()))
            for parameters, _ in groups
            for parameter in parameters
        }

    @torch.no_grad()
    def apply_gradients(self) -> None:
        """Updates each parameter that has a gradient, and clears that gradient."""
        for group, rate in self.groups:
            if not (parameters := [parameter for parameter in group if parameter.grad is not None]):
                continue
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            means, squares, steps = map(list, zip(*map(self.state.__getitem__, parameters), strict=True))
            if self.settings.optimizer == "sgd":
                _apply_sgd(parameters, gradients, means, lr=rate, momentum=self.settings.momentum)
            else:
                _apply_adam(parameters, gradients, means, squares, [], steps, lr=rate)
            for parameter in parameters:
                parameter.grad = None
