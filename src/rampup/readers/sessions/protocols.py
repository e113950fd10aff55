"""Which files are trained on and which are scored. No file is trained on before a file of an earlier day is scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from rampup.errors import InputError
from rampup.readers.sessions.days import Day

_USUAL_TEST_DAYS = 7
_ENOUGH_VALID_SESSIONS = 10_000


@dataclass(frozen=True)
class Stage:
    name: str  # of the first day that is scored
    train: list[Path]
    test: list[Path]
    valid: list[Path] | None = None


def with_sessions(days: Sequence[Day], sessions: Mapping[Path, int]) -> list[Day]:
    """The files that have a session to learn from, and the days that have such a file."""
    kept = [
        Day(day.name, day.number, {split: path for split, path in day.files.items() if sessions[path]}) for day in days
    ]
    if len(kept := [day for day in kept if day.files]) < 2:
        raise InputError(f"{len(kept)} day(s) have sessions of 2 items or more. Training and testing need one each.")
    return kept


def last_days(days: Sequence[Day], sessions: Mapping[Path, int], test_days: int | None) -> tuple[list[Stage], str]:
    """Tests on the last days of the calendar. Data of under two weeks gives a quarter of its days to that."""
    span = days[-1].number - days[0].number + 1
    if (count := test_days or (_USUAL_TEST_DAYS if span >= 2 * _USUAL_TEST_DAYS else max(1, span // 4))) >= span:
        raise InputError(f"test_days={count} leaves none of the {span} days to train on. Use fewer.")
    earlier = [day for day in days if day.number <= days[-1].number - count]
    later, valid = days[len(earlier) :], _validation(earlier, sessions)
    if not test_days and 2 * len(later) < count:
        raise InputError(
            f"Only {len(later)} of the last {count} days, up to {days[-1].name}, have sessions. Remove any stray "
            f"dates, or confirm with --set test_days={count}."
        )
    stage = Stage(later[0].name, [path for path in _files(earlier) if path not in valid], _files(later), valid or None)
    sizes = {split: sum(map(sessions.__getitem__, getattr(stage, split) or ())) for split in ("train", "valid", "test")}
    counted = "{train:,} sessions to train on, {valid:,} to validate".format(**sizes)
    return [stage], f"{counted}, and {sizes['test']:,} of the last {count} of {span} days to test"


def day_by_day(days: Sequence[Day], sessions: Mapping[Path, int]) -> tuple[list[Stage], str]:
    """Trains on each day and tests on the next that has sessions."""
    stages = [Stage(after.name, _files([before]), _files([after])) for before, after in pairwise(days)]
    return stages, f"{sum(map(sessions.__getitem__, _files(days))):,} sessions, day by day over {len(days):,} days"


def _validation(days: Sequence[Day], sessions: Mapping[Path, int]) -> list[Path]:
    """The latest of the training days' `valid` files; failing those their `test` files, or else a small last day."""
    for split in ("valid", "test"):
        chosen: list[Path] = []
        for path in [day.files[split] for day in reversed(days) if split in day.files]:
            if sum(map(sessions.__getitem__, chosen)) < _ENOUGH_VALID_SESSIONS:
                chosen.insert(0, path)
        if 0 < len(chosen) < len(_files(days)):
            return chosen
    last, before = (sum(map(sessions.__getitem__, _files(part))) for part in (days[-1:], days[:-1]))
    return _files(days[-1:]) if 3 * last <= before else []


def _files(days: Sequence[Day]) -> list[Path]:
    return [path for day in days for path in day.files.values()]
