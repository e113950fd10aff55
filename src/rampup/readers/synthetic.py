"""A seeded, synthetic interaction log with structure that a recommender can learn."""

import numpy as np

from rampup.errors import InputError
from rampup.readers.interactions import Log
from rampup.readers.pairs import Ids

MAX_INTERACTIONS = 50_000_000

_ITEMS_PER_TOPIC = 40
_TOPICS_PER_USER = 2
_STRAY_SHARE = 0.05
_CHUNK = 2_000_000


def synthetic_log(users: int, items: int, interactions: int, seed: int = 0) -> Log:
    """Exactly `interactions` different pairs, three or more for each user.

    Each item has a topic and a long-tailed popularity within it. Each user favours two topics, and strays from them
    one time in twenty. So popularity alone does poorly, and a model that finds the topics does well.
    """
    if min(users, items) < 1 or not 3 * users <= interactions <= min(users * items // 5, MAX_INTERACTIONS):
        raise InputError(
            f"A synthetic log of {users:,} users and {items:,} items cannot have {interactions:,} interactions. "
            f"It needs 3 per user or more, and at most a fifth of users x items, or {MAX_INTERACTIONS:,}."
        )
    rng = np.random.default_rng(seed)
    activity = rng.lognormal(sigma=0.5, size=users).clip(max=3)
    counts = 3 + rng.multinomial(interactions - 3 * users, activity / activity.sum())
    # A topic must be large enough for its fans.
    topics = max(1, items // max(_ITEMS_PER_TOPIC, 3 * interactions // (2 * users)))
    step = max(1, _CHUNK * users // interactions)
    chosen = [_choose_items(counts[first : first + step], items, topics, rng) for first in range(0, users, step)]
    times = rng.integers(2**31, size=interactions, dtype=np.int32)
    return Log(np.arange(users, dtype=np.int32).repeat(counts), np.concatenate(chosen), times, users, items)


def _choose_items(counts: Ids, items: int, topics: int, rng: np.random.Generator) -> Ids:
    """`counts[u]` different items for each user u in turn. Item i belongs to topic i mod `topics`."""
    favourites = rng.integers(topics, size=(len(counts), _TOPICS_PER_USER))
    done, pairs, missing = [], np.empty(0, dtype=np.int64), counts
    while missing.any():
        user = np.arange(len(counts)).repeat(missing)
        topic = favourites[user, rng.integers(_TOPICS_PER_USER, size=len(user))]
        topic = np.where(rng.random(len(user)) < _STRAY_SHARE, rng.integers(topics, size=len(user)), topic)
        place = (rng.random(len(user)) ** 2 * ((items - 1 - topic) // topics + 1)).astype(np.int64)
        pairs = np.sort(np.concatenate([pairs, user * items + place * topics + topic]))
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        owner = pairs // items
        missing = np.where(missing > 0, counts - np.bincount(owner, minlength=len(counts)), 0)
        done.append(pairs[missing[owner] == 0])
        pairs = pairs[missing[owner] > 0]
    chosen: Ids = (np.sort(np.concatenate(done)) % items).astype(np.int32)
    return chosen
