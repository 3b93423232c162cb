"""L1 distances in NumPy. Terms have the axes (..., row of a, row of b, feature)."""

from typing import Any

import numpy as np

from cupyops._operator import NoSettings
from cupyops._ops.cdist.plan import Side
from cupyops._ops.chunks import compute_type, row_distances, sum_terms


def distances(out: np.ndarray, a: np.ndarray, b: np.ndarray, settings: NoSettings) -> None:
    row_distances(out, _with_rank(a, out.ndim), _with_rank(b, out.ndim))


def gradient(out: np.ndarray, grad_output: Any, a: np.ndarray, b: np.ndarray, side: Side) -> None:
    dtype = compute_type(out, grad_output, a, b)
    g = np.asarray(grad_output)
    if side.of_b:  # the distance is symmetric
        g, a, b = g.mT if g.ndim else g, b, a
    out, _ = _paired(out, b)
    sum_terms(dtype, out, _pull, _with_rank(g[..., None], out.ndim), *_paired(a, b))


def _pull(g: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    signs = np.sign(a - b)
    return np.multiply(signs, g, out=signs)


def _paired(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rank = max(a.ndim, b.ndim)
    return _with_rank(a, rank)[..., :, None, :], _with_rank(b, rank)[..., None, :, :]


def _with_rank(array: np.ndarray, rank: int) -> np.ndarray:
    return array[(None,) * (rank - array.ndim)]
