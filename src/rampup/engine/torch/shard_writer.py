"""How torch's distributed checkpoint writes a rank's slices. It takes a second to import, so that is done late."""

import json
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint._hf_utils import CUSTOM_METADATA_KEY, SAVED_OFFSETS_KEY
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
from torch.futures import Future

from rampup.engine.storage import save_tensors


def shard_name(rank: int) -> str:
    return f"rank-{rank}.safetensors"


class ShardWriter(HuggingFaceStorageWriter):
    """Writes what torch's own reader of safetensors takes, but streams it where torch would hold two more copies."""

    def __init__(self, folder: Path, rank: int) -> None:
        super().__init__(str(folder), save_distributed=True)
        self._file = folder / shard_name(rank)

    def write_data(self, plan: Any, planner: Any) -> Future[list[Any]]:
        tensors = {item.index.fqn: planner.resolve_data(item).contiguous() for item in plan.items}
        offsets = {item.index.fqn: {SAVED_OFFSETS_KEY: list(item.tensor_data.chunk.offsets)} for item in plan.items}
        save_tensors(self._file, tensors, {CUSTOM_METADATA_KEY: json.dumps(offsets)})
        done: Future[list[Any]] = Future()
        done.set_result([])
        return done
