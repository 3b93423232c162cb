"""Smooth L1 and Huber losses."""

from typing import Any

from cupyops._arguments import choice, real
from cupyops._bridges import call
from cupyops._ops.losses.formula import LossSettings
from cupyops._ops.losses.operators import LOSS, LOSS_AND_GRAD, LOSS_GRAD

REDUCTIONS = ("mean", "sum", "none")


def smooth_l1_settings(beta: float, reduction: str) -> LossSettings:
    return LossSettings(real("beta", beta, 0.0), False, choice("reduction", reduction, REDUCTIONS))


def huber_settings(delta: float, reduction: str) -> LossSettings:
    delta = real("delta", delta)
    if delta <= 0:
        raise ValueError(f"delta must be positive, not {delta}")
    return LossSettings(delta, True, choice("reduction", reduction, REDUCTIONS))


def smooth_l1_loss(
    x: Any, target: Any, *, beta: float = 1.0, reduction: str = "mean", weight: Any = None, out: Any = None
) -> Any:
    """The smooth L1 loss.

    With ``d = x - target``, a term is ``0.5 * d**2 / beta`` where ``|d| < beta``, else ``|d| - 0.5 * beta``.

    Parameters
    ----------
    x : array
        The predictions.
    target : array or scalar
        Broadcasts to the shape of `x`. `x` itself never broadcasts.
    beta : float
        The threshold, at least 0; 0 gives the L1 loss.
    reduction : {"mean", "sum", "none"}
        The mean divides by ``x.size``, whatever the weights, and is NaN for an empty `x`.
    weight : array or scalar, optional
        Multiplies each term, and broadcasts like `target`. Where it is 0, the term and its gradient
        are 0, even for a NaN target. It gets no gradient.
    out : array, optional
        Receives the result, whose shape and dtype it must have. It may overlap an input.

    Returns
    -------
    array
        The terms, or their mean or sum as a 0-d array, which is float32 for 16-bit input.

    Examples
    --------
    >>> cupyops.smooth_l1_loss([0.25, 2.0], 0.0, beta=0.5, reduction="none")
    array([0.0625, 1.75  ])
    >>> cupyops.smooth_l1_loss([0.0, 0.0], [0.5, np.nan], weight=[1, 0], reduction="sum")
    array(0.125)
    """
    return call(LOSS, (x, target, weight), smooth_l1_settings(beta, reduction), out)


def smooth_l1_loss_grad(
    grad_output: Any,
    x: Any,
    target: Any,
    *,
    beta: float = 1.0,
    reduction: str = "mean",
    weight: Any = None,
    out: Any = None,
) -> Any:
    """The gradient of `smooth_l1_loss` with respect to `x`.

    It is ``grad_output * weight * clip((x - target) / beta, -1, 1)``, divided by ``x.size`` for the mean.
    At ``beta=0`` the clip is ``sign(x - target)``.

    Parameters
    ----------
    grad_output : array or scalar
        The gradient with respect to the loss, of the loss's shape. It is applied before rounding, so a
        large one keeps a float16 gradient from underflowing.
    x, target, beta, reduction, weight, out
        As for `smooth_l1_loss`.

    Returns
    -------
    array
        Like `x`.

    Examples
    --------
    >>> cupyops.smooth_l1_loss_grad(1.0, [0.25, 2.0], 0.0, beta=0.5)
    array([0.25, 0.5 ])
    """
    return call(LOSS_GRAD, (grad_output, x, target, weight), smooth_l1_settings(beta, reduction), out)


def smooth_l1_loss_and_grad(
    x: Any,
    target: Any,
    *,
    beta: float = 1.0,
    reduction: str = "mean",
    weight: Any = None,
    grad_output: Any = 1.0,
) -> tuple[Any, Any]:
    """`smooth_l1_loss` and `smooth_l1_loss_grad` together, reading the inputs once.

    Parameters
    ----------
    x, target, beta, reduction, weight
        As for `smooth_l1_loss`.
    grad_output : array or scalar
        Scales the gradient, and not the loss.

    Returns
    -------
    loss, grad : array

    Examples
    --------
    >>> cupyops.smooth_l1_loss_and_grad([0.25, 2.0], 0.0, beta=0.5, reduction="sum")
    (array(1.8125), array([0.5, 1. ]))
    """
    return call(LOSS_AND_GRAD, (grad_output, x, target, weight), smooth_l1_settings(beta, reduction))


def huber_loss(
    x: Any, target: Any, *, delta: float = 1.0, reduction: str = "mean", weight: Any = None, out: Any = None
) -> Any:
    """The Huber loss, which is `delta` times `smooth_l1_loss` at ``beta=delta``.

    With ``d = x - target``, a term is ``0.5 * d**2`` where ``|d| < delta``, else
    ``delta * (|d| - 0.5 * delta)``.

    Parameters
    ----------
    delta : float
        The threshold, above 0.
    x, target, reduction, weight, out
        As for `smooth_l1_loss`.

    Returns
    -------
    array
        As for `smooth_l1_loss`.

    Examples
    --------
    >>> cupyops.huber_loss([0.25, 2.0], 0.0, delta=0.5, reduction="none")
    array([0.03125, 0.875  ])
    """
    return call(LOSS, (x, target, weight), huber_settings(delta, reduction), out)


def huber_loss_grad(
    grad_output: Any,
    x: Any,
    target: Any,
    *,
    delta: float = 1.0,
    reduction: str = "mean",
    weight: Any = None,
    out: Any = None,
) -> Any:
    """The gradient of `huber_loss` with respect to `x`.

    It is ``grad_output * weight * clip(x - target, -delta, delta)``, divided by ``x.size`` for the mean.

    Parameters
    ----------
    delta : float
        The threshold, above 0.
    grad_output, x, target, reduction, weight, out
        As for `smooth_l1_loss_grad`.

    Returns
    -------
    array
        Like `x`.

    Examples
    --------
    >>> cupyops.huber_loss_grad(1.0, [0.25, 2.0], 0.0, delta=0.5, reduction="sum")
    array([0.25, 0.5 ])
    """
    return call(LOSS_GRAD, (grad_output, x, target, weight), huber_settings(delta, reduction), out)


def huber_loss_and_grad(
    x: Any,
    target: Any,
    *,
    delta: float = 1.0,
    reduction: str = "mean",
    weight: Any = None,
    grad_output: Any = 1.0,
) -> tuple[Any, Any]:
    """`huber_loss` and `huber_loss_grad` together, reading the inputs once.

    Parameters
    ----------
    delta : float
        The threshold, above 0.
    x, target, reduction, weight, grad_output
        As for `smooth_l1_loss_and_grad`.

    Returns
    -------
    loss, grad : array

    Examples
    --------
    >>> cupyops.huber_loss_and_grad([0.25, 2.0], 0.0, delta=0.5, reduction="sum")
    (array(0.90625), array([0.25, 0.5 ]))
    """
    return call(LOSS_AND_GRAD, (grad_output, x, target, weight), huber_settings(delta, reduction))
