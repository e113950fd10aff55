"""What the trials without a score rule out: a technique, or the rates or batches from theirs up."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rampup.techniques.technique import Technique
from rampup.tuning.clock import Run
from rampup.tuning.space import BATCH, FIRST_SWITCH, OPTIMIZER, RATE, Points, Space


class Failures:
    """Holds `by_technique`, the message of each technique that crashed, by its title."""

    def __init__(self, space: Space, points: Points, runs: Sequence[Run]) -> None:
        self._space = space
        trials = [(point, run.result) for point, run in zip(points, runs, strict=True)]
        self._scored = [point for point, run in zip(points, runs, strict=True) if run.has_score]
        self._crashes = [(point, result.message or "") for point, result in trials if result.status == "failed"]
        self._too_large = math.inf  # the place of the smallest batch that crashed by itself
        self._limits: list[tuple[Points, int]] = []  # a point, and the column in which it went too far
        self.by_technique: dict[str, str] = {}
        for point, result in trials:
            message = result.message or ""
            if result.status == "failed" and (suspect := self._suspect(point, message)):
                self.by_technique[suspect.title] = message
            elif result.status == "failed" and not self._batch_is_cleared(point):
                self._too_large = min(self._too_large, point[BATCH])
            elif result.status != "completed" or not result.best:
                self._limits.append((point, RATE if result.status in ("diverged", "completed") else BATCH))

    def allow(self, points: Points) -> NDArray[np.bool_]:
        is_allowed: NDArray[np.bool_] = points[:, BATCH] < self._too_large
        for number, optimizer in enumerate(self._space.optimizers):
            if optimizer and optimizer.title in self.by_technique:
                is_allowed &= points[:, OPTIMIZER] != number
        for number, switch in enumerate(self._space.switches, FIRST_SWITCH):
            if switch.technique.title in self.by_technique:
                is_allowed &= points[:, number] == 0
        for limit, column in self._limits:
            is_allowed &= (points[:, OPTIMIZER] != limit[OPTIMIZER]) | (points[:, column] < limit[column])
        return is_allowed

    def _suspect(self, point: Points, message: str) -> Technique | None:
        """Gives the last of a trial's techniques that has been in no trial with a score.

        The batch is to blame instead if none so large has had a score, and the crash also came without that technique.
        """
        cleared = [each for other in self._scored for each in self._techniques(other)]
        suspects = [each for each in self._techniques(point) if each not in cleared]
        if not self._batch_is_cleared(point):
            alike = [other for other, its_message in self._crashes if its_message == message]
            suspects = [each for each in suspects if all(each in self._techniques(other) for other in alike)]
        return suspects[-1] if suspects else None

    def _batch_is_cleared(self, point: Points) -> bool:
        return any(other[BATCH] >= point[BATCH] for other in self._scored)

    def _techniques(self, point: Points) -> list[Technique]:
        optimizer = self._space.optimizers[int(point[OPTIMIZER])]
        switched = [each.technique for each in self._space.switches_of(point) if not each.exact]
        return sorted([*filter(None, [optimizer]), *switched], key=lambda each: each.order)
