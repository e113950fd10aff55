"""How a workload calls its model, found by watching it. So most need no code to predict or be exported."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rampup.engine.context import RunContext
from rampup.engine.torch.determinism import without_noise
from rampup.engine.torch.labels import Call, Place, label_places, without
from rampup.engine.torch.modes import in_eval_mode
from rampup.engine.torch.staging import sample
from rampup.engine.torch.temporary_changes import untouched
from rampup.errors import InputError
from rampup.loader.batch import Batch, TupleBatch
from rampup.loader.feed import Feed

Function = Callable[[Any, Any], Any]
Places = list[Place]

_ROWS = 5  # unlike most counts of channels
_OWN_PREDICT = "Give the workload `predict=lambda model, batch: ...`."


class _Called(BaseException):
    """Ends a function at its call of the model. No `except Exception` of the user's stops it."""


class _Missing(Tensor):
    """Stands in for a column that the rows lack. Whatever torch computes from it is of this class too."""


class Caller(NamedTuple):
    """A function of the workload's that calls the model."""

    function: Function
    feed: Feed  # that it takes its batches from
    example: Any  # one of them
    labels: Places

    def call(self, model: nn.Module, batch: Any) -> Call:
        """The function's first call of the model, without the labels. Neither it nor what follows is run."""
        return without(_calls(self.function, model, batch, stop=True)[0], self.labels, model)


def model_output(run: RunContext, model: nn.Module, device: torch.device) -> Function:
    """A function that gives the model's output for a batch, calling it as the metrics or else the loss do."""
    try:
        caller = plain_caller(run, model, device, ("metrics", "loss"))
    except InputError as error:
        raise InputError(f"It is not clear what to predict: {error}. {_OWN_PREDICT}") from None

    def output(model: nn.Module, batch: Any) -> dict[str, Tensor]:
        call = _call_for_new_rows(caller, model, batch)
        if not (columns := outputs_by_row(model(*call.args, **call.kwargs), len(call.tensors[0]))):
            raise InputError(f"No output of the model is a tensor with an entry for each row. {_OWN_PREDICT}")
        return columns

    return output


def _call_for_new_rows(caller: Caller, model: nn.Module, batch: Any) -> Call:
    """The model's call for rows that may lack columns which the function reads, if no input comes from those."""
    known, given = _columns(caller.example), _columns(batch)
    missing = {name: column for name, column in known.items() if name not in given}
    if not missing or not given or isinstance(batch, Batch) != isinstance(caller.example, Batch):
        return caller.call(model, batch)
    with suppress(LookupError, AttributeError, ValueError):
        return caller.call(model, batch)
    rows = len(batch.mask)
    given |= tree_map_only(Tensor, lambda each: each[[0] * rows].as_subclass(_Missing), missing)
    filled = Batch(given) if isinstance(batch, Batch) else TupleBatch(given.values())
    filled.mask, filled.index = batch.mask, batch.index
    call = caller.call(model, filled)
    if any(isinstance(tensor, _Missing) for tensor in call.tensors):
        names = " or ".join(map(repr, missing))
        raise InputError(f"The rows have no column {names}, and the model's input needs one. If not: {_OWN_PREDICT}")
    return call


def _columns(batch: Any) -> dict[Any, Any]:
    return dict(batch) if isinstance(batch, Batch) else dict(enumerate(batch)) if isinstance(batch, TupleBatch) else {}


def plain_caller(run: RunContext, model: nn.Module, device: torch.device, members: Sequence[str]) -> Caller:
    """The first of the workload's `members` that passes the model one set of tensors with an entry for each row."""
    problem = "never calls the model as a whole"
    train, scored = run.feeds["train"], run.feeds.get("valid") or run.feeds.get("test")
    feeds = {"loss": train, "metrics": scored, "predict": scored or train}
    for name in members:
        function, feed = getattr(run.workload, name), feeds[name]
        if function is None or feed is None:
            continue
        rows = min(_ROWS, len(feed))
        batch = sample(feed, 0, rows, device)
        try:
            with untouched(model), torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
                calls, labels = _calls_and_labels(function, model, batch, training=name == "loss")
        except KeyError:
            if name == "predict" and run.workload.open_rows:  # It needs a column that only its own inputs have.
                continue
            raise
        if not calls:
            continue
        calls = [without(call, labels, model) for call in calls]
        if not all(_same(calls[0], other) for other in calls[1:]):
            problem = "calls the model several times with different inputs"
        elif {each.shape[:1] for each in calls[0].tensors} != {(rows,)}:
            problem = "passes the model inputs that do not have one entry for each row"
        else:
            return Caller(function, feed, batch, labels)
    raise InputError(f"the workload {problem}")


def outputs_by_row(output: Any, rows: int) -> dict[str, Tensor]:
    """By name, those tensors of a model's output that have an entry for each row."""
    found = {name or "output": value for name, value in named_leaves(output) if isinstance(value, Tensor)}
    if isinstance(output, Tensor) and output.shape[:1] != (rows,) and rows == 1:
        return {"output": output[None]}  # A bare `squeeze()` took the batch axis too.
    return {name: value for name, value in found.items() if value.shape[:1] == (rows,)}


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if hasattr(tree, "_asdict") or isinstance(tree, Mapping):
        for key, value in (tree if isinstance(tree, Mapping) else tree._asdict()).items():
            yield from named_leaves(value, f"{name}_{key}" if name else str(key))
    elif isinstance(tree, tuple | list):
        for number, value in enumerate(tree):
            yield from named_leaves(value, f"{name or 'output'}_{number}")
    else:
        yield name, tree


def _calls_and_labels(function: Function, model: nn.Module, batch: Any, training: bool) -> tuple[list[Call], Places]:
    with nullcontext() if training else in_eval_mode(model), without_noise(model):
        calls = _calls(function, model, batch, stop=False)
    with in_eval_mode(model), without_noise(model):
        return calls, label_places(model, calls[0]) if calls else []


def _calls(function: Function, model: nn.Module, batch: Any, stop: bool) -> list[Call]:
    """The function's calls of the model, with batches as plain containers. With `stop`, it ends before the first."""
    calls: list[Call] = []

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(tree_map_only(TupleBatch, tuple, tree_map_only(Batch, dict, Call(args, kwargs))))
        if stop:
            raise _Called

    with model.register_forward_pre_hook(note, with_kwargs=True, prepend=True), suppress(_Called):
        function(model, batch)
    return calls


def _same(first: Call, second: Call) -> bool:
    return len(first.tensors) == len(second.tensors) and all(map(torch.equal, first.tensors, second.tensors))
