"""The optimizer that a recipe or a workload asks for, and the recipe that it really runs."""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn, optim

from rampup.engine.torch.slices import is_sharded
from rampup.engine.torch.sparse import trained_tables
from rampup.errors import InputError
from rampup.faults.exceptions import blaming_the_workload
from rampup.recipe import Recipe
from rampup.recipe.recipe import optimizer_names
from rampup.techniques.registry import optimizer_of
from rampup.wording import settings_text

_KINDS = {optim.SGD: "sgd", optim.Adam: "adam", optim.AdamW: "adamw"}
_ROW_BY_ROW = {
    *_KINDS,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.SparseAdam,
}
_HYPERPARAMETERS = ("momentum", "betas", "eps", "weight_decay")
_SETTINGS = ("optimizer", "lr", *_HYPERPARAMETERS)
# A group's keys that choose an implementation, or that the optimizer's name implies.
_MACHINERY = ("fused", "foreach", "capturable", "differentiable", "decoupled_weight_decay")
_SCHEDULER = "A scheduler goes in schedule=rampup.from_scheduler(...)."
IN_THE_MODULE = "Make them part of the module that model() returns, and have the loss take them from there."


class Declared(Protocol):
    """The two members of a workload that say what its optimizer is."""

    @property
    def optimizer(self) -> Callable[[Any, Recipe], Any] | None: ...

    @property
    def recipe(self) -> Recipe: ...


class BuiltOptimizer(NamedTuple):
    optimizer: optim.Optimizer  # Every group's `lr` is its peak rate.
    recipe: Recipe  # as it really runs
    notes: list[str]
    is_users: bool = False


def build_optimizer(
    workload: Declared, recipe: Recipe, model: nn.Module, asked: Collection[str] = ()
) -> BuiltOptimizer:
    """The recipe's optimizer, or the workload's own with the settings that are `asked` for or that `recipe` changes."""
    if workload.optimizer is not None:
        built = _own(workload, recipe, model, asked)
    elif recipe.optimizer == "own":
        raise InputError(f"optimizer=own needs a workload with optimizer=. Choose from {', '.join(optimizer_names())}.")
    else:
        built = BuiltOptimizer(_named(recipe, [{"params": list(model.parameters())}], model), recipe, [])
    if recipe.table_lr_factor != 1:
        _set_tables_apart(built.optimizer, model, recipe.table_lr_factor)
    if recipe.fuses("optimizer"):
        fuse(built.optimizer)
    return built


def fuse(optimizer: optim.Optimizer) -> None:
    """Has torch's SGD, Adam or AdamW use its fused kernel from now on. Any other optimizer stays as it is."""
    for group in optimizer.param_groups if type(optimizer) in _KINDS else ():
        if lacks_a_fused_kernel(optimizer, group):
            group.update(fused=False)
        elif all(each.is_floating_point() for each in group["params"] if each.requires_grad):
            group.update(fused=True, foreach=None)
            for parameter in group["params"]:
                if "step" in (state := optimizer.state.get(parameter, {})):
                    state["step"] = state["step"].to(parameter.device, torch.float32)


def lacks_a_fused_kernel(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    """Torch's fused SGD takes no sharded tensors."""
    return type(optimizer) is optim.SGD and any(map(is_sharded, group["params"]))


def is_wholly_fused(optimizer: optim.Optimizer) -> bool:
    """Whether it takes its rate, and the word to skip a step, from the device."""
    is_plain = type(optimizer) in _KINDS and "step" not in vars(optimizer)
    return is_plain and all(group.get("fused") and not group.get("dampening") for group in optimizer.param_groups)


def works_row_by_row(built: BuiltOptimizer) -> bool:
    """Whether its update of a table's row is known to depend on that row alone, as LAMB's does not."""
    technique = optimizer_of(built.recipe)
    return type(built.optimizer) in _ROW_BY_ROW or (technique is not None and technique.row_by_row)


def _set_tables_apart(optimizer: optim.Optimizer, model: nn.Module, factor: float) -> None:
    """Moves the embedding tables to groups of their own, with `factor` times the rate."""
    tables = {id(table.weight) for table in trained_tables(model)}
    if not tables or any(group.get("lr") is None for group in optimizer.param_groups):
        raise InputError("table_lr_factor needs an nn.Embedding and an optimizer with a rate. Leave it out.")
    for group in list(optimizer.param_groups):
        if found := [each for each in group["params"] if id(each) in tables]:
            group.pop("param_names", None)
            group["params"] = [each for each in group["params"] if id(each) not in tables]
            optimizer.param_groups.append(group | {"params": found, "lr": factor * group["lr"]})


def _own(workload: Declared, recipe: Recipe, model: nn.Module, asked: Collection[str]) -> BuiltOptimizer:
    """Builds the workload's optimizer as for the prototype, reads its settings, and changes those that are wanted."""
    declared = workload.recipe
    given = recipe.replace(**{key: getattr(declared, key) for key in _SETTINGS}, lr_scaling="none")
    optimizer = _from_workload(workload, model, given)
    real = _read(optimizer, given)
    wanted = _wanted(recipe, given, asked, real["lr"])
    changes = {key: value for key, value in wanted.items() if key != "lr" and value != real[key]}
    if changes:  # The workload may give a setting to some of its groups only.
        optimizer = _from_workload(workload, model, given := given.replace(**changes))
        real = _read(optimizer, given)
    replacing = wanted.get("optimizer", real["optimizer"]) != real["optimizer"]
    foreign = _foreign_keys(optimizer) if replacing else ()
    running = recipe.replace(**real | {key: getattr(declared, key) for key in foreign} | wanted)
    notes = _adjust(optimizer, real, running, changes.keys() - set(foreign))
    if not replacing:
        present = {key for group in optimizer.param_groups for key in group}
        lacking = [key for key in _HYPERPARAMETERS if key in changes and key not in present]
        notes += [f"The workload's optimizer has no {key}, so only its function can use that." for key in lacking]
        return BuiltOptimizer(optimizer, running, notes, is_users=True)
    successor, note = _successor(optimizer, running, foreign, model)
    return BuiltOptimizer(successor, running, [*notes, note])


def _wanted(recipe: Recipe, given: Recipe, asked: Collection[str], real_lr: float) -> dict[str, Any]:
    """The settings that are asked for or differ from the `given` ones. A rate not asked for changes in proportion."""
    keys = [key for key in _SETTINGS if key in asked or getattr(recipe, key) != getattr(given, key)]
    wanted = {key: getattr(recipe, key) for key in keys}
    if "lr" in wanted and "lr" not in asked and real_lr != given.lr:
        wanted["lr"] = real_lr * recipe.lr / given.lr
    if wanted.get("optimizer") == "own":
        del wanted["optimizer"]
    return wanted


def _from_workload(workload: Declared, model: nn.Module, recipe: Recipe) -> optim.Optimizer:
    assert workload.optimizer is not None
    with blaming_the_workload("The optimizer cannot be built."):
        optimizer = workload.optimizer(model, recipe)
    kind = type(optimizer).__name__
    if not isinstance(optimizer, optim.Optimizer):
        raise InputError(f"optimizer(model, recipe) gave a {kind}. Return one torch optimizer. {_SCHEDULER}")
    if any("initial_lr" in group for group in optimizer.param_groups):
        raise InputError(f"optimizer(model, recipe) attaches a scheduler, which nothing would step. {_SCHEDULER}")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise InputError(f"The optimizer {kind} needs a closure, and a step computes its loss once. Choose another.")
    if callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None)):
        raise InputError(
            f"The optimizer {kind} swaps the weights in its own train() and eval(), which rampup does not call. "
            "Choose another, with the recipe's warmup and decay."
        )
    inside = {id(parameter) for parameter in model.parameters()}
    outside = [each for group in optimizer.param_groups for each in group["params"] if id(each) not in inside]
    if outside:
        raise InputError(
            f"The optimizer has {len(outside)} parameter(s) outside the model, the first of shape "
            f"{tuple(outside[0].shape)}, which would be neither saved nor shared between ranks. {IN_THE_MODULE}"
        )
    return optimizer


def _read(optimizer: optim.Optimizer, given: Recipe) -> dict[str, Any]:
    """The optimizer's settings as a recipe has them. Of groups that differ, one with the `given` value speaks."""
    groups = optimizer.param_groups
    kind = "own" if "step" in vars(optimizer) else _KINDS.get(type(optimizer), "own")
    if kind == "adam" and all(group.get("decoupled_weight_decay") for group in groups):
        kind = "adamw"
    found = {key: getattr(given, key) for key in _SETTINGS} | {"optimizer": kind}
    for key in ("lr", *_HYPERPARAMETERS):
        values = [value for group in groups if (value := _setting(group, key)) is not None]
        if key == "weight_decay":
            values = [value for value in values if value] or values
        if values and found[key] not in values:
            default = _setting(getattr(optimizer, "defaults", {}), key)
            found[key] = default if default in values else max(values)
    return found


def _setting(group: dict[str, Any], key: str) -> Any:
    """A group's setting as a recipe holds it, or None if it has no such value."""
    with suppress(KeyError, TypeError, ValueError, InputError):
        value = tuple(map(float, group[key])) if key == "betas" else float(group[key])
        return getattr(Recipe(**{key: value}), key)
    return None


def _adjust(optimizer: optim.Optimizer, real: dict[str, Any], recipe: Recipe, changed: Collection[str]) -> list[str]:
    """Writes the recipe into the groups. Rates and decays keep their proportions, and other own settings stay."""
    notes = []
    for number, group in enumerate(optimizer.param_groups):
        if group.get("lr") is None and recipe.peak_lr != real["lr"]:
            raise InputError(f"The optimizer {type(optimizer).__name__} has no rate to change. Leave lr as it is.")
        for key in ("lr", *(key for key in _HYPERPARAMETERS if key in changed)):
            old, new = _setting(group, key), recipe.peak_lr if key == "lr" else getattr(recipe, key)
            if old is None or new == real[key]:
                continue
            if old == real[key]:
                group[key] = new
            elif key in ("lr", "weight_decay"):
                group[key] = old * (new / real[key])
            else:
                notes.append(f"Group {number} of the workload's optimizer keeps its own {key}, {old}.")
    return notes


def _foreign_keys(optimizer: optim.Optimizer) -> list[str]:
    """The settings that mean something else in this optimizer than in any of the recipe's, as RMSprop's eps does."""
    like_adam = all(_setting(group, "betas") for group in optimizer.param_groups)
    return [*([] if like_adam else ["betas", "eps"]), *([] if isinstance(optimizer, optim.SGD) else ["momentum"])]


def _successor(
    old: optim.Optimizer, recipe: Recipe, foreign: Collection[str], model: nn.Module
) -> tuple[optim.Optimizer, str]:
    """The recipe's optimizer with the groups, settings and hooks of `old`, and a note on what it cannot take over."""
    new = _named(recipe, [{"params": group["params"]} for group in old.param_groups], model)
    lost = {}
    for before, after in zip(old.param_groups, new.param_groups, strict=True):
        for key, value in before.items():
            if key == "params" or key in _MACHINERY or value is None:
                continue
            if key not in foreign and (key in new.defaults or key not in getattr(old, "defaults", {})):
                after[key] = value
            elif value:
                lost[key] = value
    name = type(old).__name__
    if "maximize" in lost:
        raise InputError(f"The workload's {name} has maximize=True, which {recipe.optimizer} lacks. Negate the loss.")
    for hook in getattr(old, "_optimizer_step_pre_hooks", {}).values():
        new.register_step_pre_hook(hook)
    for hook in getattr(old, "_optimizer_step_post_hooks", {}).values():
        new.register_step_post_hook(hook)
    without = f" It has no use for {settings_text(lost)}." if lost else ""
    return new, f"{type(new).__name__} takes the place of the workload's {name}, with its groups and hooks.{without}"


def _named(recipe: Recipe, groups: list[dict[str, Any]], model: nn.Module) -> optim.Optimizer:
    technique = optimizer_of(recipe)
    assert technique is not None
    if technique.marks:
        marked = set(map(id, technique.marks(model)))
        groups = [group | {"marked": [each for each in group["params"] if id(each) in marked]} for group in groups]
    optimizer: optim.Optimizer = technique.for_torch(groups, recipe)
    return optimizer


class Rates:
    """Follows the schedule. A rate that the optimizer or a hook has set itself is scaled from there on."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._peaks = [_rate(group) for group in optimizer.param_groups]
        self._factor = 1.0

    def scale(self, factor: float) -> None:
        if factor == self._factor:
            return
        for number, (group, peak) in enumerate(zip(self._optimizer.param_groups, self._peaks, strict=True)):
            if peak is None:
                raise InputError("The workload's optimizer has no rate for a schedule to change. Leave that out.")
            if self._factor and (rate := _rate(group)) is not None and rate != peak * self._factor:
                peak = self._peaks[number] = rate / self._factor
            group["lr"] = peak * factor
        self._factor = factor

    def state(self) -> dict[str, Any]:
        return {"peaks": self._peaks, "factor": self._factor}

    def resume(self, state: dict[str, Any] | None) -> None:
        """Call it once the optimizer is loaded. Format 1 has no such state, so there the rates start at their peaks."""
        if state:
            self._peaks, self._factor = state["peaks"], state["factor"]
            return
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak


def _rate(group: dict[str, Any]) -> float | None:
    return None if group.get("lr") is None else float(group["lr"])
