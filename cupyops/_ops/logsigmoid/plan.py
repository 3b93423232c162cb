"""The launches of logsigmoid and its gradient."""

from cupyops._arrays import Array, Operand, compute_type
from cupyops._kernels.pointwise import pointwise
from cupyops._operator import NoSettings
from cupyops._plan.launches import Kernel, Planner, template


def _apply(planner: Planner, function: str, out: Array, *inputs: Operand) -> None:
    dtype = compute_type(*inputs)
    rough = out.itemsize == 2 and dtype == "float32"
    pointwise(planner, Kernel("logsigmoid.cu", template(function, rough)), dtype, out, (out, None), inputs)


def logsigmoid(planner: Planner, out: Array, x: Operand, settings: NoSettings) -> None:
    _apply(planner, "LogSigmoid", out, x)


def logsigmoid_grad(
    planner: Planner, out: Array, grad_output: Operand, x: Operand, settings: NoSettings
) -> None:
    _apply(planner, "LogSigmoidGradient", out, grad_output, x)
