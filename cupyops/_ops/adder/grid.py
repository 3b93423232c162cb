"""The grid of a forward pass at 2 to 8 bits, in NumPy."""

from typing import NamedTuple

import numpy as np

from cupyops._arrays import Shape
from cupyops._kernels.l1.packed.formats import BYTE_GRID
from cupyops._kernels.l1.packed.packing import COLUMN_GROUP
from cupyops._ops.adder.settings import AdderSettings
from cupyops._ops.chunks import ComputeType, elementwise
from cupyops._plan.integers import ceil_div, round_up


class Grid(NamedTuple):
    """The multiples of `step`, from `first` to `first + levels`."""

    step: float
    first: int
    levels: int

    @classmethod
    def of(cls, x: np.ndarray, settings: AdderSettings) -> "Grid":
        assert settings.bits is not None
        lowest, highest = settings.x_range or _finite_range(x)
        levels = 2**settings.bits - 1
        step = (highest - lowest) / levels
        return cls(step, round(lowest / step) if step else 0, levels)

    def steps(self, values: np.ndarray, dtype: ComputeType) -> np.ndarray:
        """The nearest points, in steps from 0. NaN and infinity stay."""
        result = np.empty_like(values, dtype)
        for steps, piece in elementwise(np.float64, [result], [values]):
            np.rint(piece / self.step if self.step else 0, out=steps)
            steps.clip(self.first, self.first + self.levels, out=steps)
            np.copyto(steps, piece, where=~np.isfinite(piece))
        return result

    def lost(self, weight: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """For each filter, the magnitude that rounding and clipping take from its weights."""
        axes = tuple(range(1, weight.ndim))
        return np.abs(weight, dtype=np.float64).sum(axes) - self.step * np.abs(steps).sum(axes, np.float64)


def levels_shape(weight_shape: Shape, groups: int) -> Shape:
    """Of a weight as cuda/l1/packed/pack.cu stores it. Saved programs hold this layout."""
    filters, channels, *taps = weight_shape
    width = BYTE_GRID.width
    return groups, ceil_div(channels, width), *taps, round_up(filters // groups, COLUMN_GROUP), width


def packed_levels(grid: Grid, steps: np.ndarray, groups: int) -> np.ndarray:
    """A 2-D layer's finite weight, given in steps, as the kernels read it. Zeros fill it up."""
    _, chunks, *taps, filters, width = levels_shape(steps.shape, groups)
    filled = np.zeros((groups, filters, chunks * width, *taps), steps.dtype)
    filled[:, : len(steps) // groups, : steps.shape[1]] = steps.reshape(groups, -1, *steps.shape[1:])
    # The filters go in the order of `column_of` in cuda/l1/packed/arrays.cuh.
    columns = (filled - grid.first).reshape(groups, -1, 4, 2, 2, chunks, width, *taps).swapaxes(2, 3)
    split = columns.reshape(groups, filters, chunks, width, *taps)
    return np.ascontiguousarray(split.transpose(0, 2, 4, 5, 1, 3), np.uint8)


def _finite_range(x: np.ndarray) -> tuple[float, float]:
    """With 0."""
    lowest = highest = 0.0
    for piece in elementwise(np.float64, [], [x]):
        finite = np.isfinite(piece)
        lowest, highest = piece.min(where=finite, initial=lowest), piece.max(where=finite, initial=highest)
    return float(lowest), float(highest)
