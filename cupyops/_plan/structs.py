"""The bytes of a kernel's parameters."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cupyops import _dtypes

Field = tuple[str, Sequence[Any]]  # a format of the `struct` module, and its values
Struct = dict[str, "Member"]
Member = Field | Struct | list[Struct]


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


def each(field: Callable[[Any], Field], **values: float) -> Struct:
    """Members of one type."""
    return {name: field(value) for name, value in values.items()}


def flatten(member: Member, path: str = "") -> Iterator[tuple[str, Field]]:
    """The fields in order, each with its name as C++ would reach it, such as `.groups[0].extent`."""
    if isinstance(member, tuple):
        yield path, member
    elif isinstance(member, list):
        for index, item in enumerate(member):
            yield from flatten(item, f"{path}[{index}]")
    else:
        for name, inner in member.items():
            yield from flatten(inner, f"{path}.{name}")


def pack(*members: Struct) -> bytes:
    """The bytes of a C struct that is aligned to 8. Tests compare the members' names and offsets with C++."""
    fields = [field for member in members for _, field in flatten(member)]
    layout = "".join(f"{len(values)}{code}" for code, values in fields)
    return struct.pack(f"{layout}0q", *(value for _, values in fields for value in values))
