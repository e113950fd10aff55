"""A JAX workload's `predict`, with its weights, as the StableHLO that `jax.export` stores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.export
import jax.numpy as jnp

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.export_check import difference, explained, ports, sample_spans
from rampup.engine.jax.backend import JaxBackend, refuse_default_predict
from rampup.errors import InputError
from rampup.extras import require
from rampup.loader.batch import Batch
from rampup.loader.to_jax import host_batch
from rampup.runs.results import Exported

FORMATS: tuple[str, ...] = ("jax",)

Columns = dict[str, Any]


def write_model(run: RunContext, backend: Backend, formats: Sequence[str], folder: Path) -> Exported:
    assert isinstance(backend, JaxBackend)
    require("flatbuffers")
    predict, model = run.workload.predict or refuse_default_predict(), jax.device_get(backend.state.tree())

    @jax.jit
    def answer(**columns: Any) -> Columns:
        rows, batch = next(iter(columns.values())).shape[0], Batch(columns)
        batch.mask, batch.index = jnp.ones(rows, bool), jnp.arange(rows)
        found = predict(*jax.tree.map(jnp.asarray, (model["params"], model["state"])), batch)
        return dict(found) if isinstance(found, Mapping) else {"prediction": found}

    feed = run.feeds.get("valid") or run.feeds.get("test") or run.feeds["train"]
    batches = [host_batch(share, len(share.rows)) for share in feed.shares(sample_spans(feed))]
    if not isinstance(batches[0], Mapping) or not all(hasattr(column, "shape") for column in batches[0].values()):
        raise InputError("An exported model takes arrays by name. Have `collate` or `transform` give a flat dict.")
    names = [name for name in batches[0] if _is_needed(name, answer, dict(batches[0]))]
    examples: list[Any] = [{name: batch[name] for name in names} for batch in batches]
    samples = [list(each.values()) for each in examples]
    answers = [answer(**each) for each in examples]
    expected = [list(each.values()) for each in answers]
    with explained("jax.export cannot trace predict", " In place of len(x), write x.shape[0]."):
        (rows,) = jax.export.symbolic_shape("batch")
        shapes = {name: jax.ShapeDtypeStruct((rows, *each.shape[1:]), each.dtype) for name, each in examples[0].items()}
        (folder / "model.jax").write_bytes(jax.export.export(answer, platforms=("cpu", "cuda"))(**shapes).serialize())
        loaded = jax.export.deserialize(bytearray((folder / "model.jax").read_bytes()))
        found = difference(lambda each: [*loaded.call(**each).values()], examples, expected)
    return Exported(inputs=ports(names, samples), outputs=ports([*answers[0]], expected), differences={"jax": found})


def _is_needed(name: str, answer: Any, columns: Columns) -> bool:
    """Whether `answer` fails without this column. It does not need a label, for one."""
    try:
        jax.eval_shape(answer, **{key: value for key, value in columns.items() if key != name})
    except Exception:
        return True
    return False
