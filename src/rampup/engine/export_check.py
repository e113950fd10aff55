"""How an exported model is held against the trained one, in any framework."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from warnings import catch_warnings

import numpy as np

from rampup.errors import InputError
from rampup.faults.exceptions import is_out_of_memory
from rampup.loader.feed import Feed
from rampup.loader.order import Span
from rampup.runs.results import Port

Arrays = Sequence[Any]

_SAMPLE_ROWS = (5, 1, 2, 4)  # The first is traced, and all are compared.


def sample_spans(feed: Feed) -> list[Span]:
    """A few batches of different rows."""
    if len(feed) < 2:
        raise InputError("Tracing a batch axis takes two rows, and the workload has one. Give it more.")
    sizes = [min(size, len(feed)) for size in _SAMPLE_ROWS]
    starts = [min(sum(sizes[:n]), len(feed) - size) for n, size in enumerate(sizes)]
    return [Span(0, start, start + size) for start, size in zip(starts, sizes, strict=True)]


def ports(names: Sequence[str], samples: Sequence[Arrays]) -> list[Port]:
    """The batch axis is dynamic, and so is any other whose size differs between the samples."""
    found = []
    for name, arrays in zip(names, zip(*samples, strict=True), strict=True):
        sizes = [set(axis) for axis in zip(*(array.shape for array in arrays), strict=True)]
        shape = [None, *(axis.pop() if len(axis) == 1 else None for axis in sizes[1:])]
        found.append(Port(name=name, type=str(arrays[0].dtype).removeprefix("torch."), shape=shape))
    return found


def difference(run: Callable[[Any], Arrays], samples: Sequence[Arrays], expected: Sequence[Arrays]) -> float:
    """The largest, as a share of an output's largest value."""
    differences = []
    for inputs, outputs in zip(samples, expected, strict=True):
        for pair in zip(run(inputs), outputs, strict=True):
            found, wanted = (
                np.asarray(each.detach().double() if hasattr(each, "detach") else each, float) for each in pair
            )
            if found.shape != wanted.shape:
                return np.inf
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-6)
            differences.append(np.abs(found[found != wanted] - wanted[found != wanted]).max(initial=0) / scale)
    return float(np.max(differences))


@contextmanager
def explained(what: str, fix: str = "") -> Iterator[None]:
    """The exporters' errors run to pages, of which the innermost says most."""
    try:
        with catch_warnings(action="ignore"):
            yield
    except Exception as error:
        if isinstance(error, OSError) or is_out_of_memory(error):
            raise
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = (str(cause).strip().splitlines() or [""])[0][:300].rstrip(".")
        raise InputError(f"{what} with a batch of any size. {type(cause).__name__}: {reason}.{fix}") from error
