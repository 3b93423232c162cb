"""NumPy work in pieces that fit the cache, which also bounds the memory of every temporary."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

ComputeType = type[np.floating]

CHUNK = 2**16  # elements; a handful of float32 temporaries fit in the L2
_TERMS = 2**17  # a sum keeps one temporary
_EXACT_BYTES = 2**15  # the differences of this many add up exactly in float32
_SHORT_ROW = 32  # below this, NumPy spends longer starting an inner loop than running it


def compute_type(*arrays: Any) -> ComputeType:
    """Given a call's results and inputs. Integers alone have a float64 result."""
    wide = any(isinstance(array, np.ndarray) and array.dtype.type is np.float64 for array in arrays)
    return np.float64 if wide else np.float32


def elementwise(dtype: ComputeType, results: Sequence[np.ndarray], arrays: Sequence[Any]) -> Iterator[Any]:
    """Matching 1-D pieces of the results and the broadcast arrays, converted to `dtype` and back."""
    arrays = [dtype(array) if isinstance(array, float) else array for array in arrays]
    access: list[Any] = [["writeonly"]] * len(results) + [["readonly"]] * len(arrays)
    with np.nditer(
        [*results, *arrays],
        ["buffered", "external_loop", "zerosize_ok"],
        access,
        [dtype] * len(access),
        casting="unsafe",
        buffersize=CHUNK,
    ) as pieces:
        yield from pieces


def cuts(shape: Sequence[int], costs: Sequence[float], size: int) -> list[list[slice]]:
    """Each axis as slices, whose product is blocks of at most `size` elements.

    The axis with the largest extent times cost is halved first.
    """
    steps = [max(extent, 1) for extent in shape]
    while math.prod(steps) > max(size, 1):
        axis = max(range(len(steps)), key=lambda axis: (steps[axis] > 1, steps[axis] * costs[axis]))
        steps[axis] = (steps[axis] + 1) // 2
    return [
        [slice(start, min(start + step, extent)) for start in range(0, extent, step)]
        for extent, step in zip(shape, steps, strict=True)
    ]


def absolute_difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    d = a - b
    return np.abs(d, out=d)


def sum_terms(
    dtype: ComputeType, out: np.ndarray, term: Callable[..., np.ndarray], *arrays: np.ndarray
) -> None:
    """Sum `term(*arrays)` over the axes along which `out` broadcasts. All have the same rank."""
    shape = np.broadcast(out, *arrays).shape
    if shape[-1] < _SHORT_ROW:
        longest = shape.index(max(shape))
        out, arrays = out.swapaxes(longest, -1), tuple(array.swapaxes(longest, -1) for array in arrays)
        shape = np.broadcast(out, *arrays).shape
    summed = tuple(axis for axis, extent in enumerate(shape) if out.shape[axis] != extent)
    # Long rows, and enough of every other axis that each piece of an array is used many times.
    slices = cuts(shape, [256] * (len(shape) - 1) + [1], _TERMS)

    def piece(array: np.ndarray, block: Sequence[slice]) -> np.ndarray:
        return array[tuple(slice(None) if n == 1 else s for n, s in zip(array.shape, block, strict=True))]

    for kept in itertools.product(*([slice(None)] if i in summed else s for i, s in enumerate(slices))):
        total = np.zeros(out[kept].shape, dtype)
        for block in itertools.product(*(s if i in summed else [kept[i]] for i, s in enumerate(slices))):
            terms = term(*(np.ascontiguousarray(piece(array, block), dtype) for array in arrays))
            total += terms if terms.shape == total.shape else terms.sum(summed, keepdims=True)
        out[kept] = total


def row_distances(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """Between the rows of two stacks of matrices that have the rank of `out`."""
    exact = a.itemsize == b.itemsize == 1 and a.shape[-1] <= _EXACT_BYTES
    dtype = np.float32 if exact else compute_type(out, a, b)
    sum_terms(dtype, out[..., None], absolute_difference, a[..., :, None, :], b[..., None, :, :])
