"""Every operator's gradient rule, as one autograd function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cupyops import _bridges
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


class Cupyops(torch.autograd.Function):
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


# Function.apply only adds a detour for functorch, which reaches us one level at a time through `library`.
_apply = super(torch.autograd.Function, Cupyops).apply


def record(run: Callable[..., Any], operator: Operator, arrays: Sequence[Any], settings: Settings) -> Any:
    """`run(operator, arrays, settings)`, as a node of the autograd graph."""
    cancels = operator.cancels_loss_scale if torch._C._is_any_autocast_enabled() else None
    if (operator.constants or cancels) and torch.is_grad_enabled():
        wanted = [getattr(array, "requires_grad", False) for array in arrays]
        operator.check_wanted(wanted)
        if cancels and cancels(wanted, settings) and _autocasts_to_float16(arrays[wanted.index(True)]):
            raise ValueError(
                "eta normalises the weight gradient, which cancels the loss scale of float16 autocast: "
                "a GradScaler would freeze the layer. Autocast to bfloat16 and remove the scaler; or pass "
                "eta=None, and call cupyops.torch.scale_adder_gradients after unscaling and before clipping."
            )
    return _apply((run, operator, settings), *arrays)


def _autocasts_to_float16(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return (
        kind in ("cpu", "cuda")
        and torch.is_autocast_enabled(kind)
        and torch.get_autocast_dtype(kind) == torch.float16
    )
