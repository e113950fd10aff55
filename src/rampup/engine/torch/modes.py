"""Training mode and eval mode, switched through the model's own `train` and `eval` as a plain loop does."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn

from rampup.engine.torch.determinism import has_dropout


class Modes:
    """Switches a fresh model. A part that `model()` left in eval mode stays so, unless it is there to be trained."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._built_for_training = model, model.training
        self._frozen = set(_frozen_parts(model)) if model.training else set()

    def train(self) -> None:
        _train(self._model, self._frozen)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._model.eval()
        try:
            yield
        finally:
            self.train()

    def as_built(self) -> AbstractContextManager[None]:
        """The mode of a fresh model, in which weights are saved and loaded. They may depend on it, as LoRA's do."""
        return nullcontext() if self._built_for_training else self.evaluating()


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module is in the mode it had."""
    was_training, frozen = model.training, {module for module in model.modules() if not module.training}
    model.eval()
    try:
        yield
    finally:
        if was_training:
            _train(model, frozen)


def _train(model: nn.Module, frozen: set[nn.Module]) -> None:
    """A parent comes before its children, so a child that trains inside a frozen part is switched back."""
    model.train()
    if frozen:
        wanted = [(module, module.training and module not in frozen) for module in model.modules()]
        for module, training in wanted:
            if module.training != training:
                module.train(training)


def _frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Not a pretrained part with weights to train: that is in eval mode because `from_pretrained` leaves it so."""
    if not module.training:
        wholly = not any(each.training for each in module.modules())
        pretrained = hasattr(module, "from_pretrained") or has_dropout(module)
        if wholly and pretrained and any(each.requires_grad for each in module.parameters()):
            return
        yield module
    for child in module.children():
        yield from _frozen_parts(child)
