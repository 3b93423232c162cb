"""The descriptions of the adder convolution and its two gradients, in one or two dimensions."""

import math
from collections.abc import Sequence
from typing import Any

from cupyops._arguments import array, check_grad_output
from cupyops._arrays import Array, Operand, compute_type, dense, gradient_like, shape_of
from cupyops._operator import Framework, Operator
from cupyops._ops.adder import onnx, plan, reference, sharded
from cupyops._ops.adder.grid import levels_shape
from cupyops._ops.adder.settings import AdderSettings, FusedSettings
from cupyops._ops.batching import batch_size, item_shape, spread

_GRAD_ARRAYS = ("grad_output", "x", "weight")


def _results(
    x: Operand,
    weight: Operand,
    bias: Operand,
    settings: AdderSettings,
) -> tuple[Array]:
    rank, groups = settings.rank, settings.groups
    spatial = "length" if rank == 1 else "height, width"
    x_axes, weight_axes = f"([batch,] channels, {spatial})", f"(filters, channels / groups, {spatial})"
    x, weight = array("x", x, x_axes), array("weight", weight, weight_axes)
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(f"x must have shape {x_axes}, not {x.shape}")
    if weight.ndim != rank + 2 or any(taps == 0 for taps in weight.shape[2:]):
        raise ValueError(f"weight must have shape {weight_axes}, with at least one tap, not {weight.shape}")

    filters, channels = weight.shape[0], x.shape[-rank - 1]
    if filters % groups != 0:
        raise ValueError(f"groups must divide the {filters} filters of weight; {groups} does not")
    if channels != weight.shape[1] * groups:
        raise ValueError(
            f"x has {channels} channels, but weight of shape {weight.shape} with groups={groups} "
            f"takes {weight.shape[1] * groups}"
        )
    if bias is not None and shape_of(bias) != (filters,):
        raise ValueError(
            f"bias must be None or an array of shape ({filters},), not of shape {shape_of(bias)}"
        )

    outputs = [window.outputs for window in settings.windows(x.shape, weight.shape)]
    if any(count < 1 for count in outputs):
        raise ValueError(
            f"weight of shape {weight.shape} with dilation {settings.dilation} does not fit "
            f"in x of shape {x.shape} with padding {settings.padding}; pad more"
        )
    return (dense((*x.shape[: -rank - 1], filters, *outputs), compute_type(x, weight, bias), x.order),)


def _grad_input_results(
    grad_output: Operand, x: Operand, weight: Operand, settings: AdderSettings
) -> tuple[Array]:
    check_grad_output(grad_output, _results(x, weight, None, settings)[0].shape)
    return (gradient_like(x, grad_output, weight),)


def _grad_weight_results(
    grad_output: Operand, x: Operand, weight: Operand, settings: AdderSettings
) -> tuple[Array]:
    check_grad_output(grad_output, _results(x, weight, None, settings)[0].shape)
    return (gradient_like(weight, grad_output, x),)


def _fused_results(
    x: Operand,
    weight: Operand,
    scale: Operand,
    shift: Operand,
    residual: Operand,
    levels: Operand,
    settings: FusedSettings,
) -> tuple[Array]:
    (y,) = _results(x, weight, None, settings.adder)
    expected = [("scale", scale, shape_of(weight)[:1]), ("shift", shift, shape_of(weight)[:1])]
    expected += [
        ("residual", residual, y.shape),
        ("levels", levels, levels_shape(shape_of(weight), settings.groups)),
    ]
    for name, operand, shape in expected:
        if operand is not None and shape_of(operand) != shape:
            raise ValueError(f"{name} must be an array of shape {shape}, not of shape {shape_of(operand)}")
    if isinstance(levels, Array) and (levels.dtype != "uint8" or settings.x_range is None):
        raise TypeError("levels must be uint8, and need the x_range that they were rounded for")
    return (y._replace(dtype=gradient_like(x, weight, scale, shift, residual).dtype),)


def _no_gradient(*_: Any) -> tuple[Any, ...]:
    raise NotImplementedError(
        "adder_conv2d_fused has no gradient: it is for inference. Train with adder_conv2d"
    )


def _gradient(
    framework: Framework,
    wanted: Sequence[bool],
    g: Any,
    x: Any,
    weight: Any,
    bias: Any,
    settings: AdderSettings,
) -> tuple[Any, Any, Any]:
    channel_axis = g.ndim - weight.ndim + 1
    return (
        framework.call(ADDER_GRAD_INPUT, (g, x, weight), settings) if wanted[0] else None,
        framework.call(ADDER_GRAD_WEIGHT, (g, x, weight), settings) if wanted[1] else None,
        g.sum(tuple(axis for axis in range(g.ndim) if axis != channel_axis)) if wanted[2] else None,
    )


def _folded(images: Any, weight: Any) -> Any:
    """Mapped images, with or without a batch axis of their own, as one batch."""
    lead = images.ndim - weight.ndim + 1
    return images.reshape((math.prod(images.shape[:lead]), *images.shape[lead:]))


def _batched(
    framework: Framework, mapped: Sequence[bool], x: Any, weight: Any, bias: Any, settings: AdderSettings
) -> Any:
    if any(mapped[1:]):
        return None
    return framework.call(ADDER, (_folded(x, weight), weight, bias), settings)


def _fused_batched(framework: Framework, mapped: Sequence[bool], *arguments: Any) -> Any:
    x, weight, scale, shift, residual, levels, settings = arguments
    if not mapped[0] or any(mapped[1:4]) or mapped[5]:
        return None
    if residual is not None:
        residual = _folded(
            spread(framework, residual, mapped[4], (x.shape[0], *item_shape(residual, mapped[4]))), weight
        )
    return framework.call(ADDER_FUSED, (_folded(x, weight), weight, scale, shift, residual, levels), settings)


def _grad_input_batched(
    framework: Framework, mapped: Sequence[bool], g: Any, x: Any, weight: Any, settings: AdderSettings
) -> Any:
    if mapped[2] or (mapped[0] and g.ndim == 1):
        return None
    size = batch_size(mapped, g, x)
    arrays = [
        _folded(spread(framework, array, flag, (size, *shape)), weight)
        if (shape := item_shape(array, flag))
        else array
        for array, flag in zip((g, x), mapped, strict=False)
    ]
    return framework.call(ADDER_GRAD_INPUT, (*arrays, weight), settings)


def _terms(x: Array, weight: Array, bias: Operand, settings: AdderSettings) -> int:
    return _results(x, weight, bias, settings)[0].size * math.prod(weight.shape[1:])


def _fused_terms(x: Array, weight: Array, *rest: Any) -> int:
    return _terms(x, weight, None, rest[-1].adder)


def _gradient_terms(grad_output: Operand, x: Array, weight: Array, settings: AdderSettings) -> int:
    return _terms(x, weight, None, settings)


ADDER = Operator(
    "adder_conv",
    ("x", "weight", "bias"),
    AdderSettings,
    _results,
    plan.forward,
    reference.forward,
    _gradient,
    _batched,
    optional=("bias",),
    rescaled="weight",
    terms=_terms,
    exported=onnx.forward,
    sharded=sharded.forward,
)
# `levels` may hold the weight as `grid.packed_levels` gives it, which saves rounding it in each call.
ADDER_FUSED = Operator(
    "adder_conv_fused",
    ("x", "weight", "scale", "shift", "residual", "levels"),
    FusedSettings,
    _fused_results,
    plan.fused,
    reference.fused,
    _no_gradient,
    _fused_batched,
    optional=("residual", "levels"),
    terms=_fused_terms,
    exported=onnx.fused,
    sharded=sharded.fused,
)
ADDER_GRAD_INPUT = Operator(
    "adder_conv_grad_input",
    _GRAD_ARRAYS,
    AdderSettings,
    _grad_input_results,
    plan.grad_input,
    reference.grad_input,
    batched=_grad_input_batched,
    terms=_gradient_terms,
    sharded=sharded.grad_input,
)
ADDER_GRAD_WEIGHT = Operator(
    "adder_conv_grad_weight",
    _GRAD_ARRAYS,
    AdderSettings,
    _grad_weight_results,
    plan.grad_weight,
    reference.grad_weight,
    rescaled="weight",
    terms=_gradient_terms,
    sharded=sharded.grad_weight,
)
