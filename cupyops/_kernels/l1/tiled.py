"""Plans for cuda/l1/tiled.cu."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cupyops._arrays import Array
from cupyops._kernels.l1 import panels
from cupyops._kernels.l1.panels import THREADS
from cupyops._kernels.l1.partials import split_choices, split_cycles
from cupyops._kernels.l1.problem import (
    EXTRA,
    GROUPS,
    MAX_EXTENT,
    OUT,
    PACK,
    SOURCE,
    WEIGHT,
    Problem,
    Strip,
    Term,
    group_extents,
    number,
)
from cupyops._plan.gpu import RESERVED_BYTES, Gpu
from cupyops._plan.integers import ceil_div, next_power_of_two, round_up
from cupyops._plan.launches import Kernel, Planner, template

PLACES = (8, 7, 4)  # 7 divides the rows of ImageNet networks
MAX_ROWS = 16
SCATTERED = 16  # times as dear as a coalesced access
TURN_INSTRUCTIONS = 1000  # that a block must have, for the next to wait its turn
BUSY = (0.85, 0.97, 1.0, 1.0)


class Tiled(NamedTuple):
    problem: Problem
    term: Term
    strip: Strip
    out_width: int  # of the result's packs
    outputs: int  # for a thread
    lanes: int
    rows: int
    splits: int = 1

    @property
    def strips(self) -> int:
        return THREADS // self.lanes

    @property
    def tile_outputs(self) -> int:
        return round_up(self.outputs, 4) * self.lanes

    @property
    def resident(self) -> int:
        """The blocks that registers allow, given how many the sums and anchors take."""
        places = self.strip.places // (self.strip.period if self.strip.taps == 1 else 1)
        held = places * self.outputs * (1 + self.term.anchored) * self.problem.itemsize // 4
        if self.problem.itemsize > 4:
            return 4 if held <= 32 else 2
        few_slots = self.phases[0] > 1 and self.strip.slots <= 8
        return 4 if held <= (56 if few_slots else 32) else 3 if held <= 64 else 2

    @property
    def origin_bytes(self) -> int:
        return 16 * self.strips

    @property
    def stage_bytes(self) -> int:
        weights = self.rows * panels.row_pitch(self.strip.taps * self.tile_outputs)
        return (panels.panel_size(self.rows, self.strips, self.strip.slots) + weights) * self.problem.itemsize

    @property
    def shared(self) -> int:
        results = panels.panel_size(self.tile_outputs, self.strips, self.strip.places)
        return self.origin_bytes + max(2 * self.stage_bytes, results * self.problem.itemsize)

    @property
    def stages(self) -> int:
        p = self.problem
        return ceil_div(p.channels.extent, self.rows) * p.taps(p.y) * ceil_div(p.taps(p.x), self.strip.taps)

    @property
    def phases(self) -> tuple[int, int]:
        p = self.problem
        return (1, 1) if p.one_phase_works else (p.phases(p.x), p.phases(p.y))

    def grid(self) -> tuple[dict[str, tuple[int, int]], int]:
        """Blocks that read the same source are neighbours."""
        p = self.problem
        return number(
            {
                "output tile": ceil_div(p.outputs.extent, self.tile_outputs),
                "strip tile": ceil_div(p.strip_count(self.strip.places), self.strips),
                "split": self.splits,
                **group_extents(p),
                **dict(zip(("x phase", "y phase"), self.phases, strict=True)),
            }
        )

    def row_instructions(self) -> float:
        """A thread's, for one channel at one chunk of taps."""
        p, strip = self.problem, self.strip
        # With no taps to use the rest, a few rows across the channels waste most of what they fetch.
        waste = max(1, MAX_ROWS / self.rows) ** 1.5 if p.one_tap and p.across(SOURCE, p.channels, p.x) else 1
        waste = SCATTERED if p.scattered(SOURCE, p.channels, p.x) else waste
        copies = 6 * waste * self.strips * strip.slots / strip.width + 12 * self.tile_outputs * strip.taps
        reads = (strip.slots + strip.taps * self.outputs) / 4
        terms = strip.places * self.outputs * strip.taps / strip.period
        return terms * self.term.instructions + copies / THREADS + reads + 80 / self.rows

    def launch(self, planner: Planner, out: Array) -> None:
        p = self.problem._replace(arrays=(*self.problem.inputs, out))
        if self.stages > MAX_EXTENT:
            raise ValueError("the sums are too large for one call on the GPU; split them")
        name = template(
            "adder_tiled",
            self.term.name,
            p.direction,
            p.dtype,
            self.strip.name,
            self.outputs,
            self.lanes,
            self.rows,
            self.out_width,
            p.channels.extent % self.rows == 0 and p.outputs.extent % self.tile_outputs == 0,
            self.resident,
            p.stored(SOURCE, p.channels, p.x),
            p.stored(WEIGHT, p.channels, p.outputs),
            p.dtype_of(EXTRA),
            p.stored(OUT, p.outputs, p.x),
        )
        digits, blocks = self.grid()
        takes_turns = self.stages / self.splits * self.rows * self.row_instructions() >= TURN_INSTRUCTIONS
        digits["turn"] = planner.gpu.multiprocessors, blocks if takes_turns else 1
        order = (*GROUPS, "output tile", "strip tile", "split", "x phase", "y phase", "turn")
        parameters = p.parameters(
            self.strip, [digits[key] for key in order], p.strip_count(self.strip.places)
        )
        kernel = Kernel("l1/tiled.cu", name, p.wide)
        shared = planner.gpu.padded(self.shared, self.resident + 1)  # a variant may need fewer registers
        planner.launch(kernel, blocks, THREADS, shared, parameters, out, *p.inputs)


def _strip(problem: Problem, term: Term, places: int) -> tuple[Strip, int]:
    """And the width of the result's packs. Where both sides could have packs, both or neither do."""
    width = math.gcd(places, PACK)
    if width == 1 or (places == PACK and problem.taps(problem.x) > 2):  # or halos would triple the strip
        return problem.strip(places), 1
    arrays = (OUT, EXTRA) if term.anchored else (OUT,)
    phased = problem.phases(problem.x) > 1
    results = not phased and all(
        problem.has_packs(which, problem.extent(problem.x), width=width) for which in arrays
    )
    strip = problem.strip(places, packed=results or phased)
    missed = width == PACK and strip.width == 1 and strip.sample * problem.x.strides[SOURCE] == 1
    return strip, width if results and not missed else 1


def _lengths(p: Problem) -> list[tuple[Problem, int]]:
    """The places that a strip may have, each with the form of the problem that it walks."""
    both = p.interleaved()
    if not both.x.interleaved:
        return [(p, places) for places in PLACES]
    if p.itemsize > 4:
        return [(both, 8)]
    # The source of 14 places is not in packs, so with several taps they gain nothing on the 7 of one phase.
    return [(both, 16), (both, 14) if p.one_tap else (p, 7), (both, 8)]


def _tilings(gpu: Gpu, problem: Problem, term: Term) -> Iterator[Tiled]:
    """Two tiles for each strip at most, so that a layer compiles few variants whatever its input."""
    extent, single = problem.outputs.extent, problem.itemsize == 4
    # Phases differ in length, and even out better over more blocks.
    large = extent > 16 and single and (problem.direction != "PHASED" or problem.one_phase_works)
    # Gradients with one tap have small stages, and few blocks to hide the barriers between them.
    most_rows = MAX_ROWS * (2 if single and term.anchored and problem.one_tap else 1)
    for p, places in _lengths(problem):
        strip, out_width = _strip(p, term, places)
        # With one tap, blocks are short, and two alone do not hide each other's wait for anchors.
        short = places == 4 * strip.period
        choices = (8,) if short else (4,) if term.anchored and p.one_tap else (8, 4)
        for outputs in choices if large else (min(extent, 4),):
            # More lanes share each strip where strips are dear to copy.
            most_lanes = 8 if outputs < 8 or (strip.width == 1 and strip.slots >= strip.taps * 5) else 4
            lanes = min(most_lanes, next_power_of_two(ceil_div(extent, outputs)))
            rows = min(most_rows, next_power_of_two(p.channels.extent))
            tile = Tiled(p, term, strip, out_width, outputs, lanes, rows)
            room = min(gpu.staging_bytes // tile.resident - RESERVED_BYTES, gpu.shared_per_block)
            while tile.rows > 1 and tile.origin_bytes + 2 * tile.stage_bytes > max(room, 40 * 1024):
                tile = tile._replace(rows=tile.rows // 2)
            yield tile


def timed_tilings(gpu: Gpu, p: Problem, term: Term) -> Iterator[tuple[float, Tiled]]:
    """Each way to launch, with an estimate of its cycles."""
    for tile in _tilings(gpu, p, term):
        blocks, stages, phases = tile.grid()[1], tile.stages, tile.phases[0] * tile.phases[1]
        chunks = p.y.window.taps * p.x.window.taps / phases / tile.strip.taps  # in the average phase
        work = p.channels.extent * chunks * tile.row_instructions()
        each_sum = 3 if tile.out_width > 1 else 7 * (SCATTERED if p.scattered(OUT, p.outputs, p.x) else 1)
        if tile.phases[0] > 1 and not p.across(OUT, p.outputs, p.x):
            each_sum *= 3  # each block fills a part of every sector
        setup = 400 + tile.strip.places * tile.outputs * each_sum * (1 + term.anchored)
        setup += 10 * tile.strip.places * term.anchored  # a long strip's anchors coalesce worse
        resident = gpu.resident(tile.shared, tile.resident)
        for splits in split_choices(p, stages, blocks, resident * gpu.multiprocessors):
            share = ceil_div(stages, splits)
            instructions = setup + work * share / max(stages, 1)
            unevenness = instructions / 2 if phases > 1 else 0
            cycles = panels.cycles(gpu, blocks * splits, resident, share, instructions, BUSY)
            yield cycles + unevenness + split_cycles(p, splits), tile._replace(splits=splits)
