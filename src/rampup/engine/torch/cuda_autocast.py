"""Two rules of CUDA's autocast, changed so that a model which trains in fp32 also does in mixed precision."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import _scoped_library
from torch.utils._pytree import tree_map_only

_RECURRENT = [f"{kind}.{form}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)


@contextmanager
def safe_autocast(device: torch.device) -> Iterator[None]:
    """`binary_cross_entropy` runs in fp32, as on a CPU, where torch would raise.

    So do recurrent layers under bf16. Torch would run them in fp16, whose gradients vanish without a loss scale.
    """
    if device.type != "cuda":
        yield
        return
    with _scoped_library("aten", "IMPL") as rules:
        with warnings.catch_warnings(action="ignore"):  # that a rule is replaced
            rules.impl("binary_cross_entropy", partial(_in_fp32, torch.ops.aten.binary_cross_entropy), "AutocastCUDA")
        for name in _RECURRENT:
            kind, form = name.split(".")
            rules.impl(name, partial(_recurrent, getattr(getattr(torch.ops.aten, kind), form)), "AutocastCUDA")
        yield


def _recurrent(operation: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.get_autocast_dtype("cuda") == torch.float16:
        return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)  # as by torch
    return _in_fp32(operation, *args, **kwargs)


def _in_fp32(operation: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return operation(*args, **kwargs)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
