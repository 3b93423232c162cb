"""The problem of cuda/l1/problem.cuh, to which convolutions, distances and their gradients reduce."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cupyops import _dtypes
from cupyops._arguments import MAX_INDEX
from cupyops._arrays import PACK_BYTES, Array, Shape, merge_axes
from cupyops._kernels.l1.window import Window
from cupyops._plan.integers import ceil_div, round_up
from cupyops._plan.launches import NARROW_OFFSET, template
from cupyops._plan.structs import Field, divisors, ints, longs, pack

SOURCE, WEIGHT, EXTRA, OUT = range(4)  # the order of the arrays, and of an axis's strides
GROUP_AXES, DIGITS = 3, 6
MAX_EXTENT = MAX_INDEX - 2**16  # leaves room to round up to whole tiles
MAX_TAPS, MAX_SLOTS = 7, 24  # of a strip, which lives in registers
PACK = 4  # places that move together where alignment allows


class Axis(NamedTuple):
    extent: int = 1
    strides: Shape = (0, 0, 0, 0)


class Sliding(NamedTuple):
    window: Window
    strides: Shape
    interleaved: bool = False  # a strip of the input gradient takes both phases of a stride of 2

    @classmethod
    def plain(cls, extent: int = 1, strides: Shape = (0, 0, 0, 0)) -> "Sliding":
        return cls(Window(extent, extent), strides)

    @property
    def is_plain(self) -> bool:
        return self.window == Window(self.window.pixels, self.window.pixels)


class Term(NamedTuple):
    name: str
    instructions: int
    anchored: bool  # the extra array has the result's shape


class Strip(NamedTuple):
    places: int
    taps: int
    advance: int
    spacing: int
    width: int  # of a pack
    shift: int
    ragged: bool
    period: int
    sample: int

    @property
    def slots(self) -> int:
        last = self.shift + (self.places - 1) * self.advance + (self.taps - 1) * self.spacing
        return round_up(last // self.period + 1, self.width)

    @property
    def name(self) -> str:
        return template("Strip", *self[:-1])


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
    def one_phase_works(self) -> bool:
        return self.one_tap and self.y.window.padding == self.x.window.padding == 0

    def dtype_of(self, which: int) -> str:
        array = self.arrays[which]
        return array.dtype if array else self.dtype

    def transposed(self) -> "Problem":
        return self._replace(y=self.x, x=self.y)

    def interleaved(self) -> "Problem":
        """With both phases of x in each strip, if there are two and the window fits in registers."""
        window = self.x.window
        fits = window.taps <= MAX_TAPS and (window.taps - 1) * window.dilation <= MAX_SLOTS // 2
        return self._replace(x=self.x._replace(interleaved=self.backward and window.stride == 2 and fits))

    def extent(self, axis: Sliding) -> int:
        """Of the result."""
        return axis.window.pixels if self.backward else axis.window.outputs

    def phases(self, axis: Sliding) -> int:
        return min(axis.window.stride, axis.window.pixels) if self.backward and not axis.interleaved else 1

    def places(self, axis: Sliding) -> int:
        """In the longest phase."""
        return ceil_div(self.extent(axis), max(self.phases(axis), 1))

    def taps(self, axis: Sliding) -> int:
        """In the phase with the most."""
        period = _periods(axis.window)[0] if self.backward and not axis.interleaved else 1
        return ceil_div(axis.window.taps, period)

    def strip_count(self, places: int) -> int:
        """In one phase of one group."""
        return self.images.extent * self.places(self.y) * ceil_div(self.places(self.x), places)

    def strip(self, places: int, packed: bool = False) -> Strip:
        """The strip with the most taps that fits in registers; in packs if asked and possible."""
        if self.x.interleaved:
            return self._interleaved_strip(places, packed)
        window, taps = self.x.window, self.taps(self.x)
        advance, spacing = (1, _periods(window)[1]) if self.backward else (window.stride, window.dilation)
        sample = math.gcd(advance, spacing)
        strip = Strip(places, 1, 1, 1, 1, 0, False, 1, advance)
        for chunk in range(2, min(taps, MAX_TAPS) + 1):
            ragged = taps % chunk != 0 or self.direction == "PHASED"
            wider = Strip(places, chunk, advance // sample, spacing // sample, 1, 0, ragged, 1, sample)
            if wider.slots <= min(MAX_SLOTS, places * chunk) and ceil_div(taps, chunk) < ceil_div(
                taps, strip.taps
            ):
                strip = wider
        extent = window.outputs if self.backward else window.pixels
        if packed and strip.sample == 1 and strip.taps == taps and self.has_packs(SOURCE, extent):
            shifts = {origin % PACK for origin in self._origins()}
            if len(shifts) == 1:
                return strip._replace(width=PACK, shift=shifts.pop())
        return strip

    def _interleaved_strip(self, places: int, packed: bool) -> Strip:
        window = self.x.window
        width = PACK if packed and places % (2 * PACK) == 0 and self.has_packs(SOURCE, window.outputs) else 1
        origin = window.padding - (window.taps - 1) * window.dilation  # in half pixels of the source
        shift = origin - 2 * (ceil_div(origin, 2) // width * width)
        return Strip(places, window.taps, 1, window.dilation, width, shift, False, 2, 1)

    def _origins(self) -> list[int]:
        """Where the first strip starts in the source, for each phase that has taps."""
        window = self.x.window
        if not self.backward:
            return [-window.padding]
        last_taps = range(window.taps)[-_periods(window)[0] :]
        return [-((tap * window.dilation - window.padding) // window.stride) for tap in last_taps]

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

    def across(self, which: int, rows: Axis, strips: Axis | Sliding) -> bool:
        return 0 < abs(rows.strides[which]) < abs(strips.strides[which])

    def scattered(self, which: int, rows: Axis, strips: Axis | Sliding) -> bool:
        """Whether both axes of a panel are so slow that each element has a 32-byte sector to itself."""
        steps = [abs(axis.strides[which]) for axis in (rows, strips) if axis.strides[which]]
        return min(steps, default=0) * _dtypes.ITEMSIZE[self.dtype_of(which)] >= 32

    def stored(self, which: int, rows: Axis, strips: Axis | Sliding) -> str:
        """`Stored` of cuda/l1/panel.cuh."""
        return template("Stored", self.dtype_of(which), self.across(which, rows, strips))

    def parameters(self, strip: Strip, digits: Sequence[tuple[int, int]], strips: int) -> bytes:
        """`digits` holds (what lies below, extent) for the groups and then for the kernel's own."""
        flat = [n for digit in digits for n in digit] + [1, 1] * (GROUP_AXES + DIGITS - len(digits))
        if max(strips, *flat) > MAX_EXTENT:
            raise ValueError("the arrays are too large for one call on the GPU; split the batch")
        return pack(
            ints(*(axis.strides[which] for which in range(4) for axis in self.axes), wide=self.wide),
            longs(self.out.size),
            *_window_fields(self.y.window),
            *_window_fields(self.x.window),
            ints(self.images.extent, self.outputs.extent, self.channels.extent, strip.sample, strips),
            divisors(*flat, ceil_div(self.places(self.x), strip.places), self.places(self.y)),
        )


def _periods(window: Window) -> tuple[int, int]:
    common = math.gcd(window.stride, window.dilation)
    return window.stride // common, window.dilation // common


def _window_fields(window: Window) -> tuple[Field, Field]:
    tap_period, output_period = _periods(window)
    return ints(*window, output_period), divisors(tap_period, window.stride)


def number(extents: Mapping[str, int]) -> tuple[dict[str, tuple[int, int]], int]:
    """Digits for coordinates that are listed from fastest to slowest, and how many numbers they make."""
    digits, below = {}, 1
    for name, extent in extents.items():
        digits[name] = below, extent
        below *= extent
    return digits, below


def group_extents(problem: Problem) -> dict[str, int]:
    """From fastest to slowest."""
    return {name: axis.extent for name, axis in zip(reversed(GROUPS), reversed(problem.groups), strict=True)}


GROUPS = tuple(f"group {axis}" for axis in range(GROUP_AXES))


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
