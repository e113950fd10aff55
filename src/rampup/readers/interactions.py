"""Logs of who used what and when, and their leave-last-out split."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.arrow import from_arrow
from rampup.loader.parquet.files import ParquetFiles
from rampup.loader.randomness import RowRandom, hashes, key
from rampup.readers.logs.prepared import Manifest, Prepared
from rampup.readers.pairs import Ids, Pairs


@dataclass(frozen=True)
class Log:
    """Users and items are numbered from 0. Only the order of `times` matters."""

    users: Ids
    items: Ids
    times: NDArray[Any]
    user_count: int
    item_count: int


@dataclass(frozen=True)
class HeldOut:
    """One row per user. The first candidate is the held-out item, and the rest are items the user never touched."""

    users: Ids
    candidates: Ids


@dataclass(frozen=True)
class Split:
    user_count: int
    item_count: int
    users: Ids  # of the training pairs
    items: Ids
    valid: HeldOut
    test: HeldOut
    repeats: int = 0  # rows of the log whose pair a later row has too


def read_log(prepared: Prepared) -> tuple[Log, HeldOut | None, str]:
    """The log, the test items that it came with, if any, and a few words on how it was read.

    A log without users has its sessions in their place.
    """
    manifest = Manifest.read(prepared.manifest)
    who, when = "user" if manifest.users else "session", "time" if "time" in manifest.columns else "position"
    table = pa.concat_tables(ParquetFiles([prepared.path], [who, "item", when]).tables())
    if len(table) != manifest.rows:
        raise InputError(f"{prepared.path} has {len(table):,} of its {manifest.rows:,} rows. Prepare it again.")
    users, items, times = (column.to_numpy() for column in table.columns)
    log = Log(users, items, times.view(np.int64), manifest.users or manifest.sessions or 0, manifest.items)
    test = None
    if prepared.given_test.exists():
        given = from_arrow(pa.concat_tables(ParquetFiles([prepared.given_test]).tables()), {})
        test = HeldOut(given["user"].astype(np.int64), given["candidates"].padded().astype(np.int64))
    roles = {"user": manifest.columns[who], "item": manifest.columns["item"]}
    roles["time"] = manifest.columns.get("time", "the order of the rows")
    read_as = ", ".join(f"{role} = {name}" for role, name in roles.items())
    return log, test, "; ".join([read_as, *manifest.losses])


def leave_last_out(log: Log, negatives: int, test: HeldOut | None = None) -> Split:
    """Holds out each user's last item for the test, unless `test` is given, and the one before for validation.

    A repeated pair counts once, at its latest time. Equal times are ordered by a hash of the pair, so the order of the
    file's rows does not matter. A user who would have nothing left to train on is not evaluated.
    """
    users, items, times = _distinct_pairs(log)
    known = (users, items)
    if test:
        known = np.concatenate([users, test.users]), np.concatenate([items, test.candidates[:, 0]])
    counts = np.bincount(users, minlength=log.user_count)
    evaluated = counts > (1 if test else 2)
    if not evaluated.any():
        raise InputError("No user has 3 different items, so none can be held out for validation and test.")
    if (unseen := log.item_count - np.bincount(known[0]).max()) < negatives:
        raise InputError(
            f"The most active user leaves only {unseen} of the {log.item_count} items untouched, too few to rank "
            f"against {negatives} negatives. Use --set eval_negatives=N with a smaller N, or a larger log."
        )
    everything = Pairs(*known, log.item_count)
    training = np.ones(len(users), dtype=np.bool_)
    held = {}
    for split in ("valid",) if test else ("test", "valid"):
        rows = _latest(users, items, np.where(training, times, -np.inf), counts)[evaluated[counts > 0]]
        training[rows] = False
        others = _distinct_negatives(users[rows], negatives, everything, split)
        held[split] = HeldOut(users[rows].astype(np.int64), np.column_stack([items[rows], others]))
    # Training reads these at random, so the fewer bytes, the more of them stay in the cache.
    users, items = (ids[training].astype(np.min_scalar_type(ids.max())) for ids in (users, items))
    return Split(
        log.user_count, log.item_count, users, items, held["valid"], test or held["test"], len(log.users) - len(times)
    )


def _distinct_pairs(log: Log) -> tuple[Ids, Ids, NDArray[Any]]:
    """Sorted by user and item, with each pair's latest time."""
    keys = log.users.astype(np.int64) * log.item_count + log.items
    order = keys.argsort()
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    first = order[starts]
    return log.users[first], log.items[first], np.maximum.reduceat(log.times[order], starts)


def _latest(users: Ids, items: Ids, times: NDArray[Any], counts: Ids) -> Ids:
    """The row of each user's latest pair, for rows sorted by user."""
    sizes = counts[counts > 0]
    tied = np.flatnonzero(times == np.maximum.reduceat(times, sizes.cumsum() - sizes).repeat(sizes))
    lots = hashes((users[tied].astype(np.int64) << 32) + items[tied], key("ties"))
    tied = tied[np.lexsort((lots, users[tied]))]
    return tied[np.flatnonzero(np.diff(users[tied], append=-1))]


def _distinct_negatives(users: Ids, count: int, known: Pairs, split: str) -> Ids:
    """Without replacement, and the same in every run."""
    drawn = np.zeros((len(users), count), dtype=np.int64)
    missing = np.ones(drawn.shape, dtype=np.bool_)
    attempt = 0
    while len(places := np.flatnonzero(missing)):
        drawn.flat[places] = known.draw_absent(users[places // count], RowRandom(places, key(split, attempt)))
        changed = np.flatnonzero(missing.any(axis=1))
        drawn[changed] = np.sort(drawn[changed], axis=1)
        missing[changed] = np.diff(drawn[changed], axis=1, prepend=-1) == 0
        attempt += 1
    return drawn
