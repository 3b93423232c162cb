"""PyTorch tensors: torch's allocator, current stream and autograd.

The dispatcher costs more host time than a small kernel, so a call goes through it only when needed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

# First, since it checks PyTorch's version.
from cupyops._bridges.torch import private  # isort: skip

from cupyops._bridges.scalars import foreign
from cupyops._bridges.torch import anticipate, library, step
from cupyops._bridges.torch.autograd import record
from cupyops._bridges.torch.eager import is_watched, run
from cupyops._operator import Operator, Settings


def call(operator: Operator, arrays: Sequence[Any], settings: Settings, out: Any = None) -> Any:
    if out is not None:
        if isinstance(out, Proxy):
            return library.call(operator, arrays, settings, out)
        _check_writable(out, arrays)
    if is_watched(arrays):
        return library.call(operator, arrays, settings, out)

    requires_grad = False
    for array in arrays if out is None else (*arrays, out):
        if private.is_plain(array):
            requires_grad = requires_grad or array.requires_grad
        elif array is not None and isinstance(array, Tensor):
            return library.call(operator, arrays, settings, out)

    if requires_grad and torch.is_grad_enabled():
        if operator.anticipation and operator.anticipation.applies(settings) and anticipate.pays(arrays):
            return record(run, operator, arrays, settings, anticipate.Anticipating)
        result = record(run, operator, arrays, settings)
        if operator.rescaled and (weight := operator.rescaled_array(arrays)).requires_grad:
            step.note(weight, settings.eta)  # the backward pass may see only a copy, as under `save_on_cpu`
        return result
    return run(operator, arrays, settings, out)


def _check_writable(out: Any, arrays: Sequence[Any]) -> None:
    if not isinstance(out, Tensor):
        raise foreign("out", out, "PyTorch")
    if torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in (*arrays, out)):
        raise ValueError("out cannot be used while a gradient is recorded; omit it, or use torch.no_grad()")
    if not torch.compiler.is_compiling() and out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out is an inference tensor, read-only outside inference mode; pass a clone")
