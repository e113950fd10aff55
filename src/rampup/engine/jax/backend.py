"""A JAX model and its optimizer, on a mesh with one device of each rank."""

import inspect
import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rampup.engine import hardware
from rampup.engine.backend import Built, LossScale, Measure, Sum, Tally
from rampup.engine.context import RunContext
from rampup.engine.evaluation import LossAsMetric, named_metrics, quality_metrics
from rampup.engine.jax.compile_cache import use_compile_cache
from rampup.engine.jax.mixed_precision import HALF_TYPES, matmul_precision
from rampup.engine.jax.optimizers import build_optimizer, follows_steps, recipe_as_run
from rampup.engine.jax.state import JaxState, named, placed, sharding_of
from rampup.engine.jax.step import (
    Carried,
    Controls,
    Padded,
    Stepper,
    loss_and_weight,
    losses_and_state,
    total_and_weight,
)
from rampup.engine.throwaway_fork import run_aside
from rampup.engine.timing import matmul_flops_per_second, matmul_size
from rampup.errors import InputError
from rampup.faults.exceptions import blaming_the_workload
from rampup.faults.heartbeat import BACKWARD, READING, WAITING
from rampup.loader.batch import Share
from rampup.loader.feed import Feed
from rampup.loader.order import Span
from rampup.loader.to_jax import host_batch
from rampup.recipe.schedule import Step
from rampup.runs.results import Profile
from rampup.workload import Pooled

_TORCH_ONLY = ("fused", "sparse", "compile", "cuda_graphs", "channels_last", "threads")
_READING_SECONDS = 10  # A guess: enough for two rows, and little to lose where a library hangs after a fork.


class JaxBackend:
    """Implements `rampup.engine.backend.Backend`. Sums are global already, so rank 0 reports them and the others 0."""

    def __init__(self, run: RunContext, traced: bool = False) -> None:
        """If `traced`, each step's gradient norm is kept."""
        if run.recipe.replicas > 1:
            raise InputError("strategy=dp is PyTorch's DataParallel. For JAX, use ddp or fsdp.")
        self._run, self._heartbeat = run, run.heartbeat
        processes = range(jax.process_count()) if run.world.size > 1 else [jax.process_index()]
        self._mesh = Mesh([jax.local_devices(process)[0] for process in processes], ["rows"])
        self._device, self._by_row = self._mesh.local_devices[0], NamedSharding(self._mesh, PartitionSpec("rows"))
        self._heartbeat.mark("building the model", excused=True)
        use_compile_cache(run.recipe.compile_cache)
        with blaming_the_workload("The model cannot be built."):
            params, state = _build(run)
            self.recipe = recipe_as_run(run, params)
            optimizer = build_optimizer(run.workload, self.recipe, params)
            self._stepper = stepper = Stepper(run.workload, self.recipe, optimizer, run.spec.native)
            carried = Carried(params, state, stepper.optimizer(1.0).init(params), jnp.zeros(3))
        self._shapes = {name: leaf.shape for name, leaf in named({"params": params}).items()}
        shardings = jax.tree.map(partial(sharding_of, mesh=self._mesh, sharded=run.sharded), carried)
        whole = NamedSharding(self._mesh, PartitionSpec())
        shardings = shardings._replace(tally=whole)
        loss_scale = LossScale() if run.recipe.precision == "fp16" else None
        self.state = JaxState(jax.tree.map(placed, carried, shardings), loss_scale)

        def finish(*arguments: Any) -> tuple[Carried, Any]:
            carried, norm = stepper.finish(*arguments)
            return carried, norm if traced or loss_scale else None

        def infer(params: Any, state: Any, batch: Any) -> Any:
            return stepper.accumulate(params, state, None, batch, _controls(0, 0, 1, 1))[0].total  # XLA drops the rest.

        self._accumulate = jax.jit(stepper.accumulate, out_shardings=(None, shardings.state), donate_argnums=2)
        self._finish = jax.jit(finish, out_shardings=(shardings, whole), donate_argnums=0)
        self._infer = jax.jit(infer)
        self._measures: dict[Any, tuple[Callable[..., Any], dict[str, Any]]] = {}
        self._warm = False
        self._norm: Any = None
        self._steps, self._data_seconds = 0, 0.0
        self._compiled_sizes: set[int] = set()
        self._sample: Padded | None = None  # the shapes of the first training batch
        self._sanity_check()

    def _sanity_check(self) -> None:
        """Finds most mistakes before any training, by tracing, which computes nothing."""
        workload = self._run.workload
        for split, feed in self._run.feeds.items():
            with blaming_the_workload(f"The workload fails on a few rows of {split}."):
                if (share := _few_rows(feed)) is None:
                    continue
                rows = min(len(feed), self._run.usual_span(feed.training))
                padded = Padded(host_batch(share, self._rows(rows) * self._mesh.size), rows, self._by_row)
                if split == "train":
                    self._check_step(padded)
                    continue
                for metrics in filter(None, (quality_metrics(workload), workload.final_metrics)):
                    jax.eval_shape(self._measuring(metrics)[0], *self.state.model(), padded)

    def _check_step(self, padded: Padded) -> None:
        self._sample = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), padded)
        jax.eval_shape(self._stepper.accumulate, *self.state.model(), None, self._sample, _controls(0, 0, 1, 1))
        if self._run.accumulates:
            self._stepper.require_splittable(*self.state.model(), self._sample.batch)

    def describe(self) -> Built:
        count = sum(int(leaf.size) for leaf in jax.tree.leaves(self.state.carried.params))
        return Built(self.recipe, self._shapes, count, dense_parameters=count, notes=self._notes())

    def _notes(self) -> list[str]:
        recipe = self.recipe
        picks = [f"{self._mesh.size} x {self._device.platform} with JAX", recipe.precision, "a compiled step"]
        picks.append("the workload's optimizer" if recipe.optimizer == "own" else f"Optax's {recipe.optimizer}")
        if self._run.sharded:
            picks.append("sharded weights")
        notes = [f"Running on {', '.join(picks)}."]
        if idle := [key for key in _TORCH_ONLY if getattr(recipe, key)]:
            notes.append(f"Only PyTorch has a use for {' and '.join(idle)}, so nothing comes of that here.")
        if ignored := [key for key in recipe.changes_from(self._run.recipe) if key != "optimizer"]:
            keys = " and ".join(ignored)
            notes.append(f"The workload's optimizer ignores {keys}, so the run is without that change.")
        if follows_steps(self.state.carried.optimizer):
            notes.append(
                "Warning: the workload's optimizer has a schedule in steps, which fits only the prototype's batch size "
                "and length. Build it at a constant rate, and give the workload schedule= or the recipe a decay."
            )
        return notes

    def _rows(self, global_rows: int) -> int:
        """Of each rank, filler included."""
        return math.ceil(global_rows / self._mesh.size)

    def stage(self, feed: Feed, spans: Iterable[Span]) -> Generator[Share, None, None]:
        sizes: deque[int] = deque()

        def noted() -> Iterator[Span]:
            for span in spans:
                sizes.append(span.stop - span.start)
                yield span

        def sent(share: Share) -> Share:
            rows = sizes.popleft()
            batch = host_batch(share, self._rows(rows))
            if self._mesh.size > 1 or self._device.platform != "cpu":
                batch = jax.tree.map(partial(jax.make_array_from_process_local_data, self._by_row), batch)
            return share._replace(data=Padded(batch, rows, self._by_row))

        with ExitStack() as stack:
            shares: Iterator[Share] = map(sent, stack.enter_context(closing(feed.shares(noted()))))
            if self._device.platform != "cpu":
                shares = stack.enter_context(closing(feed.read_ahead(shares, 2)))
            yield from shares

    def step(self, step: Step, shares: Iterator[Share], spans: Sequence[Span]) -> None:
        """It only queues the work, unless the precision is fp16."""
        scale, earlier = (self.state.loss_scale.value if self.state.loss_scale else 1) / step.rows, None
        lr = self.recipe.peak_lr * step.lr_factor
        for number in range(len(spans)):
            self._heartbeat.mark(READING)
            started = time.perf_counter()
            batch, controls = next(shares).data, _controls(step.number, number, lr, scale, self._run.spec.seed)
            self._data_seconds += time.perf_counter() - started
            may_be_slow = not self._warm or step.start == 0 or batch.rows not in self._compiled_sizes
            self._heartbeat.mark(BACKWARD, excused=may_be_slow)
            self._compiled_sizes.add(batch.rows)
            if self._sample is None:
                with blaming_the_workload("The workload fails on the first rows of train."):
                    self._check_step(batch)
            if number + 1 < len(spans):
                earlier, state = self._accumulate(*self.state.model(), earlier, batch, controls)
                self.state.carried = self.state.carried._replace(state=state)
        self.state.carried, self._norm = self._finish(self.state.carried, earlier, batch, controls)
        self._warm, self._steps = True, self._steps + 1
        if self.state.loss_scale:
            self.state.loss_scale.accepts(float(self._norm))

    def infer(self, share: Share) -> None:
        self._infer(*self.state.model(), share.data).block_until_ready()

    def tally(self) -> Tally:
        self._heartbeat.mark(WAITING)
        state, sums = self.state, self.state.carried.tally
        total, weight, skipped = np.asarray(sums).tolist()
        state.carried = state.carried._replace(tally=placed(np.zeros(3, sums.dtype), sums.sharding))
        state.skipped_steps += int(skipped)
        gradient_norm = None if self._norm is None else float(self._norm)
        return Tally(self._reported(total, weight), self._take_data_seconds(), gradient_norm)

    def _reported(self, total: Any, weight: Any) -> Sum:
        return Sum(0, 0) if self._run.world.rank else Sum(float(total), float(weight))

    def _take_data_seconds(self) -> float:
        """Gives the mean wait for a step's data since the last call."""
        seconds, self._steps, self._data_seconds = self._data_seconds / max(1, self._steps), 0, 0
        return seconds

    @contextmanager
    def evaluating(self) -> Iterator[Measure]:
        with matmul_precision("fp32", self._run.spec.native):
            yield self._measure

    def _measure(self, metrics: Callable[..., Any], share: Share) -> dict[str, Sum | Pooled]:
        compiled, functions = self._measuring(metrics)
        values = jax.block_until_ready(compiled(*self.state.model(), share.data))
        return {
            name: Pooled(function, *(np.asarray(each.addressable_data(0))[: share.real] for each in values[name]))
            if function
            else self._reported(*values[name])
            for name, function in functions.items()
        }

    def _measuring(self, metrics: Callable[..., Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
        """The compiled metrics, and in their order the function of each that is pooled, which tracing fills in."""
        functions: dict[str, Any] = {}

        def measure(params: Any, state: Any, padded: Padded) -> dict[str, Any]:
            if isinstance(metrics, LossAsMetric):
                losses, _ = losses_and_state(metrics.loss(params, state, padded.real(), jax.random.key(0)))
                functions["loss"] = None
                return {"loss": loss_and_weight(losses, padded.rows)}
            values = named_metrics(metrics(params, state, padded.real()))
            functions.update({name: getattr(value, "function", None) for name, value in values.items()})
            return {
                name: jax.tree.map(padded.spread, value.columns)
                if isinstance(value, Pooled)
                else total_and_weight(value, padded.rows, f"The metric {name!r}")
                for name, value in values.items()
            }

        if metrics not in self._measures:
            self._measures[metrics] = jax.jit(measure), functions
        return self._measures[metrics]

    def call_hook(self, hook: Callable[..., object], step: Step, metrics: Mapping[str, float]) -> NoReturn:
        raise InputError("Hooks are for PyTorch. In JAX, keep such state in the model's own.")

    def profile(self, steps: Iterator[Step], count: int) -> Profile:
        """XLA fuses the passes and the update, so only the wait for data can be told from the rest."""
        self._take_data_seconds()
        started = time.perf_counter()
        for _ in islice(steps, count):
            jax.block_until_ready(self.state.carried)
        whole, data = (time.perf_counter() - started) / count, self._take_data_seconds()
        assert self._sample is not None
        costs = self._accumulate.lower(*self.state.model(), None, self._sample, _controls(0, 0, 1, 1)).cost_analysis()
        return Profile(
            seconds_by_part={"data": data, "compiled step": whole - data},
            flops_per_sample=(costs or {}).get("flops", 0) / self._sample.rows,
            matmul_flops_per_second=self._run.sum_over_ranks([self._matmul_rate()])[0],
        )

    def _matmul_rate(self) -> float:
        size, precision = matmul_size(on_cpu=self._device.platform == "cpu"), self.recipe.precision
        matrix = jnp.ones((size, size), HALF_TYPES.get(precision, jnp.float32), device=self._device)
        with matmul_precision(precision, self._run.spec.native):
            return matmul_flops_per_second(lambda: jnp.matmul(matrix, matrix).block_until_ready(), size)


def refuse_default_predict() -> NoReturn:
    raise InputError("A JAX model is only its parameters. Give the workload `predict(params, state, batch)`.")


def _build(run: RunContext) -> tuple[Any, Any]:
    """A plain tuple of two is the parameters and the state. Anything else is the parameters alone."""
    hardware.seed_all(run.spec.seed)
    build: Callable[..., Any] = run.workload.model
    built = build(jax.random.key(run.spec.seed)) if inspect.signature(build).parameters else build()
    params, state = jax.tree.map(jnp.asarray, built if type(built) is tuple and len(built) == 2 else (built, None))
    return params, state


def _few_rows(feed: Feed) -> Share | None:
    """Rows to trace with, if they can be had without a trace in the data. Training's first batch comes soon enough."""

    def read() -> Share:
        (share,) = feed.alone().shares([Span(0, 0, min(2, len(feed)))])
        return share

    if not (feed.decodes_rows or feed.transform):
        return read()
    if feed.training:
        return None
    with warnings.catch_warnings(action="ignore"):  # JAX warns of any fork, but this one only reads.
        return run_aside(read, _READING_SECONDS)


def _controls(step: int, part: int, lr: float, scale: float, seed: int = 0) -> Controls:
    return Controls(np.array([step, part, seed], np.uint32), np.array([lr, scale], jnp.result_type(float)))
