"""NumPy work in pieces that fit the cache, which also bounds the memory of every temporary."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

ComputeType = type[np.floating]

CHUNK = 2**16  # elements; a handful of float32 temporaries fit in the L2
_TERMS = 2**18  # a sum keeps one temporary
_FEW_TERMS = 2**12  # not worth arranging
_STAGED = 2**18  # elements of one array that are converted and transposed at a time
_ROW_START = 12  # starting one of NumPy's inner loops takes as long as transposing this many elements
_LONG_ROW = 192  # from here, a row is quicker read in place than joined to others in NumPy's buffer
_PAIRWISE_ROW = 2**12  # a longer row needs the accuracy of a pairwise sum
_FEW_FEATURES = 48  # too few for an inner loop
_EXACT_BYTES = 2**15  # the differences of this many add up exactly in float32


def compute_type(*arrays: Any) -> ComputeType:
    """Given a call's results and inputs. Integers alone have a float64 result."""
    wide = any(isinstance(array, np.ndarray) and array.dtype.type is np.float64 for array in arrays)
    return np.float64 if wide else np.float32


def elementwise(dtype: ComputeType, results: Sequence[np.ndarray], arrays: Sequence[Any]) -> Iterator[Any]:
    """Matching 1-D pieces of the results and the broadcast arrays, converted to `dtype` and back."""
    arrays = [dtype(array) if isinstance(array, float) else array for array in arrays]
    access: list[Any] = [["writeonly"]] * len(results) + [["readonly"]] * len(arrays)
    halves = [position for position, result in enumerate(results) if result.dtype.type is np.float16]
    with np.nditer(
        [*results, *arrays],
        ["buffered", "external_loop", "zerosize_ok"],
        access,
        [dtype] * len(access),
        casting="unsafe",
        buffersize=CHUNK,
    ) as iterator:
        for pieces in iterator:
            yield pieces
            for position in halves:
                _round_subnormal_halves(pieces[position])


def _round_subnormal_halves(values: np.ndarray) -> None:
    """NumPy's cast to float16 signals each inexact subnormal, which takes 40 times as long as the cast."""
    subnormal = np.abs(values) < 2.0**-14
    if np.count_nonzero(subnormal) * 64 > values.size:
        np.copyto(values, np.rint(values * 2.0**24) * 2.0**-24, where=subnormal)


def cuts(shape: Sequence[int], costs: Sequence[float], size: int) -> list[list[slice]]:
    """Each axis as slices, whose product is blocks of at most `size` elements.

    The axis with the largest extent times cost is halved first.
    """
    return _cuts(shape, costs, lambda steps: math.prod(steps) <= size)


def _cuts(
    shape: Sequence[int], costs: Sequence[float], fits: Callable[[list[int]], bool]
) -> list[list[slice]]:
    steps = [max(extent, 1) for extent in shape]
    while not fits(steps) and math.prod(steps) > 1:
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
    """Sum `term(*arrays)` over the axes along which `out` broadcasts.

    All have the same rank, and `out` may be one of the arrays.
    """
    shape = np.broadcast(out, *arrays).shape
    if math.prod(shape) <= _FEW_TERMS:
        out[...] = _summed(term(*(np.asarray(array, dtype) for array in arrays)), out.shape)
        return
    row = _row_axis(shape, out, *arrays)
    order = (*range(row), *range(row + 1, len(shape)), row)
    out, *operands = (array.transpose(order) for array in (out, *arrays))
    shape = tuple(shape[axis] for axis in order)
    # Long rows, and enough of every other axis that each piece of an array is used many times.
    costs = [256] * (len(shape) - 1) + [1]

    def fits(steps: list[int]) -> bool:
        return all(math.prod(map(min, steps, array.shape)) <= _STAGED for array in (out, *operands))

    slices = _cuts(shape, costs, fits)  # large blocks, each arranged once for all the small ones in it
    for kept in itertools.product(
        *(s if n > 1 else [slice(None)] for s, n in zip(slices, out.shape, strict=True))
    ):
        total = np.zeros(out[kept].shape, dtype)
        within = [[k] if n > 1 else s for s, k, n in zip(slices, kept, out.shape, strict=True)]
        for pieces in zip(*(_pieces(array, within) for array in operands), strict=True):
            _add_terms(total, term, [np.ascontiguousarray(piece, dtype) for piece in pieces], costs)
        out[kept] = total


def _row_axis(shape: Sequence[int], *arrays: np.ndarray) -> int:
    """The axis for NumPy's inner loops: a long one, along which most of the data already lies."""

    def cost(axis: int) -> float:
        across = (a for a in arrays if a.shape[axis] > 1 and abs(a.strides[axis]) > a.itemsize)
        return _ROW_START * math.prod(shape) / shape[axis] + sum(array.size for array in across)

    return min(range(len(shape)), key=cost)


def _pieces(array: np.ndarray, slices: Sequence[Sequence[slice]]) -> Iterator[np.ndarray]:
    """The part of a broadcast array in each block."""
    own = (s if n > 1 else [slice(None)] * len(s) for s, n in zip(slices, array.shape, strict=True))
    return map(array.__getitem__, itertools.product(*own))


def _add_terms(
    total: np.ndarray, term: Callable[..., np.ndarray], arrays: Sequence[np.ndarray], costs: Sequence[float]
) -> None:
    slices = cuts(np.broadcast(total, *arrays).shape, costs, _TERMS)
    with _inner_loops(slices[-1][0].stop):
        for part, *pieces in zip(*(_pieces(array, slices) for array in (total, *arrays)), strict=True):
            # Held until the next are made, or malloc would hand their pages back and fault them in again.
            terms = term(*pieces)
            part += _summed(terms, part.shape)


@contextlib.contextmanager
def _inner_loops(length: int) -> Iterator[None]:
    with np.errstate():  # restores the buffer's size
        if length >= _LONG_ROW:
            np.setbufsize(_LONG_ROW)
        yield


def _summed(terms: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if terms.shape == shape:
        return terms
    summed = tuple(axis for axis, extent in enumerate(shape) if terms.shape[axis] != extent)
    if terms.shape[-1] > _PAIRWISE_ROW and shape[-1] == 1:
        return terms.sum(summed, keepdims=True)
    axes = range(terms.ndim)  # einsum is several times as fast as sum on short rows
    return np.einsum(terms, axes, [axis for axis in axes if axis not in summed]).reshape(shape)


def row_distances(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """Between the rows of two stacks of matrices that have the rank of `out`."""
    exact = a.itemsize == b.itemsize == 1 and a.shape[-1] <= _EXACT_BYTES
    dtype = np.float32 if exact else compute_type(out, a, b)
    if out.ndim > 2 or not a.size:
        sum_terms(dtype, out[..., None], absolute_difference, a[..., :, None, :], b[..., None, :, :])
    elif len(a) > len(b):
        _matrix_distances(dtype, out.T, b, a)
    else:
        _matrix_distances(dtype, out, a, b)


def _matrix_distances(dtype: ComputeType, out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """The order of each sum depends on its length alone, so equal rows tie however a search cuts its data."""
    features = a.shape[1]
    across = features < _FEW_FEATURES  # the inner loops run across the rows of b
    step = min(features, _PAIRWISE_ROW)
    rows, columns = cuts(out.shape, (64 if across else 1, 1), _TERMS // step)
    with _inner_loops(columns[0].stop if across else step):
        for i, j in itertools.product(rows, columns):
            total: Any = 0
            for first in range(0, features, step):
                x, y = a[i, None, first : first + step], b[None, j, first : first + step]
                if across:
                    x, y = x.transpose(2, 0, 1), y.transpose(2, 0, 1)
                terms = absolute_difference(np.ascontiguousarray(x, dtype), np.ascontiguousarray(y, dtype))
                total += _folded(terms) if across else np.einsum("ijk->ij", terms)
            out[i, j] = total


def _folded(terms: np.ndarray) -> np.ndarray:
    """The sum along axis 0, by halves and in place."""
    while (count := len(terms)) > 1:
        terms[: count // 2] += terms[-(count // 2) :]
        terms = terms[: (count + 1) // 2]
    return terms[0]
