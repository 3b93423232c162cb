"""Local response normalization in NumPy. The formulas see the channels along axis 0."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from cupyops._kernels.lrn.problem import LrnSettings
from cupyops._ops.chunks import CHUNK, compute_type, cuts, elementwise


def lrn(out: np.ndarray, x: np.ndarray, settings: LrnSettings) -> None:
    before, after, factor, beta, k, _ = settings

    def formula(x: np.ndarray) -> np.ndarray:
        return x * _scale(k + window_sums(np, factor * x * x, before, after), beta)

    _apply(formula, settings, max(before, after), out, x)


def lrn_grad(
    out: np.ndarray,
    grad_output: Any,
    x: np.ndarray,
    settings: LrnSettings,
) -> None:
    before, after, factor, beta, k, _ = settings

    def formula(g: np.ndarray, x: np.ndarray) -> np.ndarray:
        base = k + window_sums(np, factor * x * x, before, after)
        direct = g * _scale(base, beta)
        # A channel lies in the windows of those in its mirrored window.
        return direct - 2 * factor * beta * window_sums(np, direct * (x / base), after, before) * x

    _apply(formula, settings, before + after, out, grad_output, x)


def _scale(base: np.ndarray, beta: float) -> np.ndarray:
    if beta == 0.75:  # nearly every network's; two roots are several times as fast as a power
        root = np.sqrt(base)
        return 1 / (root * np.sqrt(root))
    return base**-beta


def window_sums(xp: Any, values: Any, before: int, after: int) -> Any:
    """Along axis 0, with NumPy, PyTorch or JAX as `xp`.

    Each window is a sum of runs of 1, 2, 4, ... channels, so nothing is ever subtracted.
    """
    channels = values.shape[0]
    before, after = (int(min(side, max(channels - 1, 0))) for side in (before, after))
    size = before + 1 + after
    zeros = xp.zeros_like(values[: max(before, after)])
    runs, total = xp.concatenate([zeros[:before], values, zeros[:after]]), None
    for length in (2**bit for bit in range(size.bit_length())):
        if length > 1:
            runs = runs[: -length // 2] + runs[length // 2 :]
        if size & length:
            part = runs[size % length :][:channels]
            total = part if total is None else total + part
    return total


def _apply(
    formula: Callable[..., np.ndarray], settings: LrnSettings, halo: int, out: np.ndarray, *arrays: Any
) -> None:
    """Evaluate a formula block by block, each with the `halo` channels on both sides that it depends on."""
    dtype, axis = compute_type(out, *arrays), settings.axis
    if (scale := settings.constant_scale(dtype.__name__)) is not None:
        for result, values in elementwise(dtype, [out], arrays[:1]):
            np.multiply(values, dtype(scale), out=result)
        return
    inputs = [(a if np.ndim(a) else np.broadcast_to(a, out.shape)).swapaxes(0, axis) for a in arrays]
    out = out.swapaxes(0, axis)
    halo = min(halo, len(out))
    costs = [1 / (8 * halo + 1), *(abs(stride) / out.itemsize for stride in out.strides[1:])]
    for channels, *rest in itertools.product(*cuts(out.shape, costs, max(CHUNK, 2 * halo))):
        first = max(channels.start - halo, 0)
        block = (slice(first, channels.stop + halo), *rest)
        values = formula(*(np.ascontiguousarray(array[block], dtype) for array in inputs))
        out[channels, *rest] = values[channels.start - first : channels.stop - first]
