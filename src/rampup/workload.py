"""The contract between a user's model and the engine. A workload never sees a rank or a collective."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rampup.direction import direction_by_name
from rampup.errors import InputError
from rampup.loader.data_loaders import batch_size_of, is_data_loader, is_iterable
from rampup.loader.feed import Collate, Transform
from rampup.loader.sources import MEMORY_BUDGET
from rampup.recipe import Recipe
from rampup.secrets import redacted

_FOR_TORCH = ("evaluate", "before_step", "after_step", "after_validation")
_FUNCTIONS = (
    *("model", "loss", "metrics", "final_metrics", "optimizer", "schedule", "collate", "transform"),
    "device_transform",
    *("predict", "open_rows", "export_files", *_FOR_TORCH),
)


@dataclass(frozen=True)
class Moment:
    """What a hook is told.

    Attributes:
        step: The optimizer steps that are done.
        epoch: Of the step that is about to be taken or was just taken, from 0.
        batch: That step's number within its epoch, from 0.
        ends_epoch: Whether that step is its epoch's last, or the run's.
        progress: The share of the run that is done, in samples.
        recipe: As it really runs.
        optimizer: A rate that a hook sets is scaled by the schedule from there on.
        state: The hooks' own, and empty at first. It is part of each checkpoint.
        metrics: The validation scores, for `after_validation`.
    """

    step: int
    epoch: int
    batch: int
    ends_epoch: bool
    progress: float
    recipe: Recipe
    optimizer: Any
    state: dict[str, Any]
    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True, eq=False)
class Workload:
    """A model, its data, its loss and the recipe that is known to train it.

    For JAX the functions are `model(key)`, `loss(params, state, batch, key)` and `metrics(params, state, batch)`.

    Attributes:
        model: Builds a fresh model.
        train: The rows to train on: Parquet paths, a dict of arrays, a table, a data frame, a `Dataset` or a
            `DataLoader`.
        loss: `loss(model, batch)` gives one value per row; or `(totals, weights)` per row, such as summed token losses
            and token counts; or one scalar. Where a batch is split, a scalar must be a mean.
        recipe: The prototype.
        valid: The rows that pick the best checkpoint and guide the search.
        test: The rows that score the best checkpoint. The search never sees them.
        metrics: `metrics(model, batch)` gives the same forms as `loss`, or `Pooled`, by name. The first is the quality
            measure. Without `metrics` the loss is, and lower is better.
        evaluate: `evaluate(model, batches)` is the user's own loop in place of `metrics`, and gives numbers by name.
            Every rank runs it on all rows.
        before_step: `before_step(model, moment)` is called before each optimizer step.
        after_step: `after_step(model, moment)` is called after each.
        after_validation: `after_validation(model, moment)` may return True to end the run.
        higher_is_better: The direction of the first metric. By default its name decides, as in "accuracy" or "mae".
        final_metrics: More metrics, too slow for every evaluation. They score only the best checkpoint.
        margin: The loss of quality that `scale` accepts: relative as in "1%", or absolute as in 0.005.
        fast: A tuned recipe for `--recipe fast`. `scale` never looks at it.
        optimizer: `optimizer(model, recipe)` builds the user's own optimizer for the prototype. Another rate
            multiplies every parameter group's rate by one factor.
        schedule: `schedule(progress)` gives the factor on the rate as progress goes from 0 to 1, in place of decay.
        collate: `collate(rows)` turns a list of rows into any nested batch.
        transform: `transform(batch, rng, training)` changes a batch before it goes to the device. Each row's draws
            from `rng` depend only on the seed, the epoch and the row.
        device_transform: `device_transform(device)` gives the same transform for tensors on that device, with an `rng`
            that draws tensors. With it, `resident` can keep the rows on a GPU. It is checked against `transform`.
        columns: The columns to read from every source. The default is all.
        fill_nulls: The value that stands for null, by column.
        memory_budget: What each Parquet source may hold in memory. More data than half of it is streamed.
        eval_batch_size: The global batch size for evaluation. The default is the prototype's.
        data_label: Says in results and reports what the data is, for instance that it is synthetic.
        periods: For training period by period, such as by day. By name and in order, a function that gives that
            period's `train` and `test`, and its `transform` and `final_metrics` if they differ. One model goes through
            all, and is scored after each. `train` and `test` then only serve to try the workload out.
        predict: `predict(model, batch)` gives what `rampup predict` writes: a column, or several by name. The default
            is the model's output. A column of `File` is written as files.
        open_rows: `open_rows(path)` opens the rows that `rampup predict --data` names, or for None the usual ones.
            If it gives None, they are Parquet or the test rows.
        export_files: `export_files()` gives by name the text or the path of each file that goes with an exported model.
        unexportable: Why the model cannot be exported, if it cannot. `rampup export` then says so.
    """

    model: Callable[..., Any]
    train: Any
    loss: Callable[..., Any]
    recipe: Recipe
    valid: Any = None
    test: Any = None
    metrics: Callable[..., Mapping[str, Any]] | None = None
    evaluate: Callable[[Any, Iterable[Any]], Mapping[str, Any]] | None = None
    before_step: Callable[[Any, Moment], object] | None = None
    after_step: Callable[[Any, Moment], object] | None = None
    after_validation: Callable[[Any, Moment], object] | None = None
    higher_is_better: bool | None = None
    final_metrics: Callable[..., Mapping[str, Any]] | None = None
    margin: str | float = "1%"
    fast: Recipe | None = None
    optimizer: Callable[[Any, Recipe], Any] | None = None
    schedule: Callable[[float], float] | None = None
    collate: Collate | None = None
    transform: Transform | None = None
    device_transform: Callable[[Any], Transform] | None = None
    columns: Sequence[str] | None = None
    fill_nulls: Mapping[str, Any] | None = None
    memory_budget: int | str = MEMORY_BUDGET
    eval_batch_size: int | None = None
    data_label: str | None = None
    periods: Mapping[str, Callable[[], Mapping[str, Any]]] | None = None
    predict: Callable[..., Any] | None = None
    open_rows: Callable[[Path | None], Any] | None = None
    export_files: Callable[[], Mapping[str, str | Path]] | None = None
    unexportable: str | None = None

    def __post_init__(self) -> None:
        if hasattr(self.model, "state_dict") and not isinstance(self.model, type):
            raise InputError("Workload(model=...) got a built model. Each run needs a fresh one: pass `lambda: Net()`.")
        for name in _FUNCTIONS:
            member = getattr(self, name)
            if not callable(member) and (member is not None or name in ("model", "loss")):
                raise InputError(f"Workload({name}=...) must be a function, not {type(member).__name__}.")
        if not isinstance(self.recipe, Recipe) or not isinstance(self.fast, Recipe | None):
            raise InputError("A workload's recipe must be a rampup.Recipe, such as Recipe(lr=1e-3, batch_size=64).")
        if self.metrics and self.evaluate:
            raise InputError("evaluate takes the place of metrics. Give the workload one of them.")
        if self.is_jax and (given := [name for name in _FOR_TORCH if getattr(self, name)]):
            raise InputError(f"Workload({given[0]}=...) is for PyTorch. In JAX, keep such state in the model's own.")
        self._take_from_loaders()
        if self.schedule and not _takes_progress(self.schedule):
            raise InputError(
                "schedule(progress) must give a number for a progress from 0 to 1. For a torch scheduler, use "
                "schedule=rampup.from_scheduler(...)."
            )
        if self.data_label:  # It may well be the data's address.
            object.__setattr__(self, "data_label", redacted(str(self.data_label)))
        if self.eval_batch_size is not None and self.eval_batch_size < 1:
            raise InputError(f"Workload(eval_batch_size={self.eval_batch_size}) must be 1 or more.")
        if self.periods is not None:
            if not (isinstance(self.periods, Mapping) and self.periods and all(map(callable, self.periods.values()))):
                raise InputError('periods must map names to functions, as in {"monday": lambda: {"train": ...}}.')
            if self.valid is not None:
                raise InputError("Periods go on from the last weights and not the best, so leave valid= out.")

    def _take_from_loaders(self) -> None:
        """Their batch sizes and workers are the prototype's, where it states none."""
        if is_data_loader(self.train):
            stated, batch_size = self.recipe.model_dump(exclude_unset=True), batch_size_of(self.train)
            if batch_size not in (stated.get("batch_size", batch_size), self.recipe.micro_batch_size):
                raise InputError(
                    f"The DataLoader has batch_size={batch_size} and the recipe {self.recipe.batch_size}. Leave it out "
                    "of the recipe."
                )
            workers = 0 if is_iterable(self.train.dataset) else self.train.num_workers
            object.__setattr__(self, "recipe", Recipe(**{"batch_size": batch_size, "workers": workers} | stated))
        sizes = [batch_size_of(each) for each in (self.valid, self.test) if is_data_loader(each)]
        if sizes and self.eval_batch_size is None:
            object.__setattr__(self, "eval_batch_size", sizes[0])

    @property
    def is_jax(self) -> bool:
        """Whether the loss needs the four arguments `(params, state, batch, key)`."""
        try:
            parameters = inspect.signature(self.loss).parameters.values()
        except ValueError:
            return False
        positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return sum(each.default is each.empty or each.name in ("key", "rng") for each in positional) == 4

    def direction_of(self, quality_measure: str | None) -> int:
        """+1 if a higher quality measure is better, else -1. Where nothing says, it is +1."""
        return self.stated_direction(quality_measure) or 1

    def stated_direction(self, quality_measure: str | None) -> int | None:
        if self.metrics is None and self.evaluate is None:
            return -1
        if self.higher_is_better is None:
            return direction_by_name(str(quality_measure))
        return 1 if self.higher_is_better else -1


def _takes_progress(schedule: Callable[[float], float]) -> bool:
    try:
        float(schedule(0.0))
    except (TypeError, AttributeError):
        return False
    return True


class Pooled:
    """A metric that is not a sum, such as AUC: `function` is called once, on the `columns` of all rows.

    Each column holds one entry per row of the batch. `function` gets them as NumPy arrays, in the source's order:

        metrics=lambda model, batch: {"auc": Pooled(roc_auc_score, batch["y"], model(batch["x"]))}
    """

    def __init__(self, function: Callable[..., float], *columns: Any) -> None:
        self.function = function
        self.columns = columns


@dataclass(frozen=True)
class File:
    """A prediction that is a file of its own, such as a sound or a mask. The table holds the path that it gets."""

    name: str
    content: bytes
