"""Smooth L1 and Huber as one formula.

With d = x - target, the slope's magnitude is s = outer if |d| > threshold, else inner * |d|.
A term is s * (|d| - min(|d|, threshold) / 2), and its gradient is s with the sign of d.
"""

import math
from typing import NamedTuple

from cupyops import _dtypes


class LossSettings(NamedTuple):
    threshold: float
    huber: bool
    reduction: str

    @property
    def unreduced(self) -> "LossSettings":
        return self._replace(reduction="none")


class Slopes(NamedTuple):
    threshold: float
    inner: float
    outer: float


def slopes(threshold: float, huber: bool, dtype: str) -> Slopes:
    """The constants in a compute type, where a tiny threshold is 0."""
    threshold = _dtypes.rounded(threshold, dtype)
    if huber:
        return Slopes(threshold, 1.0, threshold)
    return Slopes(threshold, 1 / threshold if threshold else 0.0, 1.0)


def reduction_factor(reduction: str, size: int) -> float:
    if reduction != "mean":
        return 1.0
    return 1 / size if size else math.nan
