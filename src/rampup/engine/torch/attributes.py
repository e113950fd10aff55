"""Changing attributes for a while."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def replaced(changes: Iterable[tuple[object, str, object]]) -> Iterator[None]:
    """Sets each owner's attribute of that name to that value, and puts the old ones back afterwards."""
    before = []
    try:
        for owner, name, value in changes:
            before.append((owner, name, getattr(owner, name)))
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in reversed(before):
            setattr(owner, name, value)
