"""The descriptions of LRN and its gradient."""

from collections.abc import Sequence
from typing import Any

from cupyops import _dtypes
from cupyops._arguments import check_grad_output
from cupyops._arrays import Array, Operand, gradient_like, shape_of
from cupyops._kernels.lrn import plan
from cupyops._kernels.lrn.problem import LrnSettings
from cupyops._operator import Framework, Operator, Part, Ranks
from cupyops._ops.batching import spread_pair
from cupyops._ops.lrn import onnx, reference
from cupyops._ops.rules import tangent_of_gradient


def _results(x: Operand, settings: LrnSettings) -> tuple[Array]:
    return _grad_results(None, x, settings)


def _grad_results(grad_output: Operand, x: Operand, settings: LrnSettings) -> tuple[Array]:
    shape, axis = shape_of(x), settings.axis
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis {axis} is out of range for x of shape {shape}; it must name the channels")
    check_grad_output(grad_output, shape)
    return (gradient_like(x, grad_output),)


def _gradient(
    framework: Framework, wanted: Sequence[bool], g: Any, x: Any, settings: LrnSettings
) -> tuple[Any]:
    return (framework.call(LRN_GRAD, (g, x), settings),)


def _second_gradient(
    framework: Framework, wanted: Sequence[bool], h: Any, g: Any, x: Any, settings: LrnSettings
) -> tuple[Any, Any]:
    """The derivatives of sum(h * lrn_grad(g, x)), in the framework's own operators."""
    before, after, factor, beta, k, axis = settings
    xp, dtype = framework.xp, _dtypes.widen(framework.dtype(h))
    h, x = framework.cast(h, dtype), framework.cast(x, dtype)
    if (constant := settings.constant_scale(dtype)) is not None:
        return h * constant, xp.zeros_like(x)

    def window(values: Any, before: int, after: int) -> Any:
        return xp.swapaxes(reference.window_sums(xp, xp.swapaxes(values, 0, axis), before, after), 0, axis)

    base = k + factor * window(x * x, before, after)
    scale = base**-beta
    slope = -2 * factor * beta * scale / base  # of the scale, against half the sum of squares
    moved = window(h * x, before, after)
    by_g = h * scale + x * slope * moved
    if not wanted[1]:
        return by_g, None
    curved = g * slope * (h - 2 * factor * (beta + 1) * moved * x / base)
    by_x = g * slope * moved + h * window(g * slope * x, after, before) + x * window(curved, after, before)
    return by_g, by_x


def _tangent(framework: Framework, of_x: Any, x: Any, settings: LrnSettings) -> tuple[Any]:
    """The gradient multiplies by the Jacobian's transpose, so its own gradient multiplies by the Jacobian."""
    return _second_gradient(framework, (True, False), of_x, None, x, settings)[:1]


def _grad_tangent(framework: Framework, *arguments: Any) -> tuple[Any]:
    return (tangent_of_gradient(framework, LRN_GRAD, *arguments),)


def _past_batch(settings: LrnSettings) -> LrnSettings:
    return settings._replace(axis=settings.axis + 1) if settings.axis >= 0 else settings


def _batched(framework: Framework, mapped: Sequence[bool], x: Any, settings: LrnSettings) -> Any:
    return framework.call(LRN, (x,), _past_batch(settings))


def _grad_batched(framework: Framework, mapped: Sequence[bool], g: Any, x: Any, settings: LrnSettings) -> Any:
    return framework.call(LRN_GRAD, spread_pair(framework, mapped, g, x), _past_batch(settings))


def _sharded(ranks: Ranks, *arguments: Any) -> Any:
    *arrays, settings = arguments
    if settings.axis % arrays[-1].ndim == 0:  # windows would cross ranks
        return None
    return (Part(ranks.call(LRN if len(arrays) == 1 else LRN_GRAD, list(map(ranks.part, arrays)), settings)),)


LRN = Operator(
    "lrn",
    ("x",),
    LrnSettings,
    _results,
    plan.lrn,
    reference.lrn,
    _gradient,
    _batched,
    exported=onnx.lrn,
    tangent=_tangent,
    sharded=_sharded,
)
LRN_GRAD = Operator(
    "lrn_grad",
    ("grad_output", "x"),
    LrnSettings,
    _grad_results,
    plan.lrn_grad,
    reference.lrn_grad,
    _second_gradient,
    _grad_batched,
    tangent=_grad_tangent,
    sharded=_sharded,
)
