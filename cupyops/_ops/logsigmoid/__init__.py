"""The logarithm of the sigmoid."""

from typing import Any

from cupyops._bridges import call
from cupyops._operator import NO_SETTINGS
from cupyops._ops.logsigmoid.operators import LOGSIGMOID, LOGSIGMOID_GRAD


def logsigmoid(x: Any, *, out: Any = None) -> Any:
    """The logarithm of the sigmoid, ``min(x, 0) - log1p(exp(-|x|))``, accurate in both tails.

    Parameters
    ----------
    x : array
        Of any shape.
    out : array, optional
        Receives the result, whose shape and dtype it must have. It may overlap an input.

    Returns
    -------
    array
        Like `x`.

    Examples
    --------
    >>> cupyops.logsigmoid([-300.0, 0.0, 40.0])
    array([-3.00000000e+02, -6.93147181e-01, -4.24835426e-18])
    """
    return call(LOGSIGMOID, (x,), NO_SETTINGS, out)


def logsigmoid_grad(grad_output: Any, x: Any, *, out: Any = None) -> Any:
    """The gradient of `logsigmoid`, ``grad_output * sigmoid(-x)``.

    Parameters
    ----------
    grad_output : array or scalar
        The gradient with respect to the result of `logsigmoid`, of that result's shape.
    x, out
        As for `logsigmoid`.

    Returns
    -------
    array
        Like `x`.

    Examples
    --------
    >>> cupyops.logsigmoid_grad(2.0, [-300.0, 0.0])
    array([2., 1.])
    """
    return call(LOGSIGMOID_GRAD, (grad_output, x), NO_SETTINGS, out)
