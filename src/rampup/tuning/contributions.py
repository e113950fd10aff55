"""What each technique gave, for the report."""

from collections.abc import Iterator

import numpy as np

from rampup.recipe import Recipe
from rampup.techniques.registry import all_techniques
from rampup.tuning.outcome import Contribution
from rampup.tuning.probe import Speeds
from rampup.tuning.search import Search
from rampup.tuning.space import FIRST_SWITCH, OPTIMIZER, Space

_WITH_OWN_OPTIMIZER = "Batch, rate, schedule and cheaper steps, with the prototype's optimizer"


def probed_contributions(speeds: Speeds, prototype: Recipe, winner: Recipe | None) -> Iterator[Contribution]:
    changed = winner.changes_from(prototype) if winner else {}
    for title in speeds.failures.keys() - {technique.title for technique in all_techniques()}:  # a command's choices
        yield Contribution(title=title, basis="failed", message=speeds.failures[title])
    for technique in all_techniques():
        title, is_used = technique.title, any(key in changed for key in technique.keys)
        if title in speeds.failures:
            yield Contribution(title=title, basis="failed", message=speeds.failures[title])
        elif title in speeds.gains:
            yield Contribution(title=title, basis="timed", gain=speeds.gains[title], is_used=is_used)
        elif is_used and technique.never_slower:
            yield Contribution(title=title, basis="untimed", is_used=True)


def searched_contributions(search: Search, space: Space, prototype_seconds: float) -> Iterator[Contribution]:
    """Compares the model's times to the bar with and without each technique that was in a trial."""
    for title, message in search.failures.items():
        yield Contribution(title=title, basis="failed", message=message)
    outlook, winner = search.outlook, search.choice()
    if not len(outlook.points):
        return
    best = outlook.best if winner is None else winner

    def modelled(title: str, pair: list[np.ndarray], is_used: bool) -> Contribution:
        without, with_it = outlook.at_the_bar(np.array(pair))[1]
        return Contribution(
            title=title, basis="modelled", gain=2 ** (with_it - without), is_used=is_used and winner is not None
        )

    own = outlook.best_with(0)
    if own is not None and winner is not None:
        gain = prototype_seconds * 2 ** outlook.at_the_bar(own[None])[1][0]
        yield Contribution(
            title="Batch, rate and length" if space.workload.command else _WITH_OWN_OPTIMIZER,
            basis="modelled",
            gain=gain,
            is_used=True,
        )
    for number, optimizer in enumerate(space.optimizers):
        rival = outlook.best_with(number)
        if optimizer and number in search.points[:, OPTIMIZER] and own is not None and rival is not None:
            yield modelled(optimizer.title, [own, rival], best[OPTIMIZER] == number)
    for column, switch in enumerate(space.switches, FIRST_SWITCH):
        title = switch.technique.title
        if not switch.exact and title not in search.failures and len(set(search.points[:, column])) > 1:
            pair = [np.where(np.arange(len(best)) == column, is_on, best) for is_on in (0, 1)]
            yield modelled(title, pair, bool(best[column]))
        elif not switch.exact and winner is not None and winner[column]:
            yield Contribution(title=title, basis="untimed", is_used=True)
