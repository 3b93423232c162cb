"""The descriptions of the loss, its gradient, and both at once."""

import math
from collections.abc import Sequence
from typing import Any

from cupyops._arguments import broadcast, check_grad_output
from cupyops._arrays import Array, Operand, compute_type, dense, gradient_like, like, result_type, shape_of
from cupyops._operator import Anticipation, Framework, NoSettings, Operator, Part, Ranks
from cupyops._ops.batching import aligned, batch_size, item_shape, spread, spread_grad_output
from cupyops._ops.losses import onnx, plan, reference
from cupyops._ops.losses.formula import LossSettings, reduction_factor, slopes
from cupyops._ops.rules import tangent_of_gradient, total, widened

_ARRAYS = ("grad_output", "x", "target", "weight")


def _results(x: Operand, target: Operand, weight: Operand, settings: LossSettings) -> tuple[Array]:
    shape = shape_of(x)
    for name, other in (("target", shape_of(target)), ("weight", shape_of(weight))):
        pairs = zip(reversed(other), reversed(shape), strict=False)
        if len(other) > len(shape) or any(broadcast(ours, theirs) != ours for theirs, ours in pairs):
            raise ValueError(
                f"{name} of shape {other} must broadcast to the shape of x, {shape}. "
                "If x is meant to repeat, say so with x.expand in PyTorch, or with broadcast_to"
            )
    if settings.reduction == "none":
        return (like(x, result_type(x, target, weight)),)
    return (dense((), compute_type(x, target, weight)),)


def _both_results(
    grad_output: Operand, x: Operand, target: Operand, weight: Operand, settings: LossSettings
) -> tuple[Array, Array]:
    (loss,) = _results(x, target, weight, settings)
    check_grad_output(grad_output, loss.shape)
    return loss, gradient_like(x, grad_output, target, weight)


def _grad_results(*arguments: Any) -> tuple[Array]:
    return _both_results(*arguments)[1:]


def _gradient(
    framework: Framework,
    wanted: Sequence[bool],
    g: Any,
    x: Any,
    target: Any,
    weight: Any,
    settings: LossSettings,
) -> tuple[Any, Any, None]:
    # The target's gradient must not be rounded to x's type before it is summed or widened.
    if wanted[1] and hasattr(x, "shape") and (x.dtype != target.dtype or x.shape != target.shape):
        x = widened(framework, x, target)
    by_x = framework.call(LOSS_GRAD, (g, x, target, weight), settings)
    return by_x, -by_x if wanted[1] else None, None


def _second_gradient(
    framework: Framework,
    wanted: Sequence[bool],
    h: Any,
    g: Any,
    x: Any,
    target: Any,
    weight: Any,
    settings: LossSettings,
) -> tuple[Any, Any, Any, None]:
    reduction = settings.reduction
    arrays = h, g, x, target, weight
    h, g, x, target, weight = (widened(framework, array, *arrays) for array in arrays)
    h = h * reduction_factor(reduction, math.prod(h.shape))
    by_g = framework.call(LOSS_GRAD, (h, x, target, weight), settings.unreduced) if wanted[0] else None
    if not (wanted[1] or wanted[2]):
        return by_g, None, None, None
    threshold, inner, _ = slopes(settings.threshold, settings.huber, framework.dtype(h))
    curved = inner * h * g * (1.0 if weight is None else weight)
    by_x = framework.xp.where(abs(x - target) < threshold, curved, 0.0)
    return by_g, by_x, -by_x, None


def _both_gradient(
    framework: Framework, wanted: Sequence[bool], of_loss: Any, of_grad: Any, g: Any, *rest: Any
) -> tuple[Any, ...]:
    second = _second_gradient(framework, wanted, of_grad, g, *rest)
    if not any(wanted[1:]):
        return second
    first = (None, *_gradient(framework, wanted[1:], of_loss, *rest))
    return tuple(map(total, first, second))


def _of_difference(framework: Framework, of_x: Any, of_target: Any, x: Any, *others: Any) -> Any:
    """The tangent of x - target, through which alone the two act."""
    of_x, of_target = (widened(framework, tangent, x, *others) for tangent in (of_x, of_target))
    if of_target is None:
        return of_x
    return framework.xp.broadcast_to(total(of_x, -of_target), item_shape(x, False))


def _tangent(
    framework: Framework,
    of_x: Any,
    of_target: Any,
    _: None,
    x: Any,
    target: Any,
    weight: Any,
    settings: LossSettings,
) -> tuple[Any]:
    moved = _of_difference(framework, of_x, of_target, x, target, weight)
    if moved is None:
        return (None,)
    terms = framework.call(
        LOSS_GRAD, (moved, widened(framework, x, target, weight), target, weight), settings.unreduced
    )
    if settings.reduction == "none":
        return (terms,)
    return (terms.sum() * reduction_factor(settings.reduction, math.prod(terms.shape)),)


def _grad_tangent(
    framework: Framework, of_g: Any, of_x: Any, of_target: Any, _: None, g: Any, *rest: Any
) -> tuple[Any]:
    moved = _of_difference(framework, of_x, of_target, *rest[:3])
    return (tangent_of_gradient(framework, LOSS_GRAD, of_g, moved, g, *rest),)


def _both_tangent(framework: Framework, *arguments: Any) -> tuple[Any, Any]:
    """The loss takes neither `grad_output` nor its tangent."""
    return *_tangent(framework, *arguments[1:4], *arguments[5:]), *_grad_tangent(framework, *arguments)


def _spread(framework: Framework, mapped: Sequence[bool], size: int, x: Any, *others: Any) -> list[Any]:
    shape = item_shape(x, mapped[0])
    rest = [aligned(other, flag, len(shape)) for other, flag in zip(others, mapped[1:], strict=True)]
    return [spread(framework, x, mapped[0], (size, *shape)), *rest]


def _batched(
    framework: Framework, mapped: Sequence[bool], x: Any, target: Any, weight: Any, settings: LossSettings
) -> Any:
    """The unreduced loss of the whole batch, reduced by the framework."""
    if isinstance(x, float):
        return None
    reduction = settings.reduction
    size = batch_size(mapped, x, target, weight)
    if reduction != "none":  # 16-bit terms must not be rounded before they are summed
        x = widened(framework, x, target, weight)
    arrays = _spread(framework, mapped, size, x, target, weight)
    terms = framework.call(LOSS, arrays, settings.unreduced)
    if reduction == "none":
        return terms
    count = math.prod(terms.shape[1:])
    return terms.reshape((size, count)).sum(1) * reduction_factor(reduction, count)


def _grad_batched(
    framework: Framework,
    mapped: Sequence[bool],
    g: Any,
    x: Any,
    target: Any,
    weight: Any,
    settings: LossSettings,
) -> Any:
    if isinstance(x, float):
        return None
    reduction = settings.reduction
    arrays = _spread(framework, mapped[1:], batch_size(mapped, g, x, target, weight), x, target, weight)
    shape = tuple(arrays[0].shape)
    if reduction == "mean":
        g = widened(framework, g, x, target, weight) * reduction_factor("mean", math.prod(shape[1:]))
    g = spread_grad_output(framework, g, mapped[0], shape)
    return framework.call(LOSS_GRAD, (g, *arrays), settings.unreduced)


def _both_batched(framework: Framework, mapped: Sequence[bool], g: Any, x: Any, *rest: Any) -> Any:
    if isinstance(x, float):
        return None
    x = spread(framework, x, mapped[1], (batch_size(mapped, g, x, *rest), *item_shape(x, mapped[1])))
    mapped = (mapped[0], True, *mapped[2:])
    return _batched(framework, mapped[1:], x, *rest), _grad_batched(framework, mapped, g, x, *rest)


def _parts(ranks: Ranks, x: Any, *others: Any) -> list[Any]:
    """An array that broadcasts along the batch is needed whole."""
    has_batch = [getattr(a, "ndim", 0) == x.ndim and a.shape[0] == x.shape[0] for a in (x, *others)]
    return [
        ranks.part(a) if flag else ranks.whole(a) for a, flag in zip((x, *others), has_batch, strict=True)
    ]


def _sharded(ranks: Ranks, x: Any, target: Any, weight: Any, settings: LossSettings) -> tuple[Any]:
    arrays, reduction = _parts(ranks, x, target, weight), settings.reduction
    if reduction == "none":
        return (Part(ranks.call(LOSS, arrays, settings)),)
    own = ranks.call(LOSS, arrays, settings._replace(reduction="sum"))
    return (ranks.reduce(own * reduction_factor(reduction, math.prod(x.shape)), "sum"),)


def _grad_sharded(
    ranks: Ranks, g: Any, x: Any, target: Any, weight: Any, settings: LossSettings
) -> tuple[Any]:
    g = ranks.part(g)
    if settings.reduction == "mean":
        g = widened(ranks, g, x, target, weight) * reduction_factor("mean", math.prod(x.shape))
    return (Part(ranks.call(LOSS_GRAD, (g, *_parts(ranks, x, target, weight)), settings.unreduced)),)


def _both_sharded(ranks: Ranks, g: Any, *rest: Any) -> tuple[Any, Any]:
    return *_sharded(ranks, *rest), *_grad_sharded(ranks, g, *rest)


_TRAITS: dict[str, Any] = {"optional": ("weight",), "constants": ("weight",), "pointwise": True}
LOSS_GRAD = Operator(
    "loss_grad",
    _ARRAYS,
    LossSettings,
    _grad_results,
    plan.loss_grad,
    reference.loss_grad,
    _second_gradient,
    _grad_batched,
    tangent=_grad_tangent,
    sharded=_grad_sharded,
    **_TRAITS,
)
LOSS_AND_GRAD = Operator(
    "loss_and_grad",
    _ARRAYS,
    LossSettings,
    _both_results,
    plan.loss_and_grad,
    reference.loss_and_grad,
    _both_gradient,
    _both_batched,
    result_count=2,
    tangent=_both_tangent,
    sharded=_both_sharded,
    **_TRAITS,
)
_RESCALE = Operator(
    "rescale",
    ("factor", "x"),
    NoSettings,
    lambda factor, x, _: (like(x, x.dtype),),
    plan.rescale,
    reference.rescale,
    pointwise=True,
)
LOSS = Operator(
    "loss",
    _ARRAYS[1:],
    LossSettings,
    _results,
    plan.loss,
    reference.loss,
    _gradient,
    _batched,
    exported=onnx.loss,
    tangent=_tangent,
    sharded=_sharded,
    anticipation=Anticipation(lambda settings: settings.reduction != "none", LOSS_AND_GRAD, _RESCALE),
    **_TRAITS,
)
