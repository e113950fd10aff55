"""What Muon and SOAP share: they update the hidden matrices, and leave tables, the head and all vectors to AdamW."""

import re
from typing import Any

from rampup.recipe import Recipe

# A JAX tree has no layers, so tables and heads are known by their names.
TABLE_NAME = re.compile(r"embed|table|wte|wpe", re.IGNORECASE)
_HEAD_NAME = re.compile(r"head\b|logits|classifier", re.IGNORECASE)


def hidden_in_torch(model: Any) -> list[Any]:
    """Lists the layers' weights of two axes or more, but for the tables and the last, which is taken for the head."""
    from torch import nn

    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    matrices = [
        weight
        for name, weight in model.named_parameters(remove_duplicate=False)
        if re.search(r"(weight|kernel)\w*$", name) and (nn.parameter.is_lazy(weight) or weight.ndim > 1)
    ]
    return [weight for weight in matrices if id(weight) not in tables and weight is not matrices[-1]]


def beside_adamw_in_jax(for_hidden: Any, recipe: Recipe, lr: Any) -> Any:
    """Gives the whole Optax optimizer, from the transformation of the hidden matrices' gradients."""
    import optax

    directions = optax.partition(
        {"hidden": for_hidden, "adam": optax.scale_by_adam(*recipe.betas, recipe.eps)}, _labels
    )
    return optax.chain(directions, optax.add_decayed_weights(recipe.weight_decay), optax.scale_by_learning_rate(lr))


def _labels(params: Any) -> Any:
    """The last matrix is taken for the head too."""
    import jax

    matrices = [jax.tree_util.keystr(path) for path, leaf in jax.tree.leaves_with_path(params) if _is_matrix(leaf)]
    hidden = {name for name in matrices[:-1] if not (TABLE_NAME.search(name) or _HEAD_NAME.search(name))}
    return jax.tree.map_with_path(lambda path, _: "hidden" if jax.tree_util.keystr(path) in hidden else "adam", params)


def _is_matrix(leaf: Any) -> bool:
    return bool(leaf.ndim > 1 and leaf.dtype.kind != "c")
