"""Packages that only some features need."""

from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rampup.errors import InputError

# By extra, the top-level modules that it installs.
EXTRAS = {
    "jax": ("jax", "optax", "flatbuffers"),
    "keras": ("keras",),
    "lightning": ("lightning",),
    "trainer": ("accelerate", "transformers"),
    "tensorflow": ("tensorflow",),
    "dali": ("nvidia.dali",),
    "mlflow": ("mlflow", "sqlalchemy", "alembic"),
    "wandb": ("wandb",),
    "tensorboard": ("tensorboard",),
    "images": ("PIL", "lmdb"),
    "vision": ("torchvision", "timm"),
    "detection": ("effdet", "pycocotools", "torchvision", "timm"),
    "segmentation": ("monai", "nibabel"),
    "language": ("transformers", "tokenizers", "sacrebleu", "rouge_score"),
    "speech": ("soundfile", "torchaudio", "jiwer"),
    "molecules": ("e3nn",),
    "tensorrt": ("tensorrt",),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
}


def require(module: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error) or error from None


def missing_extra(error: BaseException) -> InputError | None:
    """The message for an import that failed for want of an extra."""
    name = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
    for extra, modules in EXTRAS.items():
        if any(name.partition(".")[0] == module.partition(".")[0] and not _is_installed(module) for module in modules):
            return InputError(f"This needs {name}, which is not installed. Run `{install_command([extra])}`.")
    return None


def lacking_extras(extras: Iterable[str]) -> list[str]:
    """It imports none of them. An extra of another package's is taken to be there."""
    return [extra for extra in extras if not all(map(_is_installed, EXTRAS.get(extra, ())))]


def require_extras(extras: Iterable[str], what: str) -> None:
    if lacking := lacking_extras(extras):
        raise InputError(f"{what} needs packages that are not installed. Run `{install_command(lacking)}`.")


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except (ModuleNotFoundError, ValueError):
        return False


def install_command(extras: Iterable[str]) -> str:
    """pip takes the extras of the copy that is installed, wherever that came from."""
    return f"pip install 'rampup[{','.join(extras)}]'"
