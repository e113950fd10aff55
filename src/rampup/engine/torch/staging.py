"""Getting shares onto the device."""

import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from typing import Any

import torch

from rampup.loader.batch import Share, as_tensor, to_batch
from rampup.loader.feed import Feed
from rampup.loader.order import Span

_DEPTH = 2  # A guess: so many bursts or copies are made ahead.
_BURST_SECONDS = 0.01  # A guess: time for many small batches, and a short wait for the first.


def stage(feed: Feed, spans: Iterable[Span], device: torch.device) -> Generator[Share, None, None]:
    """On a CPU a thread reads ahead only if the step leaves it a core. Otherwise it would take one from the step.

    On a GPU a thread reads and pins them ahead, and a stream of their own copies them while the last step computes.
    """
    with ExitStack() as stack:
        shares = stack.enter_context(closing(feed.shares(spans)))
        if device.type == "cpu":
            bursts = _bursts(Share(to_batch(share, as_tensor), share.rows, share.real) for share in shares)
            if torch.get_num_threads() < feed.world.cores:
                bursts = stack.enter_context(closing(feed.read_ahead(bursts, _DEPTH)))
            yield from chain.from_iterable(bursts)
            return
        stream = torch.cuda.Stream(device)
        copies = stack.enter_context(closing(feed.read_ahead((_Copy(share, stream) for share in shares), _DEPTH)))
        yield from (copy.arrived() for copy in copies)


def sample(feed: Feed, start: int, stop: int, device: torch.device) -> Any:
    """A batch of a few shuffled rows, the same on every rank."""
    (share,) = stage(feed.alone(), [Span(0, start, stop)], device)
    return share.data


def _bursts(shares: Iterator[Share]) -> Iterator[list[Share]]:
    """Makes small batches several at a time. A step empties the caches, and cold code reads at a third of the speed."""
    burst, deadline = [], time.perf_counter() + _BURST_SECONDS
    for share in shares:
        burst.append(share)
        if time.perf_counter() > deadline:
            yield burst
            burst, deadline = [], time.perf_counter() + _BURST_SECONDS
    yield burst


class _Copy:
    """A share on its way to a GPU."""

    def __init__(self, share: Share, stream: torch.cuda.Stream) -> None:
        self._device = stream.device
        self._tensors: list[torch.Tensor] = []
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            self._share = share._replace(data=to_batch(share, self._send))
            self._done = stream.record_event()

    def arrived(self) -> Share:
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(self._done)
        for tensor in self._tensors:
            tensor.record_stream(consumer)  # Or the copying stream could reuse the memory while the step reads it.
        return self._share

    def _send(self, leaf: Any) -> Any:
        leaf = as_tensor(leaf)
        if not isinstance(leaf, torch.Tensor):
            with torch.cuda.stream(torch.cuda.default_stream(self._device)):
                return leaf.to(self._device) if hasattr(leaf, "to") else leaf
        pinned = leaf.pin_memory() if leaf.is_cpu and leaf.layout == torch.strided else leaf
        sent = pinned.to(self._device, non_blocking=True)
        if sent.layout == torch.strided:
            self._tensors.append(sent)
        return sent
