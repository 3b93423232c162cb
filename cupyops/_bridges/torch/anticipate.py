"""A reduced loss whose forward pass also writes the gradient, which spares reading both arrays again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cupyops._bridges.torch import private
from cupyops._bridges.torch.autograd import Cupyops, split
from cupyops._bridges.torch.eager import is_watched, run
from cupyops._operator import NO_SETTINGS


def pays(arrays: Sequence[Any]) -> bool:
    """A gradient that is narrower than its sum would be rounded twice."""
    x, *others = arrays
    return (
        isinstance(x, Tensor)
        and x.is_cuda
        and x.itemsize >= 4
        and not any(isinstance(a, Tensor) and (a.requires_grad or a.itemsize > x.itemsize) for a in others)
    )


def _is_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class Anticipating(Cupyops):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *arrays: Any) -> Any:
        _, ctx.operator, ctx.settings = call
        tensors, ctx.scalars = split(arrays)
        result, gradient = run(ctx.operator.anticipation.both, (1.0, *arrays), ctx.settings)
        ctx.save_for_backward(*tensors, gradient)
        ctx.captured = _is_captured(gradient)
        return result

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Any, ...]:
        """The saved gradient is given away, so it serves once; a graph must replay both passes."""
        (g,) = grad_outputs
        if (
            torch.is_grad_enabled()
            or is_watched(grad_outputs)
            or not private.is_plain(g)
            or vars(ctx).pop("captured", None) != _is_captured(g)
        ):
            return Cupyops.backward(ctx, g)
        gradient = ctx.saved_tensors[-1].data  # or autograd would copy it, and refuse a second pass
        run(ctx.operator.anticipation.rescale, (g, gradient), NO_SETTINGS, gradient)
        return None, gradient, *[None] * (len(ctx.scalars) - 1)
