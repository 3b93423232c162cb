"""Every operator's gradient rule, as one autograd function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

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
_forward_mode_compiled = False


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


def any_tangent(tensors: Sequence[Tensor]) -> bool:
    """Looking is slow, so it waits for a sign of forward mode, whose only level is 0.

    A compiled graph enters that level without telling Python. Only its first trace, on fake tensors, tells.
    """
    global _forward_mode_compiled
    if private.in_forward_mode():
        _forward_mode_compiled |= any(isinstance(tensor, private.FakeTensor) for tensor in tensors)
    elif not (_forward_mode_compiled or private.transforms_active()):
        return False
    return any(unpack_dual(tensor, level=0).tangent is not None for tensor in tensors)


def with_tangents(
    operator: Operator, arrays: Sequence[Any], settings: Settings, results: Any
) -> list[Tensor]:
    """The results as dual tensors. In an autograd function's `jvp`, an outer forward mode would see zeros."""
    pairs = [unpack_dual(a, level=0) if isinstance(a, Tensor) else (a, None) for a in arrays]
    primals, given = zip(*pairs, strict=True)
    tangents = operator.push_forward(TORCH, given, primals, settings)
    return [
        result if tangent is None else make_dual(result, tangent.to(result.dtype), level=0)
        for result, tangent in zip(operator.each(results), tangents, strict=True)
    ]


class OneLevel(private.SingleLevelFunction):
    """The kind of function that `torch.func` allows inside an op, which it enters once for each transform."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *arrays: Any) -> Any:
        run, ctx.operator, ctx.settings = call
        tensors, ctx.scalars = split(arrays)
        results = run(ctx.operator, arrays, ctx.settings)
        ctx.save_for_backward(*tensors, *[results[position] for position in ctx.operator.index_results])
        return results

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Any, ...]:
        """The engine itself sums each gradient over broadcast axes, and casts it."""
        saved, count = ctx.saved_tensors, len(ctx.scalars)
        indices = saved[count : count + len(ctx.operator.index_results)]
        return None, *ctx.operator.backward(
            TORCH,
            ctx.needs_input_grad[1:],
            grad_outputs,
            join(saved[:count], ctx.scalars),
            ctx.settings,
            indices,
        )


class Cupyops(OneLevel, torch.autograd.Function):
    """The same rules as an ordinary function."""


@private.skipped_by_compiler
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
