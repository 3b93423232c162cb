"""Smooth L1 and Huber losses."""

from typing import Any

from cupyops._arguments import choice, real
from cupyops._bridges import call
from cupyops._operator import Settings
from cupyops._ops.losses.operators import LOSS, LOSS_AND_GRAD, LOSS_GRAD

REDUCTIONS = ("mean", "sum", "none")


def smooth_l1_settings(beta: float, reduction: str) -> Settings:
    """(threshold, whether the loss is Huber's, reduction)."""
    return real("beta", beta, 0.0), False, choice("reduction", reduction, REDUCTIONS)


def huber_settings(delta: float, reduction: str) -> Settings:
    delta = real("delta", delta)
    if delta <= 0:
        raise ValueError(f"delta must be positive, not {delta}")
    return delta, True, choice("reduction", reduction, REDUCTIONS)


def smooth_l1_loss(
    x: Any, target: Any, *, beta: float = 1.0, reduction: str = "mean", weight: Any = None, out: Any = None
) -> Any:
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
    return call(LOSS_AND_GRAD, (grad_output, x, target, weight), smooth_l1_settings(beta, reduction))


def huber_loss(
    x: Any, target: Any, *, delta: float = 1.0, reduction: str = "mean", weight: Any = None, out: Any = None
) -> Any:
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
    return call(LOSS_AND_GRAD, (grad_output, x, target, weight), huber_settings(delta, reduction))
