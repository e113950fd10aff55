"""From an exception to one line that points at the user's own code."""

import re
import socket
import sysconfig
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rampup.errors import InputError, RunError, UnsupportedError
from rampup.extras import missing_extra
from rampup.runs.files import write_text
from rampup.runs.folder import RunFolder
from rampup.runs.results import Failure
from rampup.secrets import redacted
from rampup.world import World

_LIBRARIES = (
    str(Path(__file__).parents[1]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<",
)
_LOST_PEER = re.compile(
    r"gloo/transport|[Cc]onnection (was likely )?(closed|reset)|ncclRemoteError|ncclSystemError|Broken pipe"
)
# cuBLAS, cuDNN, cuFFT, cuSOLVER and cuSPARSE allocate apart from torch, and have words of their own.
_NO_MEMORY = re.compile(r"(?i:out of memory)|can't allocate memory|CU[A-Z_]+_ALLOC(ATION)?_FAILED")
_FIXES = {
    "Duplicate GPU detected": "Two ranks share a GPU. Start no more tasks on a node than it has GPUs.",
    "mixed torch.Tensor and DTensor": "Under fsdp, a layer's weights can be used only inside that layer's forward.",
    "more than 1 value per channel": "Batch norm needs two rows on each device. Raise the batch or micro_batch_size.",
}


def as_failure(error: Exception, world: World, folder: RunFolder) -> Failure:
    who = f"Rank {world.rank} on {socket.gethostname()}" if world.size > 1 else "The run"
    if isinstance(error, InputError | RunError):
        # Under another launcher the ranks may be on hosts that differ in what they have.
        message = f"{who}: {error}" if world.launcher and world.rank else str(error)
        if isinstance(error, UnsupportedError):
            return Failure(kind="unsupported", message=message, time=time.time())
        return Failure(kind="input" if isinstance(error, InputError) else "failed", message=message, time=time.time())
    if is_out_of_memory(error):
        message = (
            f"{who} ran out of memory. Keep the batch and accumulate it in parts with --set micro_batch_size=N (batch "
            "norm then needs batch_norm=local), keep fewer activations with --set checkpoint_activations=true, or "
            "spread a large model over the devices with --set strategy=fsdp or shard_tables=true."
        )
        return Failure(kind="out_of_memory", message=message, time=time.time())
    hint = "".join(f"\n{fix}" for symptom, fix in _FIXES.items() if symptom in str(error))
    with suppress(RunError):
        write_text(folder.stack(world.rank), redacted("".join(traceback.format_exception(error))))
        hint += f"\nThe stack is in {folder.stack(world.rank)}."
    if world.size > 1 and isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
        message = f"{who} lost its connection to the other ranks. Check the network. {locate(error)}{hint}"
        return Failure(kind="lost_peer", message=message, time=time.time())
    return Failure(kind="failed", message=f"{who} failed. {locate(error)}{hint}", time=time.time())


@contextmanager
def blaming_the_workload(what: str) -> Iterator[None]:
    """An error in the user's code before training is bad input, unless memory ran out."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError) or (isinstance(error, Exception) and is_out_of_memory(error)):
            raise
        raise missing_extra(error) or InputError(f"{what} {locate(error)}") from error


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def first_line(error: BaseException) -> str:
    return locate(error).splitlines()[0].rstrip(".")


def locate(error: BaseException) -> str:
    """The error, after the last line outside the libraries that it passed through."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    place = f"{own[-1].filename}, line {own[-1].lineno}: " if own else ""
    return redacted(f"{place}{type(error).__name__}: {str(error).strip()}")
