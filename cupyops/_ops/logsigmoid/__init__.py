"""The logarithm of the sigmoid."""

from typing import Any

from cupyops._bridges import call
from cupyops._ops.logsigmoid.operators import LOGSIGMOID, LOGSIGMOID_GRAD


def logsigmoid(x: Any, *, out: Any = None) -> Any:
    return call(LOGSIGMOID, (x,), (), out)


def logsigmoid_grad(grad_output: Any, x: Any, *, out: Any = None) -> Any:
    return call(LOGSIGMOID_GRAD, (grad_output, x), (), out)
