"""Every operator's gradient rule, as one autograd function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from cupyops import _bridges
from cupyops._bridges.torch import private, step
from cupyops._bridges.torch.eager import dtype_name
from cupyops._operator import Operator, Settings


class Torch:
    """PyTorch as a `Framework`."""

    xp: Any = torch
    call = staticmethod(_bridges.call)

    def dtype(self, array: Tensor) -> str:
        return dtype_name(array.dtype)

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array.to(getattr(torch, dtype))


TORCH = Torch()


def split(arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The tensors and the rest, each with None in the other's places."""
    tensors, scalars = [], []
    for array in arrays:
        is_tensor = array is not None and isinstance(array, Tensor)
        tensors.append(array if is_tensor else None)
        scalars.append(None if is_tensor else array)
    return tensors, scalars


def join(tensors: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
    return [scalar if tensor is None else tensor for tensor, scalar in zip(tensors, scalars, strict=True)]


def has_tangent(tensor: Tensor) -> bool:
    return unpack_dual(tensor).tangent is not None


class OneLevel(private.SingleLevelFunction):
    """The kind of function that `torch.func` allows inside an op, which it enters once for each transform."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *arrays: Any) -> Any:
        run, ctx.operator, ctx.settings = call
        tensors, ctx.scalars = split(arrays)
        ctx.save_for_backward(*tensors)
        return run(ctx.operator, arrays, ctx.settings)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Any, ...]:
        """The engine itself sums each gradient over broadcast axes, and casts it."""
        arrays = join(ctx.saved_tensors, ctx.scalars)
        return None, *ctx.operator.backward(
            TORCH, ctx.needs_input_grad[1:], grad_outputs, arrays, ctx.settings
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ctx.operator.no_forward_mode()


class Cupyops(OneLevel, torch.autograd.Function):
    """The same rules as an ordinary function."""


def record(
    run: Callable[..., Any],
    operator: Operator,
    arrays: Sequence[Any],
    settings: Settings,
    function: Any = Cupyops,
) -> Any:
    """`run(operator, arrays, settings)`, as a node of the autograd graph."""
    if operator.constants and torch.is_grad_enabled():
        operator.check_wanted([getattr(array, "requires_grad", False) for array in arrays])
    if operator.rescaled and settings.eta is not None and torch.is_grad_enabled():
        step.check_reachable(operator.rescaled_array(arrays))
    return function.apply((run, operator, settings), *arrays)
