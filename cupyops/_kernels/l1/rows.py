"""Which arithmetic compares the rows of two arrays, for distances and search."""

from typing import NamedTuple

from cupyops._arrays import Array
from cupyops._kernels.l1.formulas import BYTE_DISTANCE, DISTANCE, SIGNED_BYTE_DISTANCE, Formula

WORD_BYTES = 4
MOST_BYTES = 2**23  # in a row: its sum then fits 32 bits, and comes before float32's NaN as a key


class Compared(NamedTuple):
    formula: Formula
    dtype: str  # to compute in
    a: Array  # as the kernels read it
    b: Array


def compared(a: Array, b: Array, result_dtype: str) -> Compared:
    """Bytes and booleans are summed as integers: four at a time if both arrays' rows are aligned words."""
    kinds = {a.dtype, b.dtype} - {"bool"}
    if kinds not in (set(), {"uint8"}, {"int8"}) or a.shape[-1] > MOST_BYTES:
        return Compared(DISTANCE, result_dtype, a, b)
    formula = SIGNED_BYTE_DISTANCE if "int8" in kinds else BYTE_DISTANCE
    if _is_words(a) and _is_words(b):
        return Compared(formula, "uint32", _as_words(a), _as_words(b))
    # Unsigned, so that the other three bytes of a register are 0.
    return Compared(formula, "uint32", a._replace(dtype="uint8"), b._replace(dtype="uint8"))


def _is_words(array: Array) -> bool:
    *outer, inner = array.broadcast_to(array.shape).strides
    return inner == 1 and not any(n % WORD_BYTES for n in (*outer, array.shape[-1], array.misalignment))


def _as_words(array: Array) -> Array:
    return array._replace(
        shape=(*array.shape[:-1], array.shape[-1] // WORD_BYTES),
        strides=(*(stride // WORD_BYTES for stride in array.strides[:-1]), 1),
        dtype="uint32",
    )
