"""A Hugging Face `Trainer`'s loss, in a form that adds up over devices as the trainer's does over accumulated batches.

A trainer counts a step's labels, and may leave it to the loss to divide by that count. Language models do. Many other
models ignore it, and their accumulated batches are then summed.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from rampup.adapters.accumulation import Accumulation
from rampup.workload import Moment

CountUse = Literal["not given", "ignored", "divisor", "other"]


@dataclass
class TrainersLoss:
    trainer: Any = None  # of the model that was built last
    count_use: CountUse = "not given"
    accumulation: Accumulation | None = None
    _factor: Tensor | None = None

    def study(self, loader: Any, rows: int) -> None:
        """Tries the loss on one batch."""
        trainer, args = self.trainer, self.trainer.args
        first = next(iter(DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn)))
        batch = trainer._prepare_inputs(dict(first))
        if self._count(batch) is not None:
            counts, model = torch.tensor([1, 2], device=args.device), trainer.model.eval()
            with torch.no_grad():
                one, two = (trainer.compute_loss(model, dict(batch), num_items_in_batch=count) for count in counts)
            self.count_use = "ignored" if one.allclose(two) else "divisor" if one.allclose(2 * two) else "other"
        is_left_to_the_loss = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_left_to_the_loss is None:
            is_left_to_the_loss = self.count_use != "not given" or trainer.compute_loss_func is not None
        parts = args.gradient_accumulation_steps
        if parts > 1 and is_left_to_the_loss and self.count_use in ("not given", "ignored"):
            self.accumulation = Accumulation(loader.batch_size, parts, rows)

    def before_step(self, model: nn.Module, moment: Moment) -> None:
        """A subclass's `compute_loss` may read the state."""
        self.trainer.state.global_step, self.trainer.state.epoch = moment.step, moment.epoch
        if self.accumulation:
            self._factor = torch.tensor(self.accumulation.parts_at(moment))

    def in_training(self, model: nn.Module, batch: Any) -> Any:
        inputs = dict(batch)
        self.trainer.model = model
        if self.count_use == "divisor":
            count, rows = self._count(inputs), len(inputs["labels"])
            total = self.trainer.compute_loss(model, inputs, num_items_in_batch=torch.ones_like(count))
            return (total.double() / rows).expand(rows), (count.double() / rows).expand(rows)
        count = self._count(inputs) if self.count_use == "other" else None
        loss = self.trainer.compute_loss(model, inputs, num_items_in_batch=count)
        return loss if self._factor is None else loss * self._factor

    def with_outputs(self, model: nn.Module, batch: Any) -> Any:
        self.trainer.model = model
        return self.trainer.compute_loss(model, dict(batch), True, num_items_in_batch=self._count(batch))

    def _count(self, batch: Any) -> Any:
        return self.trainer._get_num_items_in_batch([batch], next(self.trainer.model.parameters()).device)
