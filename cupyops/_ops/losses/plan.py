"""The launches of the losses: one kernel gives the loss, the gradient or both."""

from typing import Any

from cupyops._arrays import PACK_BYTES, Array, Operand, compute_type, like
from cupyops._kernels.pointwise import THREADS, Sum, as_layout, pointwise, written_as
from cupyops._operator import NoSettings
from cupyops._ops.losses.formula import LossSettings, reduction_factor, slopes
from cupyops._plan.integers import ceil_div
from cupyops._plan.launches import Kernel, Planner, template
from cupyops._plan.structs import longs, pack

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


def rescale(planner: Planner, out: Array, factor: Array, x: Array, settings: NoSettings) -> None:
    """All three have one dtype."""
    with written_as(planner, out) as y:
        x = as_layout(planner, x, y)
        width = 1 if x.misalignment or y.misalignment else PACK_BYTES // x.itemsize
        blocks = min(ceil_div(x.size, THREADS * width), planner.gpu.most_blocks(THREADS) // 2)
        kernel = Kernel("rescale.cu", template("rescale", x.dtype, width))
        planner.launch(kernel, blocks, THREADS, 0, pack({"size": longs(x.size)}), y, factor, x)
