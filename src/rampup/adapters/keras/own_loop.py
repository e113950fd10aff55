"""A torch optimizer and its scheduler, for Keras's `compile` and `fit`."""

from collections.abc import Callable
from typing import Any

import torch

from rampup.adapters.keras import keras_on_torch
from rampup.adapters.keras.module import KerasModule
from rampup.adapters.keras.optimizers import optimizer_and_schedule
from rampup.recipe import Recipe


def for_keras(
    model: Any, recipe: Recipe, own: Any, build: Callable[[KerasModule, Any], tuple[Any, Any]]
) -> tuple[Any, Any]:
    """Gives a Keras optimizer, and a callback that ends `fit` after the recipe's last step."""
    keras, module, clip_norm = keras_on_torch(), KerasModule(model), recipe.clip_norm
    if isinstance(own, keras.optimizers.Optimizer):
        own = optimizer_and_schedule(own, keras, steps=1)[0](module, recipe)
    optimizer, scheduler = build(module, own)

    class RecipeOptimizer(keras.optimizers.Optimizer):  # type: ignore[misc, name-defined]
        def apply(self, grads: Any, trainable_variables: Any = None) -> None:
            for gradient, variable in zip(grads, trainable_variables, strict=True):
                variable.value.grad = gradient
            if clip_norm:
                torch.nn.utils.clip_grad_norm_([each.value for each in trainable_variables], clip_norm)
            optimizer.step()
            scheduler.step()

    def stop_at_the_end(batch: int, logs: Any) -> None:
        model.stop_training |= scheduler.last_epoch >= scheduler.total_steps

    rate = float(scheduler.base_lrs[0])
    return RecipeOptimizer(rate), keras.callbacks.LambdaCallback(on_train_batch_end=stop_at_the_end)
