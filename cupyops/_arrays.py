"""Descriptions of arrays: all that checks and plans know of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cupyops import _dtypes

Shape = tuple[int, ...]
PACK_BYTES = 16  # the widest load; pointers are told apart by their remainder


class Array(NamedTuple):
    shape: Shape
    strides: Shape  # in elements
    dtype: str
    misalignment: int = 0  # the address modulo PACK_BYTES
    buffer: int = -1  # in a plan, which of the call's pointers this is

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return _dtypes.ITEMSIZE[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest. Those that take no room in memory stay where they are."""
        real = [axis for axis in range(self.ndim) if self.shape[axis] > 1 and self.strides[axis] != 0]
        ranked = iter(sorted(real, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(ranked) if axis in real else axis for axis in range(self.ndim))

    @property
    def span(self) -> tuple[int, int]:
        """The offsets, in elements, of the lowest element and of the end of the highest."""
        if self.size == 0:
            return 0, 0
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + 1

    def has_layout_of(self, other: "Array") -> bool:
        pairs = zip(self.shape, self.strides, other.strides, strict=False)
        return self.shape == other.shape and all(extent == 1 or a == b for extent, a, b in pairs)

    def may_overlap_itself(self) -> bool:
        covered = 1
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and stride < covered:
                return self.size > 0
            covered += (extent - 1) * stride
        return False

    def broadcast_to(self, shape: Shape) -> "Array":
        own = (stride if extent > 1 else 0 for extent, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - self.ndim) + tuple(own))


# An array argument is an array, a scalar, or absent.
Operand = Array | float | None


def dense(shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> Array:
    """An array with no gaps, row-major unless `order` lists its axes from slowest to fastest."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = stride
        stride = stride * (shape[axis] or 1)
    return Array(tuple(shape), tuple(strides), dtype)


def like(operand: Operand, dtype: str) -> Array:
    """A dense array with an operand's shape and memory order."""
    return dense(operand.shape, dtype, operand.order) if isinstance(operand, Array) else dense((), dtype)


def shape_of(operand: Operand) -> Shape:
    return operand.shape if isinstance(operand, Array) else ()


def result_type(*operands: Operand) -> str:
    return _dtypes.promote(*(operand.dtype for operand in operands if isinstance(operand, Array)))


def compute_type(*operands: Operand) -> str:
    return _dtypes.widen(result_type(*operands))


def gradient_like(owner: Operand, *others: Operand) -> Array:
    """The gradient of `owner`: of its type if it is a float array, or else of the call's."""
    is_float = isinstance(owner, Array) and owner.dtype in _dtypes.FLOATS
    return like(owner, result_type(owner) if is_float else result_type(*others))


def merge_axes(axes: Sequence[tuple[int, Shape]], limit: float = math.inf) -> list[tuple[int, Shape]]:
    """Drop axes of extent 1, and join neighbours that every array walks as one, up to an extent of `limit`.

    An axis is its extent and each array's stride along it; the slowest comes first.
    """
    merged: list[tuple[int, Shape]] = []
    for extent, strides in axes:
        if merged and merged[-1][1] == tuple(s * extent for s in strides) and merged[-1][0] * extent <= limit:
            merged[-1] = (merged[-1][0] * extent, strides)
        elif extent != 1:
            merged.append((extent, strides))
    return merged
