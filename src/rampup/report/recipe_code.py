"""A search's winner as a few lines for the user's own code, and what those lines cannot bring along."""

import math
from collections.abc import Callable, Iterator
from typing import Literal

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.registry import all_techniques
from rampup.tuning.outcome import Outcome

Framework = Literal["torch", "lightning", "trainer", "keras", "optax"]

_TYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16"}
# The keys of cheaper steps that each framework's lines set
_CARRIED: dict[Framework, tuple[str, ...]] = {
    "torch": ("precision", "compile", "channels_last", "threads", "workers"),
    "lightning": ("precision", "channels_last", "threads", "workers"),
    "trainer": ("precision", "compile", "channels_last", "threads", "workers"),
    "keras": (),
    "optax": (),
}


def frameworks_of(workload: Description) -> list[Framework]:
    """Lists those that suit the workload."""
    return ["torch", "lightning", "trainer", "keras"] if "fused" in workload.tunable else ["optax"]


def recipe_code(outcome: Outcome, framework: Framework, path: str) -> str:
    """Gives lines of Python that read the recipe at `path`. Their first says which names they expect."""
    recipe, workload = outcome.offered, outcome.workload
    own_schedule = ", schedule=schedule" if workload.own_schedule and not recipe.cooldown else ""
    heading, *lines = _LINES[framework](recipe, workload, f"{path!r}, rows=rows", own_schedule)
    remarks = ["# The winner keeps your workload's schedule: schedule = workload.schedule"] * bool(own_schedule)
    if workload.extras:
        remarks.append(f"# These lines lack what your workload also has, so add it: {', '.join(workload.extras)}.")
    return "\n".join([heading, *remarks, *lines]) + "\n"


def left_behind(outcome: Outcome, framework: Framework) -> str:
    """Says which part of the gain needs rampup's loop."""
    changed = outcome.offered.changes_from(outcome.prototype)
    gains = {each.title: each.gain for each in outcome.contributions if each.basis == "timed" and each.gain}
    titles = [
        technique.title
        for technique in all_techniques()
        if technique.speed_options(outcome.workload, outcome.prototype)
        and any(key in changed and key not in _CARRIED[framework] for key in technique.keys)
    ]
    parts = [
        f"{title.lower()} ({f'{gains[title]:.2f} times' if title in gains else 'not timed alone'})" for title in titles
    ]
    if "devices" in changed or "nodes" in changed:
        parts.append(f"training on {outcome.offered.devices * outcome.offered.nodes} devices")
    carried = "These lines bring the optimizer, the batch, the rate, the schedule and the length"
    if not parts:
        return f"{carried}. No part of the gain needs rampup's loop."
    fused = " The lines do use the fused optimizer." if "fused" in changed else ""
    return f"{carried}. This part of the gain needs rampup's loop: {', '.join(parts)}.{fused}"


def _torch_settings(recipe: Recipe, model: str) -> Iterator[str]:
    if recipe.threads:
        yield f"torch.set_num_threads({recipe.threads})"
    if recipe.precision == "tf32":
        yield 'torch.set_float32_matmul_precision("high")'
    if recipe.channels_last:
        yield f"{model}.to(memory_format=torch.channels_last)"


def _reading(recipe: Recipe) -> str:
    return "collate_fn=collate" + (f", num_workers={recipe.workers}" if recipe.workers else "")


def _torch(recipe: Recipe, workload: Description, where: str, schedule: str) -> Iterator[str]:
    own = ", optimizer=optimizer" if workload.own_optimizer else ""
    yield f"# With your model, dataset and collate (or None), {'optimizer, ' * bool(own)}and loss(model, batch):"
    yield from ("import torch", "import rampup", "", "rows = len(dataset)", *_torch_settings(recipe, "model"))
    if recipe.compile:
        yield "model.compile()"
    yield f"optimizer, scheduler = rampup.optimizer_for(model, {where}{own}{schedule})"
    yield f"batches = rampup.batches_for({where})"
    if is_scaled := recipe.precision == "fp16":
        yield 'scaler = torch.amp.GradScaler("cuda")'
    yield f"loader = torch.utils.data.DataLoader(dataset, batch_sampler=batches, {_reading(recipe)})"
    yield "for batch in loader:"
    yield "    optimizer.zero_grad()"
    if recipe.precision in _TYPES:
        yield f"    with torch.autocast({'cuda' if workload.machine.gpus else 'cpu'!r}, {_TYPES[recipe.precision]}):"
    yield f"{'    ' * (recipe.precision in _TYPES)}    value = loss(model, batch).mean()"
    yield "    scaler.scale(value).backward()" if is_scaled else "    value.backward()"
    if recipe.clip_norm:
        yield from ["    scaler.unscale_(optimizer)"] * is_scaled
        yield f"    torch.nn.utils.clip_grad_norm_(model.parameters(), {recipe.clip_norm})"
    yield from ("    scaler.step(optimizer)", "    scaler.update()") if is_scaled else ("    optimizer.step()",)
    yield "    scheduler.step()"


def _lightning(recipe: Recipe, workload: Description, where: str, schedule: str) -> Iterator[str]:
    own = ", optimizer=own_optimizer()" if workload.own_optimizer else ""
    precision = {"bf16": ', precision="bf16-mixed"', "fp16": ', precision="16-mixed"'}.get(recipe.precision, "")
    clipping = f", gradient_clip_val={recipe.clip_norm}" if recipe.clip_norm else ""
    yield "# With your module, dataset and collate (or None):"
    yield from ("import lightning", "import torch", "import rampup", "", "rows = len(dataset)")
    yield from _torch_settings(recipe, "module")
    yield from ["own_optimizer = module.configure_optimizers"] * bool(own)
    yield from ("", "", "def configure_optimizers():")
    yield f"    optimizer, scheduler = rampup.optimizer_for(module, {where}{own}{schedule})"
    yield '    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]'
    yield from ("", "", "module.configure_optimizers = configure_optimizers")
    yield f"loader = torch.utils.data.DataLoader(dataset, {recipe.batch_size}, shuffle=True, {_reading(recipe)})"
    yield f"steps = len(rampup.batches_for({where}))"
    yield f"lightning.Trainer(max_steps=steps, devices=1{precision}{clipping}).fit(module, loader)"


def _trainer(recipe: Recipe, workload: Description, where: str, schedule: str) -> Iterator[str]:
    own = ", optimizer=trainer.create_optimizer()" if workload.own_optimizer else ""
    yield "# With your trainer, before it has trained:"
    yield from ("import dataclasses", "import torch", "import rampup", "", "rows = len(trainer.train_dataset)")
    yield from _torch_settings(recipe, "trainer.model")
    yield f"optimizer, scheduler = rampup.optimizer_for(trainer.model, {where}{own}{schedule})"
    yield "args = dataclasses.replace("
    settings: dict[str, object] = {"per_device_train_batch_size": recipe.batch_size, "gradient_accumulation_steps": 1}
    settings |= {"max_steps": "scheduler.total_steps", "max_grad_norm": recipe.clip_norm or 0}
    optional = {recipe.precision: recipe.precision in _TYPES, "torch_compile": recipe.compile}
    settings |= {name: each for name, each in (optional | {"dataloader_num_workers": recipe.workers}).items() if each}
    yield from ("    trainer.args,", *(f"    {name}={each}," for name, each in settings.items()), ")")
    yield 'kept = "train_dataset eval_dataset data_collator processing_class compute_metrics compute_loss_func"'
    yield 'kept += " preprocess_logits_for_metrics"'
    yield "arguments = {name: getattr(trainer, name) for name in kept.split()}"
    yield "trainer = type(trainer)(trainer.model, args, optimizers=(optimizer, scheduler), **arguments)"
    yield "trainer.train()"


def _keras(recipe: Recipe, workload: Description, where: str, schedule: str) -> Iterator[str]:
    yield "# With your model, loss, x and y, and KERAS_BACKEND=torch:"
    yield from ("import rampup", "", "rows = len(x)")
    own = ", optimizer=model.optimizer" if recipe.optimizer == "own" else ""
    yield f"optimizer, stopping = rampup.optimizer_for(model, {where}{own}{schedule})"
    yield "model.compile(optimizer, loss)  # with your metrics and loss_weights, if any"
    yield "# Give fit your class_weight or sample_weight too."
    yield f"model.fit(x, y, batch_size={recipe.batch_size}, epochs={math.ceil(recipe.epochs)}, callbacks=[stopping])"


def _optax(recipe: Recipe, workload: Description, where: str, schedule: str) -> Iterator[str]:
    yield "# With your params, data (a dict of arrays) and loss(params, batch):"
    yield from ("import jax", "import optax", "import rampup", "", "rows = len(next(iter(data.values())))")
    yield f"optimizer, steps = rampup.optimizer_for(params, {where}{schedule})"
    yield from ("state = optimizer.init(params)", "", "", "@jax.jit", "def step(params, state, batch):")
    yield "    gradients = jax.grad(lambda params: loss(params, batch).mean())(params)"
    yield "    updates, state = optimizer.update(gradients, state, params)"
    yield from ("    return optax.apply_updates(params, updates), state", "", "")
    yield f"for numbers in rampup.batches_for({where}):"
    yield "    params, state = step(params, state, {name: column[numbers] for name, column in data.items()})"


_LINES: dict[Framework, Callable[[Recipe, Description, str, str], Iterator[str]]] = {
    "torch": _torch,
    "lightning": _lightning,
    "trainer": _trainer,
    "keras": _keras,
    "optax": _optax,
}
