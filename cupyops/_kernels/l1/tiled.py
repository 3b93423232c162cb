"""Plans for cuda/l1/tiled.cu: the legal tiles of a problem, and what each costs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cupyops._arrays import Array
from cupyops._kernels.l1.costs import grid_cycles
from cupyops._kernels.l1.formulas import Formula
from cupyops._kernels.l1.loaders import THREADS, row_pitch, tile_size
from cupyops._kernels.l1.parameters import coordinates, group_extents, parameters
from cupyops._kernels.l1.partials import split_choices, split_cycles
from cupyops._kernels.l1.problem import EXTRA, MAX_EXTENT, OUT, PACK, SECTOR_BYTES, SOURCE, WEIGHT, Problem
from cupyops._kernels.l1.strips import Strip, widest_strip, with_both_phases
from cupyops._plan.gpu import RESERVED_BYTES, Gpu
from cupyops._plan.integers import ceil_div, next_power_of_two, round_up
from cupyops._plan.launches import Kernel, Planner, template
from cupyops._plan.structs import divisors, ints

LENGTHS = (8, 7, 4)  # of a strip; 7 divides the rows of ImageNet networks
ORIGIN_BYTES = 16


class TilePolicy(NamedTuple):
    """As in cuda/l1/tile.cuh."""

    strip: Strip
    direction: str
    thread_outputs: int
    strip_threads: int
    stage_channels: int
    unroll: int
    result_pack: int
    full: bool
    resident_blocks: int
    trimmed: bool

    @property
    def name(self) -> str:
        return template("TilePolicy", self.strip.name, *self[1:])


class Tiled(NamedTuple):
    """One way to launch the kernel."""

    gpu: Gpu
    problem: Problem
    formula: Formula
    strip: Strip
    result_pack: int
    thread_outputs: int
    strip_threads: int
    stage_channels: int
    splits: int = 1

    @property
    def strips(self) -> int:
        return THREADS // self.strip_threads

    @property
    def outputs(self) -> int:
        return round_up(self.thread_outputs, 4) * self.strip_threads

    @property
    def resident_blocks(self) -> int:
        """That registers allow, given how many the sums and anchors take."""
        strip, tuning = self.strip, self.gpu.tuning.tiled
        with_terms = strip.length // (strip.phases if strip.taps == 1 else 1)
        held = with_terms * self.thread_outputs * (1 + self.formula.anchored) * self.problem.itemsize // 4
        for_four, for_three = tuning.held_registers
        if self.problem.itemsize > 4:
            return 4 if held <= for_four else 2
        if self.phases[0] > 1 and strip.inputs <= tuning.short_fragment_inputs:
            for_four = tuning.phased_held_registers
        return 4 if held <= for_four else 3 if held <= for_three else 2

    @property
    def stage_size(self) -> int:
        weights = self.stage_channels * row_pitch(self.strip.taps * self.outputs)
        return tile_size(self.stage_channels, self.strips, self.strip.inputs) + weights

    def shared(self, results: bool = True) -> int:
        """The bytes of the origins and both stages, or of the results that then replace those."""
        size = max(2 * self.stage_size, results * tile_size(self.outputs, self.strips, self.strip.length))
        return ORIGIN_BYTES * self.strips + size * self.problem.itemsize

    @property
    def reach(self) -> tuple[float, float]:
        """The share of the taps along y and x that the average block goes through."""
        p, length = self.problem, self.strip.length
        places = (self.strips + p.images.extent - math.gcd(self.strips, p.images.extent)) / p.images.extent
        row_strips = ceil_div(p.phase_extent(p.x), length)
        further_rows = (places - 1) / row_strips if p.phase_extent(p.y) > 1 else 0
        in_one_row, whole_rows = p.reach(p.x, round(places * length)), min(further_rows, 1)
        return p.reach(p.y, round(1 + further_rows)), whole_rows + (1 - whole_rows) * in_one_row

    @property
    def stages(self) -> int:
        p, (y_share, x_share) = self.problem, self.reach
        chunks = math.ceil(y_share * p.taps(p.y)) * math.ceil(x_share * p.taps(p.x) / self.strip.taps)
        return ceil_div(p.channels.extent, self.stage_channels) * chunks

    @property
    def phases(self) -> tuple[int, int]:
        """Along x and y, that have blocks of their own."""
        p = self.problem
        return (1, 1) if p.only_first_phase else (p.phases(p.x), p.phases(p.y))

    @property
    def grid(self) -> dict[str, int]:
        """Blocks that read the same source are neighbours, so that they find it in the cache."""
        p = self.problem
        return {
            "output_tile": ceil_div(p.outputs.extent, self.outputs),
            "strip_tile": ceil_div(p.strip_count(self.strip.length), self.strips),
            "split": self.splits,
            **group_extents(p),
            **dict(zip(("x_phase", "y_phase"), self.phases, strict=True)),
        }

    @property
    def term_instructions(self) -> float:
        """A thread's, for one channel at one chunk of taps."""
        terms = self.strip.length * self.thread_outputs * self.strip.taps / self.strip.phases
        return terms * self.formula.term_instructions(self.gpu)

    @property
    def channel_instructions(self) -> float:
        """The same, with the channel's share of copies, reads and barriers."""
        p, strip, tuning = self.problem, self.strip, self.gpu.tuning.tiled
        waste = 1.0
        if p.scattered(SOURCE, p.channels, p.x):
            waste = tuning.scattered_factor
        elif p.one_tap and p.rows_innermost(SOURCE, p.channels, p.x):
            waste = max(1, tuning.most_stage_channels / self.stage_channels) ** tuning.shallow_stage_exponent
        elif self.strip_threads == 1 and p.rows_innermost(SOURCE, p.channels, p.x):
            waste = max(1, SECTOR_BYTES / p.itemsize / self.stage_channels)
        copy = (
            tuning.unshared_source_copy if self.strip_threads == 1 and not p.one_tap else tuning.source_copy
        )
        copies = copy * waste * self.strips * strip.inputs / strip.pack_width
        copies += tuning.weight_copy * self.outputs * strip.taps
        reads = (strip.inputs + strip.taps * self.thread_outputs) / PACK
        return self.term_instructions + copies / THREADS + reads + tuning.stage / self.stage_channels

    @property
    def fixed_instructions(self) -> float:
        """A thread's, before and after the main loop."""
        p, anchored, tuning = self.problem, self.formula.anchored, self.gpu.tuning.tiled
        store = tuning.packed_store if self.result_pack > 1 else tuning.single_store
        if self.result_pack == 1 and p.scattered(OUT, p.outputs, p.x):
            store *= tuning.scattered_factor
        if self.phases[0] > 1 and not p.rows_innermost(OUT, p.outputs, p.x):
            store *= tuning.phased_store_factor
        each_result = self.thread_outputs * store * (1 + anchored) + tuning.anchor * anchored
        return tuning.setup + self.strip.length * each_result

    @property
    def unroll(self) -> int:
        tuning, instructions = self.gpu.tuning.tiled, self.term_instructions
        if self.formula.anchored and instructions > tuning.anchored_unroll_instructions:
            return 1
        limit = tuning.narrow_loop_instructions if self.strip_threads < 8 else tuning.loop_instructions
        return min(self.stage_channels, next_power_of_two(int(limit // instructions) + 1) // 2 or 1)

    @property
    def policy(self) -> TilePolicy:
        p, resident = self.problem, self.resident_blocks
        if resident == 3 and self.formula.anchored and self.strip.taps == 1 and self.thread_outputs == 4:
            resident = 4  # these just fit in 128 registers when asked to, and gain up to 8%
        return TilePolicy(
            strip=self.strip,
            direction=p.direction,
            thread_outputs=self.thread_outputs,
            strip_threads=self.strip_threads,
            stage_channels=self.stage_channels,
            unroll=self.unroll,
            result_pack=self.result_pack,
            full=p.channels.extent % self.stage_channels == 0 and p.outputs.extent % self.outputs == 0,
            resident_blocks=resident,
            trimmed=p.trimmed,
        )

    def launch(self, planner: Planner, out: Array) -> None:
        p, gpu, tuning = self.problem.writing(out), self.gpu, self.gpu.tuning.tiled
        if self._replace(problem=p._replace(trimmed=False)).stages > MAX_EXTENT:
            raise ValueError("the sums are too large for one call on the GPU; split them")
        types = p.types(
            source=p.stored(SOURCE, p.channels, p.x),
            weight=p.stored(WEIGHT, p.channels, p.outputs),
            out=p.stored(OUT, p.outputs, p.x),
        )
        name = self.formula.kernel_name("l1_tiled", self.policy.name, p.dtype, types)
        instructions = self.stages / self.splits * self.stage_channels * self.channel_instructions
        struct = parameters(
            p,
            self.strip,
            p.strip_count(self.strip.length),
            coordinates(self.grid),
            multiprocessors=divisors(gpu.multiprocessors),
            stagger_cycles=ints(tuning.stagger_cycles if instructions >= tuning.stagger_instructions else 0),
        )
        kernel, blocks = Kernel("l1/tiled.cu", name, p.wide), math.prod(self.grid.values())
        shared = gpu.padded(self.shared(), self.resident_blocks + 1)  # a variant may need fewer registers
        planner.launch(kernel, blocks, THREADS, shared, struct, out, *p.inputs, *self.formula.more)


def _lengths(p: Problem) -> list[tuple[Problem, int]]:
    """The lengths that a strip may have, each with the form of the problem that it needs."""
    both = with_both_phases(p)
    if not both.x.both_phases:
        return [(p, length) for length in LENGTHS]
    if p.itemsize > 4:
        return [(both, 8)]
    # The source of 14 results is not in packs, so with several taps they gain nothing on the 7 of one phase.
    return [(both, 16), (both, 14) if p.one_tap else (p, 7), (both, 8)]


def _strip(p: Problem, formula: Formula, length: int) -> tuple[Strip, int]:
    """And the width of the result's packs.

    A contiguous source and the result move in packs together or not at all. Choosing for each alone would
    double the variants that a layer compiles over images of different widths.
    """
    width = math.gcd(length, PACK)
    if width == 1 or (length == PACK and p.taps(p.x) > 2):  # whole packs would triple so short a fragment
        return widest_strip(p, length), 1
    arrays = (OUT, EXTRA) if formula.anchored else (OUT,)
    phased = p.phases(p.x) > 1
    results = not phased and all(p.has_packs(which, p.extent(p.x), width=width) for which in arrays)
    strip = widest_strip(p, length, packs=results or phased)
    unaligned = width == PACK and strip.pack_width == 1 and strip.source_step * p.x.strides[SOURCE] == 1
    return strip, width if results and not unaligned else 1


def _thread_outputs(gpu: Gpu, p: Problem, formula: Formula, strip: Strip) -> tuple[int, ...]:
    # Phases differ in work, and even out better over more, smaller blocks.
    uneven = p.direction == "PHASED" and not p.only_first_phase
    if p.outputs.extent <= gpu.tuning.tiled.few_outputs or p.itemsize > 4 or uneven:
        return (min(p.outputs.extent, 4),)
    if strip.length == min(LENGTHS) * strip.phases:
        return (8,)
    # With one tap, blocks are short, and the two that 8 outputs allow cannot hide their waits for anchors.
    return (4,) if formula.anchored and p.one_tap else (8, 4)


def _tiles(gpu: Gpu, problem: Problem, formula: Formula) -> Iterator[Tiled]:
    """Two for each strip at most, so that a layer compiles few variants whatever its input."""
    tuning = gpu.tuning.tiled
    # Gradients with one tap have small stages, and few blocks to hide the barriers between them.
    deep = problem.itemsize == 4 and formula.anchored and problem.one_tap
    channels = min(
        tuning.most_stage_channels * (2 if deep else 1), next_power_of_two(problem.channels.extent)
    )
    for p, length in _lengths(problem):
        strip, result_pack = _strip(p, formula, length)
        dear_to_copy = strip.pack_width == 1 and strip.inputs >= strip.taps * tuning.dear_inputs_per_tap
        for outputs in _thread_outputs(gpu, p, formula, strip):
            needed = next_power_of_two(ceil_div(p.outputs.extent, outputs))
            strip_threads = min(needed, 8 if outputs < 8 or dear_to_copy else 4)
            tile = Tiled(gpu, p, formula, strip, result_pack, outputs, strip_threads, channels)
            room = min(gpu.staging_bytes // tile.resident_blocks - RESERVED_BYTES, gpu.shared_per_block)
            while tile.stage_channels > 1 and tile.shared(results=False) > max(
                room, tuning.least_stages_bytes
            ):
                tile = tile._replace(stage_channels=tile.stage_channels // 2)
            yield tile


def tiled_estimates(gpu: Gpu, p: Problem, formula: Formula) -> Iterator[tuple[float, Tiled]]:
    """Each way to launch, with its cycles."""
    tuning = gpu.tuning.tiled
    for tile in _tiles(gpu, p, formula):
        blocks, stages, phases = math.prod(tile.grid.values()), tile.stages, math.prod(tile.phases)
        chunks = p.y.window.taps * p.x.window.taps / phases / tile.strip.taps  # in the average phase
        chunks *= math.prod(tile.reach)
        fixed, looped = tile.fixed_instructions, p.channels.extent * chunks * tile.channel_instructions
        resident = gpu.resident(tile.shared(), tile.resident_blocks)
        for splits in split_choices(gpu, p.partial_bytes, stages, blocks, resident):
            share = ceil_div(stages, splits)
            instructions = fixed + looped * share / max(stages, 1)
            cycles = grid_cycles(gpu, blocks * splits, resident, share, instructions, tuning.issue_shares)
            tail = instructions * (
                tuning.trimmed_tail_blocks if p.trimmed else tuning.phase_tail_blocks * (phases > 1)
            )
            yield cycles + tail + split_cycles(gpu, p.partial_bytes, splits), tile._replace(splits=splits)
