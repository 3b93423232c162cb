"""Random arguments in any layout, made on the device that will read them."""

import functools
import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np

DENSE_LAYOUTS = ("row-major", "channels-last", "transposed", "misaligned")
LAYOUTS = (*DENSE_LAYOUTS, "sliced", "broadcast")

ROTATION_BYTES = 400 * 2**20  # several times any L2, so that a buffer has left the cache before its next turn
MAX_SETS = 32


@dataclass(frozen=True)
class Operand:
    """The description of one array argument."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    layout: str = "row-major"
    scale: float = 1  # of its normally distributed values
    positive: bool = False  # takes their magnitudes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that a reader has to fetch."""
        size = math.prod(self.shape[1:]) if self.layout == "broadcast" else self.size
        return size * np.dtype(self.dtype).itemsize

    @property
    def span(self) -> int:
        """The elements that `view` needs, rounded up so that the next copy starts aligned."""
        needed = 2 * self.size if self.layout == "sliced" else self.size + 1
        return math.ceil(needed / 256) * 256

    def view(self, xp: Any, flat: Any) -> Any:
        shape, size = self.shape, self.size
        match self.layout:
            case "row-major":
                return flat[:size].reshape(shape)
            case "channels-last":
                return xp.moveaxis(flat[:size].reshape(shape[0], *shape[2:], shape[1]), -1, 1)
            case "transposed":
                return flat[:size].reshape(shape[::-1]).T
            case "misaligned":
                return flat[1 : size + 1].reshape(shape)
            case "sliced":
                return flat[: 2 * size].reshape(*shape[:-1], -1)[..., : shape[-1]]
            case "broadcast":
                return xp.broadcast_to(flat[: size // shape[0]].reshape(shape[1:]), shape)
        raise ValueError(f"layout is {self.layout!r}; use one of {LAYOUTS}")


@functools.cache
def _noise(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(4 * 65537, np.float32)


def _normal(xp: Any, size: int, operand: Operand, seed: int) -> Any:
    # Repeating a block needs no cuRAND, and as raw words it needs one kernel for all types.
    block = (operand.scale * (np.abs(_noise(seed)) if operand.positive else _noise(seed))).astype(
        operand.dtype
    )
    return xp.tile(xp.asarray(block.view(np.uint64)), math.ceil(size / block.size)).view(block.dtype)


def rotation(nbytes: int) -> int:
    """How many argument sets keep a call that moves `nbytes` out of the cache."""
    return min(math.ceil(ROTATION_BYTES / nbytes), MAX_SETS)


def argument_sets(
    operands: Sequence[Operand], count: int = 0, *, host: bool = False
) -> list[tuple[Any, ...]]:
    """`count` tuples of normal CuPy arrays (NumPy with `host`); by default enough to outgrow the L2."""
    xp = importlib.import_module("numpy" if host else "cupy")
    count = count or rotation(sum(operand.nbytes for operand in operands))
    columns = []
    for seed, operand in enumerate(operands):
        flat = _normal(xp, count * operand.span, operand, seed)
        columns.append([operand.view(xp, flat[i * operand.span :]) for i in range(count)])
    return list(zip(*columns, strict=True))
