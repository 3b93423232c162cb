"""The bytes of a kernel's parameters."""

import struct
from collections.abc import Sequence
from typing import Any

from cupyops import _dtypes

# A struct is written as a list of fields, each a format of the `struct` module and its values.
Field = tuple[str, Sequence[Any]]


def ints(*values: int, wide: bool = False) -> Field:
    return "q" if wide else "i", values


def longs(*values: int) -> Field:
    return "q", values


def reals(dtype: str, *values: float) -> Field:
    return "d" if dtype == "float64" else "f", [_dtypes.rounded(value, dtype) for value in values]


def divisors(*values: int, wide: bool = False) -> Field:
    """`Divisor` of cuda/common/indexing.cuh: the value, and the multiplier and shift that divide by it."""
    words: list[int] = []
    for value in values:
        value = max(value, 1)  # nothing is divided by the extent of an empty axis
        shift = (value - 1).bit_length()
        words += value, (((1 << shift) - value) << (64 if wide else 32)) // value + 1, shift
    return "Q" if wide else "I", words


def pack(*fields: Field) -> bytes:
    """The bytes of a C struct that is aligned to 8."""
    layout = "".join(f"{len(values)}{code}" for code, values in fields)
    return struct.pack(f"{layout}0q", *(value for _, values in fields for value in values))
