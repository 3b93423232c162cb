"""logsigmoid in NumPy."""

from typing import Any

import numpy as np

from cupyops._operator import NoSettings
from cupyops._ops.chunks import compute_type, elementwise


def logsigmoid(out: np.ndarray, x: Any, settings: NoSettings) -> None:
    for y, v in elementwise(compute_type(out, x), [out], [x]):
        np.subtract(np.minimum(v, -0.0), np.log1p(np.exp(-np.abs(v))), out=y)  # -0 is the limit at infinity


def logsigmoid_grad(out: np.ndarray, grad_output: Any, x: Any, settings: NoSettings) -> None:
    for y, g, v in elementwise(compute_type(out, grad_output, x), [out], [grad_output, x]):
        np.divide(g, 1 + np.exp(v), out=y)
