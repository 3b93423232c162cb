"""PyTorch tensors: torch's allocator, current stream and autograd.

The dispatcher costs more host time than a small kernel, so a call goes through it only when needed.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cupyops._bridges.scalars import foreign
from cupyops._bridges.torch import library
from cupyops._bridges.torch.autograd import record
from cupyops._bridges.torch.eager import run
from cupyops._operator import Operator, Settings

_C = torch._C
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Any other key marks a tensor that is more than its memory: sparse, lazily negated, batched, meta...
_PLAIN_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
_SPECIAL = ~reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)).raw_repr() for key in _PLAIN_KEYS))


def call(operator: Operator, arrays: Sequence[Any], settings: Settings, out: Any = None) -> Any:
    if out is not None:
        _check_writable(out, arrays)
    if (
        torch.compiler.is_dynamo_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    ):
        return library.call(operator, arrays, settings, out)

    requires_grad = False
    for array in arrays if out is None else (*arrays, out):
        if type(array) in _PLAIN_TYPES and not _C._dispatch_keys(array).raw_repr() & _SPECIAL:
            requires_grad = requires_grad or array.requires_grad
        elif array is not None and isinstance(array, Tensor):
            return library.call(operator, arrays, settings, out)

    if requires_grad and torch.is_grad_enabled():
        return record(run, operator, arrays, settings)
    return run(operator, arrays, settings, out)


def _check_writable(out: Any, arrays: Sequence[Any]) -> None:
    if not isinstance(out, Tensor):
        raise foreign("out", out, "PyTorch")
    if torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in (*arrays, out)):
        raise ValueError("out cannot be used while a gradient is recorded; omit it, or use torch.no_grad()")
    if not torch.compiler.is_compiling() and out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out is an inference tensor, read-only outside inference mode; pass a clone")
