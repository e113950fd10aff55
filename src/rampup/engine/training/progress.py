"""How far a run has come. With the back end's state, this is a checkpoint."""

from dataclasses import dataclass, field
from typing import Any

from rampup.engine.backend import Sum
from rampup.recipe.schedule import Step
from rampup.runs.results import Evaluation, PeriodScore


@dataclass
class Progress:
    steps: int = 0
    samples: int = 0  # of the current period, if there are periods
    earlier_samples: int = 0
    seconds: float = 0
    saved_at: float = 0
    train_seconds: float = 0
    first_loss: float | None = None
    loss_total: float = 0  # since the last evaluation
    loss_weight: float = 0
    curve: list[Evaluation] = field(default_factory=list)
    periods: list[PeriodScore] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)  # by kind
    best_weights: dict[str, Any] | None = None
    direction: int | None = None  # by which those were chosen
    average: dict[str, Any] | None = None  # of the weights
    averaged_at: float = 0  # the share of the run that it covers
    plateau_scores: list[float] = field(default_factory=list)
    rate_factor: float = 1  # that those have led to
    plateau_turn: int = 0  # the last that was due, of the plateau's
    hook_turn: int = 0  # and of `after_validation`

    @property
    def quality_measure(self) -> str | None:
        scored: list[Evaluation | PeriodScore] = [*self.curve[:1], *self.periods[:1]]
        return next(iter(scored[0].metrics)) if scored else None

    def advance(self, step: Step, loss: Sum, seconds: float) -> None:
        """Counts the steps up to `step`, which took `seconds` and had this loss."""
        self.steps, self.samples = step.number, step.samples
        self.train_seconds += seconds
        self.loss_total += loss.total
        self.loss_weight += loss.weight
        if self.first_loss is None and loss.weight:
            self.first_loss = loss.mean

    def take_loss(self) -> float:
        """Gives the mean training loss since the last call."""
        loss = Sum(self.loss_total, self.loss_weight).mean
        self.loss_total = self.loss_weight = 0
        return loss
