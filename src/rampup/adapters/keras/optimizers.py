"""A Keras optimizer as a workload's own. Adam, AdamW and SGD become torch's, which the search may then replace."""

import math
from collections.abc import Callable
from typing import Any

import torch

from rampup.adapters.keras.module import KerasModule
from rampup.adapters.refusal import cannot_honour
from rampup.recipe import Recipe

_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")
_LOOKS_AT_A_SCHEDULE = 256  # for its peak


def optimizer_and_schedule(
    given: Any, keras: Any, steps: int
) -> tuple[Callable[[KerasModule, Recipe], Any], Callable[[float], float] | None]:
    """Gives a workload's two members, for a prototype of so many steps."""
    template = keras.optimizers.get(given)
    template = getattr(template, "inner_optimizer", template)  # rampup scales the loss itself.
    settings = template.get_config()
    for name in ("use_ema", "gradient_accumulation_steps", "loss_scale_factor"):
        if settings.get(name):
            raise cannot_honour(f"the optimizer's {name}", "The recipe has average, micro_batch_size and precision.")
    if getattr(template, "_exclude_from_weight_decay", None) or getattr(
        template, "_exclude_from_weight_decay_pattern", None
    ):
        raise cannot_honour("exclude_from_weight_decay", "Give optimizer= a function that builds torch's groups.")
    rate, schedule = template._learning_rate, None
    if is_scheduled := isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        peak = max(float(rate(step)) for step in range(0, steps, math.ceil(steps / _LOOKS_AT_A_SCHEDULE)))

        def schedule(progress: float) -> float:
            return float(rate(int(progress * steps + 1e-6))) / peak

    else:
        peak = float(f"{settings['learning_rate']:.7g}")  # Keras holds it in float32.
    settings["learning_rate"] = peak
    name = type(template).__name__ if type(template).__module__.startswith("keras.") else ""

    def optimizer(module: KerasModule, recipe: Recipe) -> torch.optim.Optimizer:
        parameters, is_clipped = list(module.parameters()), any(settings.get(key) for key in _CLIPPING)
        if name in ("Adam", "AdamW") and not is_clipped and not settings["amsgrad"]:
            return _adam(parameters, settings)
        # Keras's momentum holds the rate, so it is torch's only while the rate stays.
        if name == "SGD" and not (is_clipped or settings["weight_decay"] or (settings["momentum"] and is_scheduled)):
            momentum = settings["momentum"]
            return torch.optim.SGD(parameters, peak, momentum, nesterov=bool(momentum and settings["nesterov"]))
        return KerasOptimizer(type(template).from_config(settings), module.keras.trainable_weights)

    return optimizer, schedule


def _adam(parameters: list[Any], settings: dict[str, Any]) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if settings["weight_decay"] else torch.optim.Adam
    betas, decay = (settings["beta_1"], settings["beta_2"]), settings["weight_decay"] or 0
    optimizer = kind(parameters, settings["learning_rate"], betas, settings["epsilon"], decay)
    optimizer.register_step_pre_hook(_correct_epsilon)
    return optimizer


def _correct_epsilon(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Keras adds epsilon before the correction for the average's start, and torch after it."""
    for group in optimizer.param_groups:
        if "betas" in group:
            group["keras_steps"] = group.get("keras_steps", 0) + 1
            epsilon = group.setdefault("keras_epsilon", group["eps"])
            group["eps"] = epsilon / math.sqrt(1 - group["betas"][1] ** group["keras_steps"])


class KerasOptimizer(torch.optim.Optimizer):
    """Has Keras's own optimizer take each step."""

    def __init__(self, inner: Any, variables: list[Any]) -> None:
        super().__init__([each.value for each in variables], {"lr": float(inner.learning_rate)})
        self._inner, self._variables = inner, variables
        inner.build(variables)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._inner.learning_rate = self.param_groups[0]["lr"]
        used = [each for each in self._variables if each.value.grad is not None]
        self._inner.apply([each.value.grad for each in used], used)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"keras": [each.value.detach() for each in self._inner.variables]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for variable, value in zip(self._inner.variables, state_dict["keras"], strict=True):
            variable.assign(value)
