"""Local response normalization."""

from typing import Any

from cupyops._arguments import MAX_INDEX, choice, integer, real
from cupyops._bridges import call
from cupyops._kernels.lrn.problem import LrnSettings
from cupyops._ops.lrn.operators import LRN, LRN_GRAD

CONVENTIONS = ("torch", "onnx", "alexnet")


def lrn_settings(size: int, alpha: float, beta: float, k: float, axis: int, convention: str) -> LrnSettings:
    size, alpha = integer("size", size, 1), real("alpha", alpha, 0.0)
    before = size // 2 if choice("convention", convention, CONVENTIONS) == "torch" else (size - 1) // 2
    factor = alpha if convention == "alexnet" else alpha / size
    axis = integer("axis", axis, -MAX_INDEX)
    return LrnSettings(before, size - 1 - before, factor, real("beta", beta), real("k", k, 0.0), axis)


def lrn(
    x: Any,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    axis: int = 1,
    convention: str = "torch",
    out: Any = None,
) -> Any:
    """Local response normalization, ``x * (k + a * S) ** -beta``.

    S sums ``x**2`` over a window of channels, which is cut off at the ends of the axis.

    Parameters
    ----------
    x : array
        Of any rank.
    size : int
        The channels in a window, at least 1. It may exceed the length of the axis.
    alpha : float
        At least 0. The factor a is ``alpha / size``, or `alpha` itself under "alexnet".
    beta : float
        The exponent.
    k : float
        The offset, at least 0.
    axis : int
        The channel axis.
    convention : {"torch", "onnx", "alexnet"}
        Whose LRN to match; "alexnet" is also TensorFlow's. An even window has its extra channel
        before the centre under "torch", and after it under the others. No default depends on this.
    out : array, optional
        Receives the result, whose shape and dtype it must have. It may overlap an input.

    Returns
    -------
    array
        Like `x`.

    Examples
    --------
    >>> cupyops.lrn([[-3.0, 0.0, 3.0]], size=3, alpha=1.0, beta=1.0)
    array([[-0.75,  0.  ,  0.75]])
    """
    return call(LRN, (x,), lrn_settings(size, alpha, beta, k, axis, convention), out)


def lrn_grad(
    grad_output: Any,
    x: Any,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    axis: int = 1,
    convention: str = "torch",
    out: Any = None,
) -> Any:
    """The gradient of `lrn`, recomputed from `x`.

    With ``B = k + a * S`` and ``t = grad_output * B ** -beta``, it is ``t - 2 * a * beta * x * T``,
    where T sums ``t * x / B`` over the mirrored window.

    Parameters
    ----------
    grad_output : array or scalar
        The gradient with respect to the result of `lrn`, of that result's shape.
    x, size, alpha, beta, k, axis, convention, out
        As for `lrn`.

    Returns
    -------
    array
        Like `x`.

    Examples
    --------
    >>> cupyops.lrn_grad(1.0, [[-3.0, 0.0, 3.0]], size=3, alpha=1.0, beta=1.0)
    array([[-0.125     ,  0.14285714, -0.125     ]])
    """
    return call(LRN_GRAD, (grad_output, x), lrn_settings(size, alpha, beta, k, axis, convention), out)
