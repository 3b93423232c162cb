"""The launches of the losses: one kernel gives the loss, the gradient or both."""

from typing import Any

from cupyops._arrays import Array, Operand, compute_type, like
from cupyops._kernels.pointwise import Sum, pointwise
from cupyops._ops.losses.formula import LossSettings, reduction_factor, slopes
from cupyops._plan.launches import Kernel, Planner

_SMOOTH_L1 = Kernel("smooth_l1.cu", "SmoothL1")


def loss_and_grad(
    planner: Planner,
    loss: Array | None,
    grad: Array | None,
    grad_output: Operand,
    x: Operand,
    target: Operand,
    weight: Operand,
    settings: LossSettings,
) -> None:
    reduction = settings.reduction
    dtype = compute_type(loss, grad_output, x, target, weight)  # the loss of integers is float64
    space = grad or (loss if loss and reduction == "none" else like(x, dtype))
    factor = reduction_factor(reduction, space.size)
    first = Sum(loss, factor) if loss and reduction != "none" else loss
    inputs = [grad_output, x, target, 1.0 if weight is None else weight]
    pointwise(
        planner,
        _SMOOTH_L1,
        dtype,
        space,
        (first, grad),
        inputs,
        [*slopes(settings.threshold, settings.huber, dtype), factor],
    )


def loss(planner: Planner, out: Array, *arguments: Any) -> None:
    loss_and_grad(planner, out, None, 1.0, *arguments)


def loss_grad(planner: Planner, out: Array, *arguments: Any) -> None:
    loss_and_grad(planner, None, out, *arguments)
