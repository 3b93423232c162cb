"""Local response normalization."""

from typing import Any

from cupyops._arguments import MAX_INDEX, choice, integer, real
from cupyops._bridges import call
from cupyops._operator import Settings
from cupyops._ops.lrn.operators import LRN, LRN_GRAD

CONVENTIONS = ("torch", "onnx", "alexnet")


def lrn_settings(size: int, alpha: float, beta: float, k: float, axis: int, convention: str) -> Settings:
    """(channels before, channels after, the factor on the sum, beta, k, axis)."""
    size, alpha = integer("size", size, 1), real("alpha", alpha, 0.0)
    before = size // 2 if choice("convention", convention, CONVENTIONS) == "torch" else (size - 1) // 2
    factor = alpha if convention == "alexnet" else alpha / size
    axis = integer("axis", axis, -MAX_INDEX)
    return before, size - 1 - before, factor, real("beta", beta), real("k", k, 0.0), axis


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
    return call(LRN_GRAD, (grad_output, x), lrn_settings(size, alpha, beta, k, axis, convention), out)
