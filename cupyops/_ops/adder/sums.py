"""Plans for cuda/adder/tiled.cu and direct.cu: list the ways to cover a problem, and take the quickest."""

from collections.abc import Iterator
from typing import NamedTuple

from cupyops._arrays import Array
from cupyops._ops.adder import panels
from cupyops._ops.adder.panels import THREADS
from cupyops._ops.adder.partials import shared_sum, split_choices, split_cycles
from cupyops._ops.adder.problem import (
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
from cupyops._runtime.plan import WARP, Gpu, Kernel, Planner, ceil_div, next_power_of_two, round_up, template

SHARED_BYTES = 192 * 1024  # for all resident blocks; copies in flight need the rest of an H100's L1 cache
PLACES = (8, 7, 4)  # 7 divides the rows of ImageNet networks
MAX_ROWS = 16
DIRECT_PLACES = (8, 7, 14, 16)
DIRECT_OUTPUTS = 4  # with more than this many, tiles win unless they would be nearly empty


class Tiled(NamedTuple):
    problem: Problem
    strip: Strip
    out_width: int  # of the result's packs
    outputs: int  # for a thread
    lanes: int
    rows: int
    resident: int  # blocks that registers allow
    splits: int = 1

    @property
    def strips(self) -> int:
        return THREADS // self.lanes

    @property
    def tile_outputs(self) -> int:
        return round_up(self.outputs, 4) * self.lanes

    @property
    def stage_bytes(self) -> int:
        weights = self.rows * panels.row_pitch(self.strip.taps * self.tile_outputs)
        return (panels.panel_size(self.rows, self.strips, self.strip.slots) + weights) * self.problem.itemsize

    @property
    def shared(self) -> int:
        results = panels.panel_size(self.tile_outputs, self.strips, self.strip.places)
        return 16 * self.strips + max(2 * self.stage_bytes, results * self.problem.itemsize)

    @property
    def stages(self) -> int:
        p = self.problem
        return ceil_div(p.channels.extent, self.rows) * p.taps(p.y) * ceil_div(p.taps(p.x), self.strip.taps)

    def grid(self) -> tuple[dict[str, tuple[int, int]], int]:
        """Blocks that read the same source are neighbours."""
        p = self.problem
        return number(
            {
                "output tile": ceil_div(p.outputs.extent, self.tile_outputs),
                "strip tile": ceil_div(p.strip_count(self.strip.places), self.strips),
                "split": self.splits,
                **group_extents(p),
                "x phase": 1 if p.one_phase_works else p.phases(p.x),
                "y phase": 1 if p.one_phase_works else p.phases(p.y),
            }
        )


class Direct(NamedTuple):
    problem: Problem
    strip: Strip

    def grid(self) -> tuple[dict[str, tuple[int, int]], int]:
        """Threads follow the result's memory order."""
        p = self.problem
        axes = {
            "y": (p.extent(p.y), p.y.strides),
            "x phase": (p.phases(p.x), p.x.strides),
            "strip": (ceil_div(p.places(p.x), self.strip.places), p.x.strides),
            "output": p.outputs,
            "image": p.images,
            **dict(zip(GROUPS, p.groups, strict=True)),
        }
        return number(
            {name: axes[name][0] for name in sorted(axes, key=lambda name: abs(axes[name][1][OUT]))}
        )


def _packed_strip(problem: Problem, term: Term) -> tuple[Strip, int]:
    """Eight places, and the width of the result's packs. Where both sides could have packs, both or neither do."""
    arrays = (OUT, EXTRA) if term.anchored else (OUT,)
    results = all(problem.has_packs(which, problem.extent(problem.x)) for which in arrays)
    strip = problem.strip(8, packed=results or problem.direction == "PHASED")
    missed = strip.width == 1 and strip.sample * problem.x.strides[SOURCE] == 1
    return strip, PACK if results and not missed else 1


def _tilings(gpu: Gpu, problem: Problem, term: Term) -> Iterator[Tiled]:
    """Two tiles for each strip at most, so that a layer compiles few variants whatever its input."""
    extent, words = problem.outputs.extent, problem.itemsize // 4
    for places in PLACES:
        strip, out_width = _packed_strip(problem, term) if places == 8 else (problem.strip(places), 1)
        for outputs in (8, 4) if extent > 16 and words == 1 else (max(1, min(extent, 4)),):
            # More lanes share each strip where strips are dear to copy.
            most_lanes = 8 if outputs < 8 or (strip.width == 1 and strip.slots >= strip.taps * 5) else 4
            lanes = min(most_lanes, next_power_of_two(ceil_div(extent, outputs)))
            held = round_up(outputs, 4) * words * (1 + term.anchored)  # registers for each place
            resident = 4 if held <= 4 else 3 if held <= 8 else 2
            rows = min(MAX_ROWS, next_power_of_two(problem.channels.extent))
            tile = Tiled(problem, strip, out_width, outputs, lanes, rows, resident)
            while tile.rows > 1 and 2 * tile.stage_bytes > min(
                SHARED_BYTES // resident, gpu.shared_per_block - 2048
            ):
                tile = tile._replace(rows=tile.rows // 2)
            yield tile


def _timed_tilings(gpu: Gpu, problem: Problem, term: Term) -> Iterator[tuple[float, Tiled | Direct]]:
    p = problem
    phases = 1 if p.one_phase_works else p.phases(p.y) * p.phases(p.x)
    taps = p.y.window.taps * p.x.window.taps / phases  # for the average phase
    for tile in _tilings(gpu, problem, term):
        strip, blocks, stages = tile.strip, tile.grid()[1], tile.stages
        sums = strip.places * tile.outputs
        copies = tile.strips * strip.slots / strip.width + tile.tile_outputs * strip.taps
        row = (
            sums * strip.taps * term.instructions
            + 6 * copies / THREADS
            + (strip.slots + strip.taps * tile.outputs) / 4
            + 4
        )
        work = p.channels.extent * taps / strip.taps * (row + 80 / tile.rows)
        setup = 400 + sums * (2 if tile.out_width > 1 else 5) * (1 + term.anchored)
        resident = panels.resident_blocks(gpu, tile.shared, tile.resident)
        for splits in split_choices(p, stages, blocks, resident * gpu.multiprocessors):
            share = ceil_div(stages, splits)
            time = panels.cycles(gpu, blocks * splits, resident, share, setup + work * share / max(stages, 1))
            yield time + split_cycles(p, splits), tile._replace(splits=splits)


def _timed_direct(gpu: Gpu, problem: Problem, term: Term) -> Iterator[tuple[float, Tiled | Direct]]:
    p = problem
    # Strips along the fastest axis spread a warp's loads over many cache lines.
    others = [(p.extent(p.y), p.y.strides), p.outputs, p.images, *p.groups]
    scattered = not any(
        extent > 1 and abs(strides[OUT]) < abs(p.x.strides[OUT]) for extent, strides in others
    )
    for places in DIRECT_PLACES:
        direct = Direct(p, p.strip(places))
        strip, threads = direct.strip, direct.grid()[1]
        steps = p.channels.extent * p.taps(p.y) * ceil_div(p.taps(p.x), strip.taps)
        step = (
            30
            + (strip.slots + strip.taps) * (20 if scattered else 6)
            + places * strip.taps * term.instructions
        )
        issuing = threads / (4 * WARP * gpu.multiprocessors) * (250 + steps * step)
        if threads <= MAX_EXTENT:
            yield max(issuing, (steps + 3) * panels.LOAD_CYCLES / 2), direct


def add_sums(planner: Planner, term: Term, *forms: Problem) -> None:
    """Launch the quickest of several forms of one problem, whose result is dense."""
    timed: list[tuple[float, Tiled | Direct]] = []
    for form in forms:
        turned = form.transposed()
        timed += _timed_tilings(planner.gpu, form, term)
        # Strips across the rows waste less of a very short row, but coalesce worse.
        if form.places(form.x) < PLACES[-1] < turned.places(turned.x):
            timed += _timed_tilings(planner.gpu, turned, term)
        if form.outputs.extent <= DIRECT_OUTPUTS or form.strip_count(1) <= WARP:
            timed += [*_timed_direct(planner.gpu, form, term), *_timed_direct(planner.gpu, turned, term)]
    _, best = min(timed, key=lambda pair: pair[0])
    if isinstance(best, Direct):
        _launch_direct(planner, term, best)
    else:
        with shared_sum(planner, best.problem.arrays[OUT], best.problem.dtype, best.splits) as out:
            _launch_tiled(planner, term, best, out)


def _launch_tiled(planner: Planner, term: Term, tile: Tiled, out: Array) -> None:
    p, strip = tile.problem._replace(arrays=(*tile.problem.arrays[:OUT], out)), tile.strip
    if tile.stages > MAX_EXTENT:
        raise ValueError("the sums are too long for one call on the GPU; split them")
    name = template(
        "adder_tiled",
        term.name,
        p.direction,
        p.dtype,
        strip.name,
        tile.outputs,
        tile.lanes,
        tile.rows,
        tile.out_width,
        p.channels.extent % tile.rows == 0 and p.outputs.extent % tile.tile_outputs == 0,
        tile.resident,
        p.stored(SOURCE, p.channels, p.x),
        p.stored(WEIGHT, p.channels, p.outputs),
        p.dtype_of(EXTRA),
        p.stored(OUT, p.outputs, p.x),
    )
    digits, blocks = tile.grid()
    order = (*GROUPS, "output tile", "strip tile", "split", "x phase", "y phase")
    parameters = p.parameters(strip, [digits[key] for key in order], p.strip_count(strip.places))
    planner.launch(
        Kernel("adder/tiled.cu", name, p.wide), blocks, THREADS, tile.shared, parameters, out, *p.arrays[:OUT]
    )


def _launch_direct(planner: Planner, term: Term, direct: Direct) -> None:
    p, (digits, threads) = direct.problem, direct.grid()
    name = template(
        "adder_direct", term.name, p.direction, p.dtype, direct.strip.name, *map(p.dtype_of, range(4))
    )
    order = (*GROUPS, "y", "strip", "x phase", "output", "image")
    parameters = p.parameters(direct.strip, [digits[key] for key in order], threads)
    kernel = Kernel("adder/direct.cu", name, p.wide)
    planner.launch(kernel, ceil_div(threads, THREADS), THREADS, 0, parameters, p.arrays[OUT], *p.arrays[:OUT])
