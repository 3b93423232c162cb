"""The problem of cuda/l1/problem.cuh, to which convolutions, distances and their gradients reduce."""

from collections.abc import Sequence
from typing import NamedTuple

from cupyops import _dtypes
from cupyops._arguments import MAX_INDEX
from cupyops._arrays import PACK_BYTES, Array, Shape, merge_axes
from cupyops._kernels.l1.window import Window
from cupyops._plan.integers import ceil_div, round_up
from cupyops._plan.launches import NARROW_OFFSET, template

ARRAYS = ("source", "weight", "extra", "out")  # the order of the arrays, and of an axis's strides
SOURCE, WEIGHT, EXTRA, OUT = range(4)
GROUP_AXES = 3
MAX_EXTENT = MAX_INDEX - 2**16  # leaves room to round up to whole tiles
PACK = 4  # elements that move together where alignment allows
SECTOR_BYTES = 32  # the least that memory delivers


class Axis(NamedTuple):
    extent: int = 1
    strides: Shape = (0, 0, 0, 0)


class Sliding(NamedTuple):
    """An axis along which a window moves."""

    window: Window
    strides: Shape
    both_phases: bool = False  # a strip of the input gradient takes both phases of a stride of 2

    @classmethod
    def plain(cls, extent: int = 1, strides: Shape = (0, 0, 0, 0)) -> "Sliding":
        return cls(Window(extent, extent), strides)

    @property
    def is_plain(self) -> bool:
        return self.window == Window(self.window.pixels, self.window.pixels)


class Problem(NamedTuple):
    arrays: tuple[Array, Array, Array | None, Array]
    dtype: str  # to compute in
    backward: bool  # the result has the windows' pixels, and the source their outputs
    groups: tuple[Axis, ...]
    outputs: Axis
    channels: Axis
    images: Axis
    y: Sliding
    x: Sliding
    trimmed: bool = False  # blocks or tasks skip the taps that reach none of their results

    @property
    def inputs(self) -> tuple[Array, Array, Array | None]:
        return self.arrays[:3]

    @property
    def out(self) -> Array:
        return self.arrays[3]

    @property
    def axes(self) -> tuple[Axis | Sliding, ...]:
        return (*self.groups, self.images, self.outputs, self.channels, self.y, self.x)

    @property
    def itemsize(self) -> int:
        return _dtypes.ITEMSIZE[self.dtype]

    @property
    def partial_bytes(self) -> int:
        """Of one partial result of split-K."""
        return self.out.size * self.itemsize

    @property
    def direction(self) -> str:
        if not self.backward:
            return "FORWARD"
        return "PHASED" if max(self.y.window.stride, self.x.window.stride) > 1 else "BACKWARD"

    @property
    def wide(self) -> bool:
        """Whether an offset, counting the padding around the source, may pass 32 bits."""
        longest = max(abs(stride) for axis in self.axes for stride in axis.strides)
        margin = sum(
            abs(a.strides[SOURCE]) * (a.window.padding + a.window.taps * a.window.dilation)
            for a in (self.y, self.x)
        )
        return (
            max(longest, margin + max(abs(end) for array in self.arrays if array for end in array.span))
            > NARROW_OFFSET
        )

    @property
    def one_tap(self) -> bool:
        return self.y.window.taps == self.x.window.taps == 1

    @property
    def only_first_phase(self) -> bool:
        """Whether the other phases have no terms."""
        return self.one_tap and self.y.window.padding == self.x.window.padding == 0

    def dtype_of(self, which: int) -> str:
        array = self.arrays[which]
        return array.dtype if array else self.dtype

    def transposed(self) -> "Problem":
        return self._replace(y=self.x, x=self.y)

    def extent(self, axis: Sliding) -> int:
        """Of the result."""
        return axis.window.pixels if self.backward else axis.window.outputs

    def phases(self, axis: Sliding) -> int:
        return min(axis.window.stride, axis.window.pixels) if self.backward and not axis.both_phases else 1

    def phase_extent(self, axis: Sliding) -> int:
        """The results in the longest phase."""
        return ceil_div(self.extent(axis), max(self.phases(axis), 1))

    def taps(self, axis: Sliding) -> int:
        """In the phase with the most."""
        period = axis.window.tap_period if self.backward and not axis.both_phases else 1
        return ceil_div(axis.window.taps, period)

    def reach(self, axis: Sliding, results: int) -> float:
        """The share of the taps that a run of this many results goes through, on average."""
        if not self.trimmed:
            return 1
        extent = max(self.phase_extent(axis), 1)
        return min(1, (axis.window.outputs + results - 1) / round_up(extent, results))

    def strip_count(self, length: int) -> int:
        """In one phase of one group."""
        return self.images.extent * self.phase_extent(self.y) * ceil_div(self.phase_extent(self.x), length)

    def has_packs(
        self, which: int, extent: int, along: Axis | Sliding | None = None, width: int = PACK
    ) -> bool:
        """Whether an array is whole aligned packs along an axis of this extent, which is x by default."""
        array, along = self.arrays[which], along or self.x
        return (
            array is not None
            and max(array.itemsize, self.itemsize) * width <= PACK_BYTES
            and along.strides[which] == 1
            and array.misalignment % (width * array.itemsize) == 0
            and extent % width == 0
            and all(axis is along or axis.strides[which] % width == 0 for axis in self.axes)
        )

    def rows_innermost(self, which: int, rows: Axis, strips: Axis | Sliding) -> bool:
        return 0 < abs(rows.strides[which]) < abs(strips.strides[which])

    def scattered(self, which: int, rows: Axis, strips: Axis | Sliding) -> bool:
        """Whether both axes of a tile are so slow that each element has a sector to itself."""
        steps = [abs(axis.strides[which]) for axis in (rows, strips) if axis.strides[which]]
        return min(steps, default=0) * _dtypes.ITEMSIZE[self.dtype_of(which)] >= SECTOR_BYTES

    def stored(self, which: int, rows: Axis, strips: Axis | Sliding) -> str:
        """`Stored` of cuda/l1/problem.cuh, for a tile with these axes."""
        order = "ROWS_INNERMOST" if self.rows_innermost(which, rows, strips) else "STRIPS_INNERMOST"
        return template("Stored", self.dtype_of(which), order)

    def types(self, **stored: str) -> str:
        """`Arrays` of cuda/l1/problem.cuh, given those whose order matters."""
        plain = {name: template("Stored", self.dtype_of(which)) for which, name in enumerate(ARRAYS)}
        return template("Arrays", *(plain | stored).values())

    def writing(self, out: Array) -> "Problem":
        """With another array of the result's layout in its place."""
        return self._replace(arrays=(*self.inputs, out))


def arrange(
    arrays: tuple[Array, Array, Array | None, Array],
    dtype: str,
    groups: Sequence[Axis],
    outputs: Axis,
    channels: Axis,
    spatial: Sequence[Sliding],
    backward: bool = False,
) -> Problem:
    """Fit up to three spatial axes, of which the first of three is plain, to images, y and x."""
    merged: list[Sliding] = []
    for axis in spatial:
        joined = [axis]
        if axis.is_plain:
            run = [merged.pop(), axis] if merged and merged[-1].is_plain else [axis]
            joined = [
                Sliding.plain(*a) for a in merge_axes([(a.window.pixels, a.strides) for a in run], 2**30)
            ]
        merged += joined
    images, y, x = [Sliding.plain()] * (3 - len(merged)) + merged

    for window in (
        y.window,
        x.window,
        *(Window(a.extent, 0) for a in (outputs, channels, *groups)),
        images.window,
    ):
        # Strips run past the end of an axis, and their coordinates must not wrap.
        if (
            window.pixels + 2 * window.padding + (window.taps + 16) * window.dilation + 16 * window.stride
            > MAX_EXTENT
        ):
            raise ValueError(
                f"an axis of {window.pixels}, with its padding and stride, must stay below 2**31 on the GPU"
            )
    padded = (*groups, *[Axis()] * (GROUP_AXES - len(groups)))
    return Problem(
        arrays, dtype, backward, padded, outputs, channels, Axis(images.window.pixels, images.strides), y, x
    )
