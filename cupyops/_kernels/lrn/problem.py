"""LRN as its kernels see it: on dense (images, channels, columns) arrays."""

from typing import NamedTuple

import numpy as np

from cupyops import _dtypes
from cupyops._arrays import PACK_BYTES, Array
from cupyops._plan.launches import NARROW_OFFSET, template
from cupyops._plan.structs import Struct, ints

Arrays = tuple[Array, Array, Array | None]  # the result, x and grad_output


class LrnSettings(NamedTuple):
    before: int  # channels in a window before its own
    after: int
    factor: float  # on the sum of squares
    beta: float
    k: float
    axis: int

    def constant_scale(self, dtype: str) -> float | None:
        """y / x, if the window has no say in this compute type. 0 times its infinite sum would be NaN."""
        if not _dtypes.rounded(self.beta, dtype):
            return 1.0
        if _dtypes.rounded(self.factor, dtype):
            return None
        with np.errstate(all="ignore"):
            return float(np.float64(self.k) ** -self.beta)


class Problem(NamedTuple):
    images: int
    channels: int
    columns: int
    before: int
    after: int
    gradient: bool
    types: tuple[str, str, str]  # to compute in; of x and the result; of grad_output
    split_power: bool  # see Formula in cuda/lrn/formula.cuh
    same_alignment: bool  # of x and the result

    @property
    def itemsize(self) -> int:
        return _dtypes.ITEMSIZE[self.types[1]]

    @property
    def width(self) -> int:
        """The elements in a pack."""
        return PACK_BYTES // max(_dtypes.ITEMSIZE[dtype] for dtype in self.types[1:])

    @property
    def wide(self) -> bool:
        """Offsets may run a few rows, or a few windows, past the end."""
        return (self.images * self.channels + 8) * self.columns + 3 * self.channels > NARROW_OFFSET

    @property
    def window(self) -> str:
        return template("Window", self.before, self.after, self.gradient, self.split_power)

    def fields(self, formula: Struct) -> Struct:
        """With which the parameters of a tiled kernel begin."""
        images, columns = (ints(n, wide=self.wide) for n in (self.images, self.columns))
        return {"formula": formula, "images": images, "columns": columns, "channels": ints(self.channels)}
