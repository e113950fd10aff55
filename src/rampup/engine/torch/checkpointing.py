"""The weights and the checkpoints of the PyTorch back end."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rampup.engine.backend import LossScale
from rampup.engine.context import RunContext
from rampup.engine.torch import fsdp
from rampup.engine.torch.modes import Modes
from rampup.engine.torch.optimizers import Rates
from rampup.engine.torch.state import ModelState, copied, generator_states, load_generators, load_optimizer


class TorchState:
    """Implements `rampup.engine.backend.State`."""

    def __init__(
        self,
        run: RunContext,
        model: nn.Module,
        model_state: ModelState,
        modes: Modes,
        optimizer: torch.optim.Optimizer,
        rates: Rates,
    ) -> None:
        self._run, self._model, self._model_state, self._modes = run, model, model_state, modes
        self._optimizer, self._rates = optimizer, rates
        self.loss_scale = LossScale() if run.recipe.precision == "fp16" else None
        self.skipped_steps = 0

    def weights(self) -> dict[str, Any]:
        def copy(tensor: Tensor) -> Tensor:
            return tensor.detach().clone() if self._run.sharded else tensor.detach().to("cpu", copy=True)

        with self._modes.as_built():
            weights: dict[str, Any] = copied(self._model_state.taken(), copy)
        return weights

    def own_part(self, weights: dict[str, Any]) -> dict[str, Any]:
        current = self._model.state_dict()
        return {
            name: copied(value, partial(fsdp.copied_like, model=current.get(name))) for name, value in weights.items()
        }

    def load_weights(self, weights: dict[str, Any]) -> None:
        with self._modes.as_built():
            self._model_state.load(weights)

    def checkpoint(self) -> dict[str, Any]:
        return {
            "weights": self._model_state.taken(),
            "optimizer": self._optimizer.state_dict(),
            "rates": self._rates.state(),
            "generators": generator_states(),
        }

    def load_checkpoint(self, saved: dict[str, Any]) -> None:
        self._model_state.load(saved["weights"])
        load_optimizer(self._optimizer, saved["optimizer"])
        self._rates.resume(saved.get("rates"))
        if "generators" in saved:
            load_generators(saved["generators"])

    def on_host(self, tree: Any) -> Any:
        def copy(tensor: Tensor) -> Tensor | None:
            gathered = fsdp.whole(tensor.detach())
            if self._run.world.rank:
                return None
            own = gathered.to("cpu", copy=not fsdp.is_sharded(tensor))
            return own.resolve_conj().contiguous() if own.layout == torch.strided else own

        return copied(tree, copy)
