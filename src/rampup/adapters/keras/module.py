"""A Keras model as a torch module."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rampup.errors import InputError
from rampup.extras import require


class KerasModule(nn.Module):
    """A Keras model as a module. Its variables go under their Keras paths, such as `variables.dense/kernel`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not getattr(model, "weights", None):
            raise InputError("The Keras model has no weights yet. Begin it with keras.Input(shape), or call its build.")
        self._outside = (model,)  # In a tuple, so that its weights are not registered a second time.
        self.variables = nn.Module()
        self._buffered = {}
        for variable in model.weights:
            if variable.constraint is not None:
                raise InputError(f"{variable.path} has a constraint, which only Keras's optimizers apply. Remove it.")
            name = variable.path.replace(".", "_")
            while hasattr(self.variables, name):
                name += "_"
            if variable.trainable:
                self.variables.register_parameter(name, variable.value)
            else:  # Batch norm's statistics, which the ranks share as they do any buffers
                self.variables.register_buffer(name, variable.value.data)
                self._buffered[name] = variable

    @property
    def keras(self) -> Any:
        return self._outside[0]

    def modules(self, remove_duplicate: bool = True) -> Iterator[nn.Module]:
        """Yields Keras's layers too, so that `check` finds their dropout and batch norm."""
        yield from super().modules()
        yield from self.keras._flatten_layers()

    def forward(self, inputs: Any) -> Any:
        # Keras has generators of its own. Seeded from torch's, they too follow the step and the rank.
        with self.own_device():
            if self.training:
                for layer in self.keras._flatten_layers():
                    for generator in layer._seed_generators:
                        generator.state.assign(torch.randint(2**30, (2,)))
            return self.keras(inputs, training=self.training)

    def own_device(self) -> Any:
        """Keras moves every tensor to a GPU if there is one. Within this, it computes where the weights are."""
        return require("keras").device(str(self.keras.weights[0]._value.device))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Moving a module replaces its buffers, so Keras's variables are pointed at the new ones."""
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, variable in self._buffered.items():
            variable._value.data = self.variables.get_buffer(name)
        return self

    def penalty(self) -> Tensor | int:
        """The regularisation losses of the last call."""
        return sum(each.sum() for each in self.keras.losses)
