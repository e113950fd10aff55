"""A fresh model from the workload."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from rampup.engine.context import RunContext
from rampup.engine.hardware import seed_all
from rampup.errors import InputError
from rampup.faults.exceptions import blaming_the_workload

_USED = "_trained_by_rampup"


def build_model(run: RunContext, device: torch.device) -> nn.Module:
    """The same seed gives the model that `torch.manual_seed(seed)` gives in the user's own script."""
    seed_all(run.spec.seed)
    with blaming_the_workload("The model cannot be built."):
        model = run.workload.model()
    if not isinstance(model, nn.Module):
        raise InputError(
            f"model() gave a {type(model).__name__}. It must build a torch.nn.Module. For JAX, the loss takes "
            "(params, state, batch, key); for Keras, use rampup.from_keras."
        )
    _require_fresh(model)
    lazy = [each for each in model.modules() if isinstance(each, LazyModuleMixin) and each.has_uninitialized_params()]
    if lazy:
        _continue_the_seed(lazy, device)
    return model


def to_channels_last(model: nn.Module) -> None:
    """Lays out the convolutions' weights so, and their outputs follow."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and not is_lazy(module.weight):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)


def _continue_the_seed(lazy: list[Any], device: torch.device) -> None:
    """Lazy modules draw their weights from where `model()` left the generator, and so alike on every rank."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()

    def seeded(module: Any, initialize: Callable[..., None]) -> Callable[..., None]:
        @wraps(initialize)
        def initialize_from_seed(*args: Any, **kwargs: Any) -> None:
            nonlocal state
            del module.initialize_parameters
            of_the_step = generator.get_state()
            generator.set_state(state)
            initialize(*args, **kwargs)
            state = generator.get_state()
            generator.set_state(of_the_step)

        return initialize_from_seed

    for module in lazy:
        module.initialize_parameters = seeded(module, module.initialize_parameters)


def _require_fresh(model: nn.Module) -> None:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if any(getattr(parameter, _USED, False) for parameter in trainable):
        raise InputError(
            "model() gave weights that an earlier run has used, so the runs would not be independent. Build the model "
            "inside it, as in `lambda: Net()`, or return `copy.deepcopy(net)`."
        )
    for parameter in trainable:
        setattr(parameter, _USED, True)
