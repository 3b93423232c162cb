"""Smooth L1 and Huber losses in NumPy."""

from typing import Any

import numpy as np

from cupyops._operator import NoSettings
from cupyops._ops.chunks import compute_type, elementwise
from cupyops._ops.losses.formula import LossSettings, reduction_factor, slopes


def loss(out: np.ndarray, *arguments: Any) -> None:
    loss_and_grad(out, None, None, *arguments)


def loss_grad(out: np.ndarray, *arguments: Any) -> None:
    loss_and_grad(None, out, *arguments)


def loss_and_grad(
    loss: np.ndarray | None,
    grad: np.ndarray | None,
    grad_output: Any,
    x: Any,
    target: Any,
    weight: Any,
    settings: LossSettings,
) -> None:
    """Fill whichever of `loss` and `grad` is not None."""
    reduction = settings.reduction
    dtype = compute_type(loss, grad, grad_output, x, target, weight)
    threshold = slopes(settings.threshold, settings.huber, dtype.__name__).threshold
    factor = reduction_factor(reduction, np.size(x))
    if reduction != "none" and grad is not None:
        grad_output = float(grad_output) * factor

    results = _present(terms=loss if reduction == "none" else None, grad=grad)
    arrays = _present(g=grad_output, x=x, target=target, weight=weight)
    sums = []
    for pieces in elementwise(dtype, list(results.values()), list(arrays.values())):
        piece = dict(zip((*results, *arrays), pieces, strict=True))
        spare = piece["grad"] if loss is None and threshold else None  # a gradient alone needs no temporary
        d = np.subtract(piece["x"], piece["target"], out=spare)
        clipped = d.clip(-threshold, threshold, out=spare)
        if settings.huber or threshold == 1:
            slope = clipped
        elif threshold:
            slope = clipped / threshold
        else:
            slope = np.sign(d)
        if grad is not None:
            _weigh(np.multiply(slope, piece["g"], out=piece["grad"]), piece.get("weight"))
        if loss is not None:
            d -= 0.5 * clipped
            terms = np.multiply(slope, d, out=piece.get("terms", d))
            _weigh(terms, piece.get("weight"))
            if reduction != "none":
                sums.append(terms.sum())
    if loss is not None and reduction != "none":
        loss[...] = np.array(sums, np.float64).sum() * factor


def _present(**arrays: Any) -> dict[str, Any]:
    return {name: array for name, array in arrays.items() if array is not None}


def _weigh(values: np.ndarray, weight: np.ndarray | None) -> None:
    """Multiply in place; a zero weight gives zero, even for a NaN."""
    if weight is not None:
        values *= weight
        if np.isnan(values).any():  # masking is slow, and seldom changes anything
            values[weight == 0] = 0


def rescale(out: np.ndarray, factor: np.ndarray, x: np.ndarray, settings: NoSettings) -> None:
    np.multiply(x, factor, out=out)
