"""A PyTorch model and its optimizer on one rank."""

import dataclasses
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from rampup.engine import hardware
from rampup.engine.backend import Built, Measure, Sum, Tally
from rampup.engine.context import RunContext
from rampup.engine.evaluation import OwnLoop
from rampup.engine.scalars import Scalar
from rampup.engine.torch import determinism, settings, slices, sparse
from rampup.engine.torch.building import to_channels_last
from rampup.engine.torch.fast_paths import FastPaths
from rampup.engine.torch.hooks import Hooks
from rampup.engine.torch.metrics import measure
from rampup.engine.torch.modes import Modes
from rampup.engine.torch.objective import Objective
from rampup.engine.torch.optimizers import Rates, build_optimizer, works_row_by_row
from rampup.engine.torch.padding import Padding, ignored_padding, without_zero_weights
from rampup.engine.torch.placing import build_own_part, place
from rampup.engine.torch.recomputation import checkpoint_blocks
from rampup.engine.torch.seeding import Seeder
from rampup.engine.torch.sharded_tables import Exchange
from rampup.engine.torch.state import ModelState, TorchState
from rampup.engine.torch.stepping import OwnTime, Stepper
from rampup.engine.torch.update import Loss, Update, added_up
from rampup.errors import InputError
from rampup.faults.heartbeat import WAITING
from rampup.loader.batch import Share
from rampup.loader.feed import Feed
from rampup.loader.order import Span
from rampup.recipe.schedule import Step
from rampup.workload import Pooled


class TorchBackend:
    """Implements `rampup.engine.backend.Backend`."""

    def __init__(self, run: RunContext, noiseless: bool = False) -> None:
        self.run, self._heartbeat = run, run.heartbeat
        self.device = hardware.pick_device(run.world)

        self._heartbeat.mark("building the model", excused=True)
        settings.apply_settings(run.recipe, run.world, self.device, run.spec.native)
        self.model, own_rows = build_own_part(run, self.device)
        settings.apply_settings(run.recipe, run.world, self.device, run.spec.native)  # `model()` may have set flags.
        named = self.model.named_parameters()
        self._shapes = {name: () if is_lazy(each) else tuple(each.shape) for name, each in named}
        self._objective = Objective(run, self.model, self.device)
        self._modes = Modes(self.model)
        self._modes.train()
        native = [table for table in sparse.trained_tables(self.model) if table.sparse]
        self._apply_techniques()
        self._model_state = ModelState(self.model, self.device)
        self._sharded_tables = place(run, self._objective, self.device, own_rows)
        self._model_state.require_storable()

        built = build_optimizer(run.workload, run.recipe, self.model, run.spec.asked_keys)
        self.optimizer, self.recipe, self._optimizer_notes = built.optimizer, built.recipe, built.notes
        if self._sharded_tables and not works_row_by_row(built):
            raise InputError(
                f"{type(self.optimizer).__name__} may look at a whole table, and each rank has only some rows of a "
                "sharded one. Use an optimizer such as sgd or adam, or strategy=ddp without shard_tables."
            )
        self._rates = Rates(self.optimizer)
        self._update = Update(built, self.model, [table.weight for table in native], self.device)
        exchange = Exchange(self._sharded_tables, self.device) if self._sharded_tables else None
        self.stepper = Stepper(run, self._objective, self._update, exchange, noiseless)
        devices = self.stepper.replicas.devices if self.stepper.replicas else [self.device]
        self._seeder = Seeder(devices, 0 if noiseless else run.world.rank)
        self.fast_paths = FastPaths(run, self.stepper, self._seeder, noiseless)
        self._padding = self._ignored_padding() if run.recipe.group_by_length else None
        self.state = TorchState(run, self._model_state, self._modes, self.optimizer, self._rates)
        self._hooks = Hooks(run, self.recipe, self.model, self.optimizer, self.state)
        self._losses: list[Loss] = []  # since the last tally, left on the device

    def _apply_techniques(self) -> None:
        recipe = self.run.recipe
        if recipe.channels_last:
            to_channels_last(self.model)
        if recipe.checkpoint_activations:
            checkpoint_blocks(self.model)
        for table in sparse.large_tables(self.model) if recipe.sparse else ():
            table.sparse = True

    def _ignored_padding(self) -> Padding | None:
        """A sharded model is not tried, since a failure inside it would leave the other ranks waiting."""
        if self.run.sharded or self._sharded_tables:
            return None
        loss = partial(self._objective.call, self.run.workload.loss)
        model = self.model
        with self._modes.evaluating(), torch.no_grad(), determinism.without_draws(model), without_zero_weights(model):
            found = ignored_padding(self.run.feeds["train"], loss, self.device)
        return self.run.gather(found)[0]

    def describe(self) -> Built:
        parameters = [each for each in self.stepper.parameters if not is_lazy(each)]
        tables = set(map(id, self._update.tables))
        sizes = [slices.revealed(each, each).numel() for each in parameters]
        dense = [each for each in parameters if each.requires_grad and id(each) not in tables]
        return Built(
            recipe=self.recipe,
            shapes=self._shapes,
            parameters=sum(sizes),
            dense_parameters=sum(each.numel() for each in dense if self.run.sharded or not slices.is_slice(each)),
            notes=self._notes(),
            dropped=self.fast_paths.dropped,
        )

    def _notes(self) -> list[str]:
        recipe, size, on_cpu = self.recipe, self.run.world.size, self.device.type == "cpu"
        emulated = recipe.precision not in hardware.native_precisions(self.device)
        is_fused = any(group.get("fused") for group in self.optimizer.param_groups)
        is_resident = self.fast_paths.wants_on_device(self.run.feeds["train"])
        link = "gloo" if on_cpu else "NCCL"
        picks = {
            f"{size * recipe.replicas} x {self.device.type}" + (f" over {link}" if size > 1 else ""): True,
            "DataParallel in one process": self.stepper.replicas is not None,
            f"{torch.get_num_threads()} thread(s) each": on_cpu,
            recipe.precision + (" (emulated, so slow)" if emulated else ""): True,
            f"{'fused ' if is_fused else ''}{type(self.optimizer).__name__}": True,
            "faster look-ups": recipe.fuses("lookups") and on_cpu,
            "faster dropout": recipe.fuses("dropout") and on_cpu,
            "memory kept between steps": recipe.fuses("allocator") and on_cpu,
            f"{len(self._update.tables)} row-sparse table(s)": bool(self._update.tables),
            f"{len(self._sharded_tables)} table(s) sharded by rows": self._sharded_tables or recipe.shard_tables,
            "weights sharded by FSDP": self.run.sharded,
            "activations recomputed": recipe.checkpoint_activations,
            "channels last": recipe.channels_last,
            "rows decoded once": self.run.feeds["train"].resident is not None,
            "batches of similar lengths": recipe.group_by_length,
            "padding trimmed": self._padding is not None,
            "torch.compile": recipe.compile,
            "CUDA graphs": recipe.cuda_graphs,
            "data on the device": is_resident,
            "pinned, overlapped copies": not (on_cpu or is_resident),
            f"{recipe.workers} decode worker(s)": recipe.workers > 0,
        }
        notes = [f"Running on {', '.join(text for text, picked in picks.items() if picked)}."]
        notes += self._optimizer_notes
        large = sparse.large_tables(self.model) if recipe.shard_tables and size > 1 and not self.run.sharded else []
        left_out = set(large) - set(self._sharded_tables)
        if whole := [name for name, each in self.model.named_modules() if each in left_out]:
            notes.append(f"Every rank holds {', '.join(whole)} whole: only plain, untied tables can be sharded.")
        if on_cpu and os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
            notes.append("Warning: this job has GPUs, but torch sees none. `rampup doctor` says why.")
        return notes

    def stage(self, feed: Feed, spans: Iterable[Span]) -> Generator[Share, None, None]:
        if self._padding and feed.training:
            feed = dataclasses.replace(feed, trim=self._padding.trim)
        return self.fast_paths.stage(feed, spans)

    def step(self, step: Step, shares: Iterator[Share], spans: Sequence[Span]) -> None:
        stepper, workload = self.stepper, self.run.workload
        if workload.before_step:
            stepper.clear_gradients()
            self._hooks.call(workload.before_step, step, is_done=False, metrics={})
        self._seeder.seed(self.run.spec.seed, "step", step.number)
        if self._model_state.built_buffers and self.run.world.size > 1 and not self.run.sharded:
            self._heartbeat.mark(WAITING, excused=not stepper.is_warm)
            self.run.ranks.copy_buffers_from_first(self.model)
        if self._update.scale and self.state.loss_scale and not self._losses:
            self._update.scale.load(self.state.loss_scale)
        self._rates.scale(step.lr_factor)
        self._losses.append(self.fast_paths.step(step, shares, spans))
        if not stepper.steps_taken:
            self._model_state.require_storable()
        stepper.steps_taken += 1
        stepper.own_time.steps += 1
        if workload.after_step:
            self.call_hook(workload.after_step, step, metrics={})
        stepper.part_done("optimizer")

    def call_hook(self, hook: Callable[..., object], step: Step, metrics: Mapping[str, float]) -> object:
        self.fast_paths.model_was_lent()
        return self._hooks.call(hook, step, is_done=True, metrics=metrics)

    def infer(self, share: Share) -> None:
        if self.model.training:
            self.model.eval()
        with torch.no_grad():
            self.fast_paths.try_compiling(share, Span(0, 0, len(share.rows) * self.run.world.size))
            with self.stepper.serving_tables():
                self._objective(lambda: self._objective.loss(share.data, len(share.rows)))

    def tally(self) -> Tally:
        self._heartbeat.mark(WAITING)
        hardware.synchronize(self.device)
        losses, self._losses = self._losses, []
        loss, skipped = added_up(losses)
        self.state.skipped_steps += skipped
        if self._update.scale and losses:
            self.state.loss_scale = self._update.scale.fetched()
        own_time, self.stepper.own_time = self.stepper.own_time, OwnTime()
        return Tally(loss, own_time.seconds_a_step(), self.stepper.gradient_norm)

    @contextmanager
    def evaluating(self) -> Iterator[Measure]:
        """In the user's own precision whatever the recipe, with rank 0's buffers: the score is the saved model's."""
        self.fast_paths.model_was_lent()
        self.run.ranks.copy_buffers_from_first(self.model)
        self._seeder.seed("evaluation")
        with self._modes.evaluating(), torch.no_grad(), settings.TF32.released():
            yield self._measure
        hardware.synchronize(self.device)

    def _measure(self, metrics: Callable[[Any, Any], Any], share: Share) -> Mapping[str, Sum | Pooled | Scalar]:
        stepper = self.stepper
        with stepper.noise_control(), stepper.serving_tables():
            if isinstance(metrics, OwnLoop):
                return metrics.sums(self._objective.call(metrics.evaluate, share.data), share.real)
            with stepper.norms.evaluating(share.real):
                measured = measure(self._objective, metrics, share)
                stepper.end_forward()
        return measured
