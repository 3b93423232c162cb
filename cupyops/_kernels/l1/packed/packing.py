"""The layout of packed operands, and the launch of cuda/l1/packed/pack.cu that fills it."""

import math
from typing import NamedTuple

from cupyops._arrays import PACK_BYTES, Array, dense
from cupyops._kernels.l1.packed.arrays import channels_type, layout
from cupyops._kernels.l1.packed.formats import Format
from cupyops._kernels.l1.packed.grid import Grid
from cupyops._kernels.l1.problem import EXTRA, SOURCE, WEIGHT, Problem
from cupyops._kernels.l1.window import Window, window_fields
from cupyops._plan.gpu import WARP
from cupyops._plan.integers import ceil_div, round_up
from cupyops._plan.launches import Kernel, Planner, template
from cupyops._plan.structs import Struct, divisors, ints, pack

MULTIPROCESSOR_THREADS, SCRATCH_BYTES = 1024, 128
COLUMN_GROUP = 16  # outputs
MOST_BLOCKS = 512  # that a Verdict has room for
VERDICT = dense((256,), "int32")
WARP_OUTPUTS, WARP_CHUNKS = 8, 4


class PackedAxis(NamedTuple):
    """Pixel i of the packed source is pixel first + i * step of an array that has `extent`."""

    first: int
    step: int
    extent: int
    pixels: int
    window: Window  # the same taps, over the packed pixels

    @classmethod
    def of(cls, w: Window, backward: bool) -> "PackedAxis":
        reach = (w.taps - 1) * w.dilation
        if backward:
            first, last = ceil_div(w.padding - reach, w.stride), (w.pixels - 1 + w.padding) // w.stride
            return cls(
                first,
                1,
                w.outputs,
                max(last - first + 1, 1),
                w._replace(padding=w.padding - first * w.stride),
            )
        step = math.gcd(w.stride, reach and w.dilation)
        packed = w._replace(stride=w.stride // step, dilation=ceil_div(w.dilation, step), padding=0)
        return cls(-w.padding, step, w.pixels, ((w.outputs - 1) * w.stride + reach) // step + 1, packed)

    @property
    def fields(self) -> Struct:
        return {
            "first": ints(self.first),
            "step": ints(self.step),
            "extent": ints(self.extent),
            "count": divisors(self.pixels),
        }


class Packed(NamedTuple):
    """The temporaries."""

    verdict: Array
    source: Array
    weight: Array
    constants: Array | None


class Packing(NamedTuple):
    problem: Problem
    format: Format
    most_segments: int
    levels: Array | None = None  # the weight, if it is packed already and has no constants

    @property
    def rows(self) -> PackedAxis:
        return PackedAxis.of(self.problem.y.window, self.problem.backward)

    @property
    def columns(self) -> PackedAxis:
        return PackedAxis.of(self.problem.x.window, self.problem.backward)

    @property
    def chunks(self) -> int:
        return ceil_div(self.problem.channels.extent, self.format.width)

    @property
    def run(self) -> int:
        """The pixels that adjacent threads pack. Eight fill a line; a channel's plane is read in more."""
        p = self.problem
        return 8 if p.rows_innermost(SOURCE, p.channels, p.x) else 4 * WARP

    @property
    def plane(self) -> int:
        return round_up(self.problem.images.extent * self.rows.pixels * self.columns.pixels, self.run)

    @property
    def outputs(self) -> int:
        return round_up(self.problem.outputs.extent, COLUMN_GROUP)

    @property
    def length(self) -> int:
        """The chunks of one output's weights."""
        return self.chunks * self.problem.y.window.taps * self.problem.x.window.taps

    @property
    def segment_chunks(self) -> int:
        """A forward pass has few segments, since each block of the sum adds up their constants."""
        return (
            WARP_CHUNKS
            if self.problem.backward
            else round_up(ceil_div(self.length, self.most_segments), WARP_CHUNKS)
        )

    @property
    def segments(self) -> int:
        return ceil_div(self.length, self.segment_chunks)

    @property
    def layouts(self) -> Packed:
        groups, words = self.problem.groups[0].extent, PACK_BYTES // 4
        return Packed(
            VERDICT,
            dense((groups * self.chunks * self.plane, words), "uint32"),
            dense((groups * self.length * self.outputs * self.format.planes, words), "uint32"),
            None if self.problem.backward else dense((groups, self.segments, self.outputs), "float32"),
        )

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.layouts if array)

    def launch(self, planner: Planner, grid: Grid) -> Packed:
        p, groups = self.problem, self.problem.groups[0].extent
        verdict, source, weight, constants = self.layouts
        packed = Packed(
            planner.temporary(verdict),
            planner.temporary(source),
            self.levels or planner.temporary(weight),
            planner.temporary(constants) if constants and not self.levels else None,
        )
        x, x_channels, bias = (
            (EXTRA, p.outputs, None) if p.backward else (SOURCE, p.channels, p.arrays[EXTRA])
        )
        struct = pack(
            {
                "range": grid.fields,
                "source": layout(p, SOURCE, p.channels),
                "weight": layout(p, WEIGHT, p.channels, p.outputs),
                "input": layout(p, x, x_channels),
                "bias_stride": ints(bias.strides[0] if bias else 0, wide=p.wide),
                "y": window_fields(p.y.window),
                "x": window_fields(p.x.window),
                "rows": self.rows.fields,
                "columns": self.columns.fields,
                "groups": ints(groups),
                "images": ints(p.images.extent),
                "channels": ints(p.channels.extent),
                "outputs": ints(p.outputs.extent),
                "run": divisors(self.run),
                "chunks": divisors(self.chunks),
                "runs": divisors(self.plane // self.run),
                "items": ints(source.shape[0]),
                "segments": divisors(self.segments),
                "eights": divisors(self.outputs // WARP_OUTPUTS),
                "segment_chunks": ints(self.segment_chunks),
                "x_taps": divisors(p.x.window.taps),
                "y_taps": divisors(p.y.window.taps),
            }
        )
        name = template(
            "pack_operands",
            self.format.name,
            channels_type(p, SOURCE, p.channels),
            channels_type(p, WEIGHT, p.channels),
            p.dtype_of(x),
            bias.dtype if bias else p.dtype,
        )
        tasks, threads = (
            0 if self.levels else groups * self.outputs // WARP_OUTPUTS * self.segments,
            self.format.threads,
        )
        wanted = max(ceil_div(source.shape[0], threads), ceil_div(tasks, 4))  # a scheduler for each task
        blocks = min(wanted, MULTIPROCESSOR_THREADS // threads * planner.gpu.multiprocessors, MOST_BLOCKS)
        written = packed.verdict, packed.source, None if self.levels else packed.weight, packed.constants
        arrays = *written, p.arrays[SOURCE], p.arrays[WEIGHT], p.arrays[x], bias, grid.surveys
        planner.launch(
            Kernel("l1/packed/pack.cu", name, p.wide), blocks, threads, SCRATCH_BYTES, struct, *arrays
        )
        return packed
