"""Make a training prototype many times faster, and show that its quality held."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rampup.adapters.dali import Dali
    from rampup.adapters.keras import from_keras
    from rampup.adapters.scheduler import from_scheduler
    from rampup.api.check import check
    from rampup.api.export import export
    from rampup.api.predict import predict
    from rampup.api.scale import scale
    from rampup.api.train import train
    from rampup.errors import InputError, RunError
    from rampup.loader.loader import Loader
    from rampup.loader.ragged import Ragged
    from rampup.readers.images.reading import read_images
    from rampup.recipe import Recipe
    from rampup.techniques.technique import OptimizerTechnique, Technique
    from rampup.workload import Pooled, Workload

__all__ = [
    "Dali",
    "InputError",
    "Loader",
    "OptimizerTechnique",
    "Pooled",
    "Ragged",
    "Recipe",
    "RunError",
    "Technique",
    "Workload",
    "check",
    "export",
    "from_keras",
    "from_scheduler",
    "predict",
    "read_images",
    "scale",
    "train",
]

# Names load on first use, so that someone who wants only the loader imports only the loader.
_HOMES = {
    "Dali": "adapters.dali",
    "InputError": "errors",
    "Loader": "loader.loader",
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
    "predict": "api.predict",
    "read_images": "readers.images.reading",
    "scale": "api.scale",
    "train": "api.train",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'rampup' has no attribute {name!r}")
    return getattr(import_module(f"rampup.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
