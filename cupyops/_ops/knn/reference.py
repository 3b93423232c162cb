"""The search and its gradient in NumPy."""

import numpy as np

from cupyops._ops.chunks import CHUNK, compute_type, row_distances
from cupyops._ops.knn.plan import Search, Side

_PAIRS = 2**19  # whose distances are held at a time
_QUERIES = 64  # that share each piece of the data, if k leaves room


def search(
    distances: np.ndarray, indices: np.ndarray, queries: np.ndarray, data: np.ndarray, settings: Search
) -> None:
    k, rows = settings.k, len(data)
    chunk = min(rows, max(k, _PAIRS // min(len(queries), _QUERIES)))
    batch = max(_PAIRS // chunk, 1)
    for first in range(0, len(queries), batch):
        part = queries[first : first + batch]
        best, kept = np.empty((len(part), 0), distances.dtype), np.empty((len(part), 0), indices.dtype)
        for start in range(0, rows, chunk):
            fresh = np.empty((len(part), min(chunk, rows - start)), distances.dtype)
            row_distances(fresh, part, data[start : start + chunk])
            best = np.hstack([best, fresh])
            places = _least(best, k)
            best = np.take_along_axis(best, places, 1)
            earlier = np.take_along_axis(kept, places.clip(max=k - 1), 1) if start else places
            kept = np.where(places < k, earlier, places + max(start - k, 0))
        order = np.argsort(best, stable=True)
        distances[first : first + batch] = np.take_along_axis(best, order, 1)
        indices[first : first + batch] = np.take_along_axis(kept, order, 1)


def _least(distances: np.ndarray, k: int) -> np.ndarray:
    """The columns of each row's k least, in ascending order. Ties go to the earlier, and NaN comes last."""
    bits = f"u{distances.itemsize}"
    keys = np.minimum(distances.view(bits), np.array(np.nan, distances.dtype).view(bits))
    last = np.partition(keys, k - 1)[:, k - 1, None]
    wanted = keys <= last
    if np.count_nonzero(wanted) > k * len(keys):
        below, ties = keys < last, keys == last
        wanted = below | ties & (ties.cumsum(1, np.int32) <= k - below.sum(1, keepdims=True))
    return np.flatnonzero(wanted).reshape(-1, k) % keys.shape[1]


def gradient(
    out: np.ndarray, g: np.ndarray, indices: np.ndarray, queries: np.ndarray, data: np.ndarray, side: Side
) -> None:
    dtype, step = compute_type(out, g, queries, data), max(CHUNK // out.shape[1], 1)
    total = out if out.dtype == dtype else np.empty(out.shape, dtype)
    total[...] = 0
    for first in range(0, indices.size, step):
        query, rank = np.divmod(np.arange(first, min(first + step, indices.size)), indices.shape[1])
        row = indices[query, rank]
        pulls = np.sign(queries[query].astype(dtype) - data[row].astype(dtype))
        pulls *= g[query, rank, None].astype(dtype)
        if side.of_data:
            np.subtract.at(total, row, pulls)
        else:
            np.add.at(total, query, pulls)
    out[...] = total
