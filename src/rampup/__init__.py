"""Make a training prototype many times faster, and show that its quality held."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rampup.adapters.dali import Dali as Dali
    from rampup.adapters.keras import from_keras as from_keras
    from rampup.adapters.lightning import from_lightning as from_lightning
    from rampup.adapters.own_loop import batches_for as batches_for
    from rampup.adapters.own_loop import optimizer_for as optimizer_for
    from rampup.adapters.scheduler import from_scheduler as from_scheduler
    from rampup.adapters.trainer import from_trainer as from_trainer
    from rampup.api.check import check as check
    from rampup.api.export import export as export
    from rampup.api.predict import predict as predict
    from rampup.api.profile import profile as profile
    from rampup.api.scale import scale as scale
    from rampup.api.scale_command import scale_command as scale_command
    from rampup.api.train import train as train
    from rampup.errors import InputError as InputError
    from rampup.errors import RunError as RunError
    from rampup.loader.loader import Loader as Loader
    from rampup.loader.ragged import Ragged as Ragged
    from rampup.readers.images.reading import read_images as read_images
    from rampup.recipe import Recipe as Recipe
    from rampup.techniques.technique import OptimizerTechnique as OptimizerTechnique
    from rampup.techniques.technique import Technique as Technique
    from rampup.workload import File as File
    from rampup.workload import Moment as Moment
    from rampup.workload import Pooled as Pooled
    from rampup.workload import Workload as Workload

# Names load on first use, so that someone who wants only the loader imports only the loader.
_HOMES = {
    "Dali": "adapters.dali",
    "File": "workload",
    "InputError": "errors",
    "Loader": "loader.loader",
    "Moment": "workload",
    "Pooled": "workload",
    "Ragged": "loader.ragged",
    "Recipe": "recipe",
    "RunError": "errors",
    "Technique": "techniques.technique",
    "OptimizerTechnique": "techniques.technique",
    "Workload": "workload",
    "check": "api.check",
    "export": "api.export",
    "from_keras": "adapters.keras",
    "from_scheduler": "adapters.scheduler",
    "from_lightning": "adapters.lightning",
    "from_trainer": "adapters.trainer",
    "optimizer_for": "adapters.own_loop",
    "batches_for": "adapters.own_loop",
    "predict": "api.predict",
    "profile": "api.profile",
    "read_images": "readers.images.reading",
    "scale": "api.scale",
    "scale_command": "api.scale_command",
    "train": "api.train",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'rampup' has no attribute {name!r}")
    return getattr(import_module(f"rampup.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
