"""What a PyTorch model and its data offer to the techniques."""

import math
from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rampup.engine.backend import Traits
from rampup.engine.hardware import has_a_queue
from rampup.engine.torch import sparse
from rampup.engine.torch.backend import TorchBackend
from rampup.engine.torch.recomputation import blocks
from rampup.loader.device.rows import can_be_on_device
from rampup.loader.lengths import has_uneven_rows
from rampup.techniques.tensorwise import norm


def traits_of(backend: TorchBackend) -> Traits:
    model, feed = backend.model, backend.run.feeds["train"]
    applies = {
        "fused": True,
        "threads": True,
        "compile": True,
        "cuda_graphs": True,
        "resident": has_a_queue(backend.device) and can_be_on_device(feed, backend.run.workload.device_transform),
        "checkpoint_activations": any(True for _ in blocks(model)),
        "sparse": any(not table.sparse for table in sparse.large_tables(model)),
        "channels_last": any(isinstance(module, nn.Conv2d) for module in model.modules()),
        "group_by_length": has_uneven_rows(feed.source),
    }
    tables = {id(table.weight): table.weight for table in sparse.trained_tables(model)}
    matrices = [each for each in model.parameters() if not is_lazy(each) and each.ndim > 1 and id(each) not in tables]
    of_tables, of_matrices = _root_mean_square(tables.values()), _root_mean_square(matrices)
    return Traits([key for key in applies if applies[key]], of_tables / of_matrices if of_tables and of_matrices else 1)


def _root_mean_square(weights: Iterable[Tensor]) -> float:
    real = [each.detach() for each in weights if each.is_floating_point()]
    return math.sqrt(sum(float(norm(each)) ** 2 for each in real) / max(1, sum(each.numel() for each in real)))
