"""All that the search, the ladder and the back ends know of a technique."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rampup.recipe import Recipe
from rampup.runs.results import Description

Settings = dict[str, Any]  # changes to a recipe


@dataclass(frozen=True, kw_only=True)
class Technique:
    """A way to be faster: by cheaper steps, which `scale` times, or by fewer steps, which it trains with.

    Its module must import a framework only inside functions, since the search loads it too.

    Args:
        title: Its name in the ladder.
        keys: The recipe keys that turn it on.
        keeps_mathematics: Whether the weights stay the prototype's, up to rounding and random draws.
        order: A lower one is tried first.
        speed_options: Given the workload and the prototype, the settings to time. None are where it does not apply.
        shortens: The part of a step that it works on, such as "data". It is not timed where that part is small.
        never_slower: Its first option is taken without being timed.
        startup_seconds: What it is expected to cost at the start of a run, and again for each batch size.
        compiles_each_shape: A last batch of another size would cost it time, so the search plans none.
        spread: Given the settings that won on one device and the cores of each of several, those of its keys to keep.
        parts: Given the workload, the title and the settings of each rung, if the ladder should show several.
        start_from: Given a recipe and the workload, the recipe to train with, or None where it does not apply.
        expected_gain: The factor by which that is thought to shorten a run. Above 1, it is in the first trials.
    """

    title: str
    keys: tuple[str, ...] = ()
    keeps_mathematics: bool = False
    order: int = 100

    speed_options: Callable[[Description, Recipe], Sequence[Settings]] = lambda workload, prototype: ()
    shortens: str | None = None
    never_slower: bool = False
    startup_seconds: float = 0
    compiles_each_shape: bool = False
    spread: Callable[[Settings, int], Settings] = lambda settings, cores: settings
    parts: Callable[[Description], Sequence[tuple[str, Settings]]] = lambda workload: ()

    start_from: Callable[[Recipe, Description], Recipe | None] = lambda recipe, workload: None
    expected_gain: float = 1.1


@dataclass(frozen=True, kw_only=True)
class OptimizerTechnique(Technique):
    """A technique that a recipe names as its `optimizer`. Its entry point is named `optimizer.NAME`.

    Args:
        for_torch: Builds a `torch.optim.Optimizer` from parameter groups and the recipe, at the recipe's `peak_lr`.
        marks: Given the torch model, some of its parameters. `for_torch` finds them under each group's `marked`.
        for_jax: Builds an Optax transformation from the recipe and the rate of one step.
        row_by_row: Whether its update of a row of an embedding table depends on that row alone.
        lr_scaling: How its rate follows the batch size.
        follow_batch: Given a recipe at a new batch size and the prototype, its other settings that follow.
    """

    for_torch: Callable[[list[dict[str, Any]], Recipe], Any]
    marks: Callable[[Any], Sequence[Any]] | None = None
    for_jax: Callable[[Recipe, Any], Any] | None = None
    row_by_row: bool = False
    lr_scaling: Literal["linear", "sqrt"] = "sqrt"
    follow_batch: Callable[[Recipe, Recipe], Settings] = lambda recipe, prototype: {}
