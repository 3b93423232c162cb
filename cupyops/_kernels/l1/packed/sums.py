"""Plans for cuda/l1/packed/sum.cu, and the choice between it and the exact kernels."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cupyops._arrays import PACK_BYTES, Array
from cupyops._kernels.l1 import costs
from cupyops._kernels.l1.formulas import Affine
from cupyops._kernels.l1.packed.arrays import (
    can_pack,
    channels_type,
    layout,
    moved_bytes,
    terms,
    workspace_limit,
)
from cupyops._kernels.l1.packed.formats import WORD_GRID, Format
from cupyops._kernels.l1.packed.grid import Grid
from cupyops._kernels.l1.packed.packing import Packing
from cupyops._kernels.l1.partials import shared_sum, split_choices, split_cycles
from cupyops._kernels.l1.problem import EXTRA, OUT, Problem
from cupyops._kernels.l1.window import window_fields
from cupyops._plan.gpu import Gpu
from cupyops._plan.integers import ceil_div
from cupyops._plan.launches import NARROW_OFFSET, Kernel, Planner, template
from cupyops._plan.packed_tuning import FormatTuning, SumTile
from cupyops._plan.structs import divisors, ints, longs, pack


class PackedSum(NamedTuple):
    packing: Packing
    tile: SumTile
    run_blocks: int | None  # about how many take one phase before the next starts, unless all do
    splits: int = 1

    @property
    def pixels(self) -> int:
        p = self.packing.problem
        return p.images.extent * p.phase_extent(p.y) * p.phase_extent(p.x)

    @property
    def extents(self) -> dict[str, int]:
        """Of the grid, from the fastest. Blocks that read the same source are neighbours.

        Phases differ in work. One after another, the longest first, they load the multiprocessors evenly.
        """
        p = self.packing.problem
        output_tiles = ceil_div(p.outputs.extent, self.tile.outputs)
        pixel_tiles = ceil_div(self.pixels, self.tile.pixels)
        runs = ceil_div(pixel_tiles, ceil_div(self.run_blocks, output_tiles)) if self.run_blocks else 1
        return {
            "output_tiles": output_tiles,
            "run_tiles": ceil_div(pixel_tiles, runs),
            "x_phases": p.phases(p.x),
            "y_phases": p.phases(p.y),
            "runs": runs,
            "splits": self.splits,
        }

    @property
    def blocks(self) -> int:
        return self.packing.problem.groups[0].extent * math.prod(self.extents.values())

    @property
    def stage_rows(self) -> int:
        return self.tile.pixels + self.tile.outputs * self.packing.format.planes

    @property
    def shared(self) -> int:
        return 2 * self.tile.chunks * self.stage_rows * PACK_BYTES

    def cycles(self, gpu: Gpu, tuning: FormatTuning) -> float:
        p, tile, packed = self.packing.problem, self.tile, gpu.tuning.packed
        phases = p.phases(p.x) * p.phases(p.y)
        chunks = self.packing.length / phases / self.splits  # in the average block
        stages = max(ceil_div(self.packing.length, self.splits * phases * tile.chunks), 1)
        results = tile.rows * tile.quads * 4
        each_chunk = tuning.result_chunk * results + tuning.read * (tile.rows + 4 * tile.quads)
        each_stage = tuning.stage + tuning.copy * tile.chunks * self.stage_rows / tile.threads
        warp = (
            tuning.setup
            + (tuning.result + packed.shared_sector_cycles * _phases_share_sectors(p)) * results
            + chunks * each_chunk
            + stages * each_stage
        )
        resident = gpu.resident(self.shared, tile.resident)
        summing = costs.grid_cycles(gpu, self.blocks, resident, stages, warp, tuning.issue_shares)
        moved = (moved_bytes(p) + 2 * self.packing.nbytes) / packed.memory_bytes_per_cycle
        return (
            summing
            + tuning.launch_cycles
            + tuning.memory_share * moved
            + split_cycles(gpu, p.partial_bytes, self.splits)
        )

    def launch(self, planner: Planner, grid: Grid, affine: Affine | None = None) -> Array:
        """Returns the gate of the exact kernel that must follow a gated format."""
        packing, p = self.packing, self.packing.problem
        packed = packing.launch(planner, grid)
        struct = pack(
            {
                "out": layout(p, OUT, p.outputs),
                "input": layout(p, EXTRA, p.outputs),
                "split_stride": longs(p.out.size),
                "y": window_fields(packing.rows.window),
                "x": window_fields(packing.columns.window),
                "width": ints(packing.columns.pixels),
                "height": ints(packing.rows.pixels),
                "plane": ints(packing.plane),
                "chunks": ints(packing.chunks),
                "pixels": ints(self.pixels),
                "outputs": ints(p.outputs.extent),
                "padded_outputs": ints(packing.outputs),
                "segments": ints(packing.segments),
                "columns": divisors(p.phase_extent(p.x)),
                "rows": divisors(p.phase_extent(p.y)),
                "y_taps": divisors(p.taps(p.y)),
                "x_taps": divisors(p.taps(p.x)),
                "fewer_y_taps": divisors(p.taps(p.y) - 1),
                "fewer_x_taps": divisors(p.taps(p.x) - 1),
                "first_x_phase": ints(-p.x.window.padding % p.phases(p.x)),
                "first_y_phase": ints(-p.y.window.padding % p.phases(p.y)),
                **{name: divisors(extent) for name, extent in self.extents.items()},
            }
        )
        x = p.arrays[EXTRA] if p.backward else None
        x_type = channels_type(p, EXTRA, p.outputs) if x else template("Channels", p.dtype, False)
        more = affine.arrays if affine else ()
        with shared_sum(planner, p.out, p.dtype, self.splits, relu=bool(affine and affine.relu)) as out:
            out_type = channels_type(p.writing(out), OUT, p.outputs)
            name = template(
                "packed_sum",
                packing.format.name,
                p.direction,
                template("Tile", *self.tile),
                _epilogue(p, affine and affine.of_split(self.splits)),
                out_type,
                x_type,
                *(array.dtype for array in more),
            )
            kernel = Kernel("l1/packed/sum.cu", name, p.wide)
            planner.launch(
                kernel, self.blocks, self.tile.threads, self.shared, struct, out, *packed, x, *more
            )
        return packed.verdict


def _phases_share_sectors(p: Problem) -> bool:
    return p.phases(p.x) > 1 and not p.rows_innermost(OUT, p.outputs, p.x)


def _epilogue(p: Problem, affine: Affine | None) -> str:
    if not affine:
        return "AsSummed"
    return template("Fused", affine.relu, channels_type(p.writing(affine.residual or p.out), OUT, p.outputs))


def choose_packed(gpu: Gpu, p: Problem, *formats: Format, passes: int = 1) -> PackedSum | None:
    """The quickest way to pack and sum, or None if the exact kernel is, after `passes` over the arrays."""
    if not can_pack(p):
        return None
    tuning = gpu.tuning.packed
    rate = tuning.exact_gradient_terms_per_cycle if p.backward else tuning.exact_terms_per_cycle
    moving = moved_bytes(p) / tuning.memory_bytes_per_cycle
    exact = (
        max(terms(p) / rate / gpu.multiprocessors, moving)
        + (passes - 1) * moving
        + (passes + 1) * tuning.launch_cycles
    )
    estimates: list[tuple[float, PackedSum | None]] = [(exact, None)]
    for format_ in formats:
        estimates += _estimates(gpu, p, format_)
    return costs.quickest(estimates)


def _estimates(gpu: Gpu, p: Problem, format_: Format) -> Iterator[tuple[float, PackedSum]]:
    tuning: FormatTuning = getattr(gpu.tuning.packed, format_.field)
    if (
        format_ is WORD_GRID and p.groups[0].extent > 1
    ):  # its bound is for each filter, whatever the other groups hold
        return
    # Phases that fill parts of the same sectors must meet in the L2 cache.
    run_blocks = gpu.tuning.packed.phase_run_blocks if _phases_share_sectors(p) else None
    room = workspace_limit(p)
    packing = Packing(p, format_, gpu.tuning.packed.most_segments)
    for tile in tuning.tiles:
        whole = PackedSum(packing, tile, run_blocks)
        largest = max(whole.pixels, whole.blocks, packing.nbytes // PACK_BYTES)
        if largest > NARROW_OFFSET or whole.shared > gpu.shared_per_block:
            continue
        stages = ceil_div(packing.chunks * p.taps(p.y) * p.taps(p.x), tile.chunks)
        choices = split_choices(
            gpu, p.partial_bytes, stages, whole.blocks, gpu.resident(whole.shared, tile.resident)
        )
        for splits in sorted({max(n, ceil_div(packing.length, format_.longest_sum)) for n in choices}):
            if packing.nbytes + (splits > 1) * splits * p.partial_bytes <= room:
                split = whole._replace(splits=splits)
                yield split.cycles(gpu, tuning), split
