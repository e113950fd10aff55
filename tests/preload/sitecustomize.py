"""Makes the tests' processes quicker to start.

The shared fork server imports each large library once a rank has needed it, so that later ranks find it loaded.
"""

import atexit
import gc
import os
import sys
from importlib import import_module
from pathlib import Path

LARGE = (
    "e3nn.o3",
    "effdet",
    "flax.linen",
    "keras",
    "lightning",
    "monai",
    "numpy.ma",
    "onnxruntime",
    "onnxscript",
    "optax",
    "pandas",
    "rouge_score.rouge_scorer",
    "scipy.stats",
    "tabulate",
    "tensorflow",  # Keras looks into it, whatever its back end.
    "timm",
    "torch.distributed.fsdp",
    "torchvision",
    "transformers.modeling_utils",
    "transformers.tokenization_utils_tokenizers",
    "transformers.trainer",
)

gc.set_threshold(100_000)  # At the usual 700, collections take a fifth of the time of importing torch.


def note_needs():
    for name in set(LARGE) & set(sys.modules):
        Path(needs, name).touch()


def import_needs():
    if os.getpid() == server:
        for need in Path(needs).iterdir():
            import_module(need.name)
        gc.freeze()


if needs := os.environ.pop("RAMPUP_TEST_PRELOAD", None):  # What the ranks start in turn is left alone.
    server = os.getpid()
    atexit.register(note_needs)
    os.register_at_fork(before=import_needs)
