"""Exact nearest neighbours by L1 distance."""

from typing import Any

from cupyops._arguments import integer
from cupyops._bridges import call
from cupyops._ops.knn.operators import KNN
from cupyops._ops.knn.plan import Search


def l1_knn(queries: Any, data: Any, k: int) -> tuple[Any, Any]:
    """The `k` rows of `data` that are nearest to each query, by ``sum |queries[p] - data[r]|``.

    The result is the start of a stable sort of each query's distances: ties go to the lower index, and NaN
    comes last. The matrix of all the distances is never held.

    Parameters
    ----------
    queries, data : array
        Of shapes (P, K) and (R, K). Bytes and booleans are summed exactly.
    k : int
        From 1 to R.

    Returns
    -------
    distances : array
        Of shape (P, k), ascending along each row, with the dtype of `l1_cdist`.
    indices : array
        Of shape (P, k): the rows of `data`, as int64, or JAX's default integer.

    Examples
    --------
    >>> distances, indices = cupyops.l1_knn([[0.0, 0.0]], [[3.0, 1.0], [0.0, 2.0], [1.0, 1.0]], 2)
    >>> distances
    array([[2., 2.]])
    >>> indices
    array([[1, 2]])
    """
    return call(KNN, (queries, data), Search(integer("k", k, 1)))
