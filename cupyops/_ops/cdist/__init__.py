"""L1 distances between the rows of two matrices."""

from typing import Any

from cupyops._bridges import call
from cupyops._ops.cdist.operators import CDIST, CDIST_GRAD


def l1_cdist(a: Any, b: Any, *, out: Any = None) -> Any:
    return call(CDIST, (a, b), (), out)


def l1_cdist_grad(grad_output: Any, a: Any, b: Any) -> tuple[Any, Any]:
    return call(CDIST_GRAD, (grad_output, a, b), (False,)), call(CDIST_GRAD, (grad_output, a, b), (True,))
