"""What the rules for derivatives and for shards share. A tangent of None stands for zeros."""

from typing import Any

from cupyops import _dtypes
from cupyops._operator import Framework, Operator


def widened(framework: Framework, array: Any, *others: Any) -> Any:
    """An array in the type in which it computes beside the others; a scalar as it is."""
    if not hasattr(array, "shape"):
        return array
    dtypes = [framework.dtype(other) for other in (array, *others) if hasattr(other, "shape")]
    return framework.cast(array, _dtypes.widen(_dtypes.promote(*dtypes)))


def total(a: Any, b: Any) -> Any:
    if a is None or b is None:
        return b if a is None else a
    return a + b


def tangent_of_gradient(
    framework: Framework, operator: Operator, of_g: Any, of_x: Any, g: Any, x: Any, *rest: Any
) -> Any:
    """For an operator that takes `grad_output`, `x`, any further arrays and settings.

    It is linear in `grad_output`. Its Jacobian by `x` is a Hessian, and so symmetric: reverse mode serves.
    """
    assert operator.gradient is not None
    *others, settings = rest
    x, by_g, by_x = widened(framework, x, g, *others), None, None
    if of_g is not None:
        by_g = framework.call(operator, (of_g, x, *others), settings)
    if of_x is not None:
        wanted = [name == "x" for name in operator.arrays]
        by_x = operator.gradient(framework, wanted, of_x, g, x, *others, settings)[1]
    return total(by_g, by_x)
