"""A property of a molecule, such as its energy, from its atoms and their positions."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rampup.digests import digest
from rampup.errors import InputError
from rampup.extras import require
from rampup.readers.molecules import ELEMENTS, Molecule, find_molecules, read_molecules
from rampup.readers.options import TableOptions, options_of, require_known
from rampup.readers.splits import sizes_text, with_held_out
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count, Positive
from rampup.workload import Workload
from rampup.workloads.catalogue import Batch, Decoded, Size, on_data, on_synthetic, synthetic_rows

_QM9_ELEMENTS, _QM9_ATOMS = (1, 6, 7, 8, 9), 18  # the mean
_BOND = 1.4  # ångström between the atoms of a synthetic chain


def se3_transformer(
    data: Path | None = None,
    size: Size = "published",
    target_column: str | None = None,
    cutoff: Positive = 2.0,
    pooling: Literal["max", "mean", "sum"] = "max",
    rows: Count | None = None,
    **reading: Any,
) -> Workload:
    """The SE(3)-Transformer, on molecules in XYZ files."""
    require_known(reading, TableOptions, workload=se3_transformer)
    require("e3nn")
    from rampup.workloads.molecules.model import Se3Transformer, Shape

    options, tiny = options_of(TableOptions, reading), size == "tiny"
    recipe = Recipe(lr=0.005, batch_size=32, epochs=8, warmup=0.05, decay="cosine", clip_norm=1)
    if not tiny:
        recipe = Recipe(lr=0.002, batch_size=240, micro_batch_size=60, epochs=100)
    count = synthetic_rows(data, rows, size, recipe)
    if data:
        members, elements, by_element, spread = _real(data, target_column, cutoff, options, recipe)
    else:
        members, elements = _synthetic(count, cutoff, recipe), list(_QM9_ELEMENTS)
        by_element, spread = [0.0] * len(elements), 1.0
    edges = f"each ordered pair of two atoms within {cutoff:g} of each other, padded with -1"
    return Workload(
        model=partial(
            Se3Transformer, Shape(2, 2, 16, 2) if tiny else Shape(7, 4, 32, 8), elements, by_element, spread, pooling
        ),
        collate=padded_molecules,
        loss=lambda model, batch: _errors(model, batch) / spread,
        metrics=lambda model, batch: {"mae": _errors(model, batch)},
        final_metrics=_by_atom_counts,
        predict=lambda model, batch: {"file": batch["file"], "prediction": _predicted(model, batch)},
        open_rows=lambda path: path and _unlabelled(find_molecules(path, options.encoding)[0], elements, cutoff),
        export_files=lambda: {"preprocessing.json": json.dumps({"elements": elements, "edges": edges}, indent=2)},
        eval_batch_size=120,
        **members,
    )


def as_row(molecule: Molecule, cutoff: float, target: float = 0) -> dict[str, Any]:
    positions = molecule.positions - molecule.positions.mean(0)
    distances = np.linalg.norm(positions[:, None] - positions, axis=2) + np.diag(np.full(len(positions), np.inf))
    if distances.min() == 0:
        raise InputError(f"{molecule.where} has two atoms in one place. Mend it.")
    edges = np.argwhere(distances <= cutoff)
    return {
        "elements": torch.from_numpy(molecule.elements),
        "positions": torch.from_numpy(positions).float(),
        "edges": torch.from_numpy(edges) if len(edges) else torch.full((1, 2), -1),
        "target": target,
        "file": molecule.where,
    }


def padded_molecules(rows: Sequence[dict[str, Any]]) -> Batch:
    fillers = {"elements": 0, "positions": 0, "edges": -1}
    batch: Batch = {name: pad_sequence([row[name] for row in rows], True, filler) for name, filler in fillers.items()}
    return batch | {"target": torch.tensor([row["target"] for row in rows]), "file": [row["file"] for row in rows]}


def _real(
    data: Path, target: str | None, cutoff: float, options: TableOptions, recipe: Recipe
) -> tuple[dict[str, Any], list[int], list[float], float]:
    """Also gives the elements, what an atom of each adds to the target by least squares, and the spread of the rest."""
    found = read_molecules(data, target, options)
    parts = with_held_out({split: len(each) for split, each in found.by_split.items()}, data)
    trained = [found.by_split["train"][row] for row in parts["train"].rows]
    elements = sorted({int(number) for each in trained for number in each.elements})
    _require_known(chain(*found.by_split.values()), elements)

    def read(origin: str, row: int) -> dict[str, Any]:
        return as_row(found.by_split[origin][row], cutoff, float(found.targets[origin][row]))

    sources = {}
    for split, (origin, rows) in parts.items():
        content = b"".join(each.elements.tobytes() + each.positions.tobytes() for each in found.by_split[origin])
        identity = digest(content + found.targets[origin].tobytes())
        sources[split] = Decoded(partial(read, origin), rows, [identity], draws_nothing=True)
    if not any((as_row(each, cutoff)["edges"] >= 0).any() for each in trained):
        raise InputError(
            f"No two atoms in {data} are within cutoff={cutoff:g}. Give positions in ångström, or raise it."
        )
    counts, targets = _atom_counts(trained, elements), found.targets["train"][parts["train"].rows]
    by_element = np.linalg.lstsq(counts, targets)[0]
    names = ", ".join(ELEMENTS[number - 1] for number in elements)
    label = f"{data.name}, {found.target_name} of molecules of {names}: {sizes_text(parts)}"
    members = on_data("; ".join([label, *found.remarks]), sources, recipe)
    return members, elements, by_element.tolist(), float((targets - counts @ by_element).std()) or 1


def _atom_counts(molecules: Sequence[Molecule], elements: Sequence[int]) -> NDArray[np.float64]:
    return np.array([(each.elements[:, None] == elements).sum(0) for each in molecules], float)


def _synthetic(count: int, cutoff: float, recipe: Recipe) -> dict[str, Any]:
    steps = np.random.default_rng(0).normal([2, 0, 0], 1, (_QM9_ATOMS, 3))
    positions = (_BOND * steps / np.linalg.norm(steps, axis=1, keepdims=True)).cumsum(0)
    row = as_row(Molecule("synthetic", "", np.resize(_QM9_ELEMENTS, _QM9_ATOMS), positions, ""), cutoff, 1.0)
    return on_synthetic(f"chains of {_QM9_ATOMS} atoms", Decoded(lambda _: row, range(count)), recipe)


def _require_known(molecules: Iterable[Molecule], elements: list[int]) -> None:
    for each in molecules:
        if unknown := sorted(set(each.elements.tolist()) - set(elements)):
            raise InputError(
                f"{each.where} has {ELEMENTS[unknown[0] - 1]}, an element that the model has never seen. Leave it "
                "out, or train on molecules that have it."
            )


def _unlabelled(molecules: list[Molecule], elements: list[int], cutoff: float) -> Decoded:
    _require_known(molecules, elements)
    return Decoded(lambda number: as_row(molecules[number], cutoff), range(len(molecules)))


def _predicted(model: nn.Module, batch: Batch) -> Tensor:
    values: Tensor = model(batch["elements"], batch["positions"], batch["edges"])
    return values


def _errors(model: nn.Module, batch: Batch) -> Tensor:
    return torch.abs(_predicted(model, batch) - batch["target"])


def _by_atom_counts(model: Any, batch: Batch) -> dict[str, Tensor]:
    fitted = ((batch["elements"][..., None] == model.elements).sum(1) * model.by_element).sum(1)
    return {"atom_counts_mae": (fitted - batch["target"]).abs()}
