"""Plans for the weight gradient: cuda/l1/weight_tiled.cu and weight_direct.cu."""

from collections.abc import Iterator
from typing import NamedTuple

from cupyops._kernels.l1 import panels
from cupyops._kernels.l1.partials import shared_sum, split_choices, split_cycles
from cupyops._kernels.l1.problem import (
    EXTRA,
    GROUPS,
    MAX_TAPS,
    OUT,
    PACK,
    SOURCE,
    WEIGHT,
    Axis,
    Problem,
    Strip,
    group_extents,
    number,
)
from cupyops._plan.gpu import WARP, Gpu
from cupyops._plan.integers import ceil_div, next_power_of_two
from cupyops._plan.launches import Kernel, Planner, template

PLACES, WARP_STRIPS, WARPS = 8, 4, 4
MMA_CYCLES = 6.5  # for one 16 x 8 x 8 product
BUSY = (0.6, 0.88, 1.0)
MAX_FOLD = 64
DIRECT_PAIRS = 16  # (filter, channel) pairs in a group, up to which a warp's tile of 128 is too empty
DIRECT_BLOCKS = 20  # for each multiprocessor: done before one tile without tensor cores would be
DIRECT_THREADS = 256


def add_products(planner: Planner, problem: Problem, eta: float | None) -> None:
    pairs = problem.outputs.extent * problem.channels.extent
    blocks = pairs * problem.groups[0].extent * ceil_div(problem.strip_count(PLACES), DIRECT_THREADS)
    small = blocks * problem.y.window.taps <= DIRECT_BLOCKS * planner.gpu.multiprocessors
    if pairs <= DIRECT_PAIRS or (small and not _on_tensor_cores(planner.gpu, problem)):
        _direct(planner, problem, eta)
    else:
        turned = problem.transposed()
        short_rows = problem.places(problem.x) <= PLACES // 2 < turned.places(turned.x)
        _tiled(planner, turned if short_rows else problem, eta)


def _on_tensor_cores(gpu: Gpu, problem: Problem) -> bool:
    return problem.dtype == "float32" and gpu.architecture >= 80


class Tile(NamedTuple):
    """A warp has 16 * m filters by 8 * n channels, and a block m_warps by n_warps of those."""

    m: int
    n: int
    m_warps: int
    n_warps: int

    @property
    def filters(self) -> int:
        return 16 * self.m * self.m_warps

    @property
    def channels(self) -> int:
        return 8 * self.n * self.n_warps

    @property
    def teams(self) -> int:
        return WARPS // (self.m_warps * self.n_warps)

    @property
    def strips(self) -> int:
        return self.teams * WARP_STRIPS

    def shared(self, strip: Strip, itemsize: int) -> int:
        stage = panels.panel_size(self.channels, self.strips, strip.slots)
        stage += panels.panel_size(self.filters, self.strips, PLACES)
        stage += 16 * self.strips  # the padding of two crossed panels
        return max(2 * stage, self.teams * self.filters * (self.channels * strip.taps + 1)) * itemsize

    def stage_cycles(self, strip: Strip) -> float:
        """Products and copies overlap only in part."""
        copies = self.strips * (self.channels * strip.slots + self.filters * PLACES) / panels.THREADS
        products = 3 * PLACES // 2 * self.m * self.n * strip.taps
        return 150 + products * MMA_CYCLES + 4 * copies + 10 * (4 * self.m + 3 * self.n)


def _fold(p: Problem) -> int:
    """The y taps that count as channels of their own, where that fills fewer tiles of eight."""
    taps = p.y.window.taps
    return taps if taps <= MAX_FOLD and ceil_div(p.channels.extent * taps, 8) < taps else 1


def _rows(p: Problem) -> int:
    return p.channels.extent * _fold(p)


def _best_tile(gpu: Gpu, p: Problem, strip: Strip) -> Tile:
    """It depends on the layer alone, so that new image and batch sizes compile little."""
    roomy = p.itemsize == 4 and strip.slots <= 16 and _fold(p) == 1
    most_sums = 12 if roomy else MAX_TAPS  # fours, in a thread's registers
    tiles = [
        Tile(m, n, m_warps, n_warps)
        for m, n in ((2, 4), (2, 2), (2, 1), (1, 2), (1, 1))
        for m_warps, n_warps in ((2, 2), (4, 1), (1, 4), (2, 1), (1, 2), (1, 1))
        if m * n * strip.taps <= most_sums
    ]

    def cost(tile: Tile) -> float:
        count = ceil_div(p.outputs.extent, tile.filters) * ceil_div(_rows(p), tile.channels)
        resident = gpu.resident(tile.shared(strip, p.itemsize), 3)
        return count * tile.stage_cycles(strip) / tile.strips * (1 + 0.6 / resident)

    return min((tile for tile in tiles if tile.shared(strip, p.itemsize) <= gpu.shared_per_block), key=cost)


def _stored(p: Problem, which: int, rows: Axis) -> str:
    if p.has_packs(which, rows.extent, rows):
        return template("PackedAcross", p.dtype_of(which))
    return p.stored(which, rows, p.x)


def _extents(p: Problem, strip: Strip, tile: Tile) -> dict[str, int]:
    return {
        "x chunk": ceil_div(p.x.window.taps, strip.taps),
        "y tap": p.y.window.taps // _fold(p),
        "channel tile": ceil_div(_rows(p), tile.channels),
        "filter tile": ceil_div(p.outputs.extent, tile.filters),
        **group_extents(p),
    }


def _timed(gpu: Gpu, p: Problem, strip: Strip) -> Iterator[tuple[float, Tile, int]]:
    """An estimate of the cycles of each tile and number of splits."""
    best = _best_tile(gpu, p, strip)
    # Half the channels leave half the partial results, which counts where there are few pixels.
    for tile in dict.fromkeys((best, best._replace(n_warps=1) if best.m_warps == 2 else best)):
        shared = tile.shared(strip, p.itemsize)
        if shared > gpu.shared_per_block:
            continue
        tiles, resident = number(_extents(p, strip, tile))[1], gpu.resident(shared, 3)
        stages = ceil_div(p.strip_count(PLACES), tile.strips)
        for splits in split_choices(p, stages, tiles, resident * gpu.multiprocessors):
            share = ceil_div(stages, splits)
            instructions = 300 + 100 * tile.m * tile.n * strip.taps + share * tile.stage_cycles(strip)
            cycles = panels.cycles(gpu, tiles * splits, resident, share, instructions, BUSY)
            yield cycles + split_cycles(p, splits), tile, splits


def _tiled(planner: Planner, p: Problem, eta: float | None) -> None:
    gpu, strip, strips = planner.gpu, p.strip(PLACES, packed=True), p.strip_count(PLACES)
    _, tile, splits = min(_timed(gpu, p, strip))
    digits, blocks = number(_extents(p, strip, tile) | {"split": splits})
    order = (*GROUPS, "x chunk", "y tap", "channel tile", "filter tile", "split")
    parameters = p.parameters(strip, [digits[key] for key in order], strips)
    with shared_sum(planner, p.out, p.dtype, splits, eta) as out:
        name = template(
            "adder_weight_tiled",
            p.dtype,
            _on_tensor_cores(gpu, p),
            strip.name,
            PACK if p.has_packs(EXTRA, p.x.window.outputs) else 1,
            *tile,
            _fold(p),
            p.outputs.extent % tile.filters == 0 and _rows(p) % tile.channels == 0,
            _stored(p, SOURCE, p.channels) if _fold(p) == 1 else p.stored(SOURCE, p.channels, p.x),
            p.dtype_of(WEIGHT),
            _stored(p, EXTRA, p.outputs),
            out.dtype,
        )
        planner.launch(
            Kernel("l1/weight_tiled.cu", name, p.wide),
            blocks,
            panels.THREADS,
            tile.shared(strip, p.itemsize),
            parameters,
            out,
            *p.inputs,
        )


def _direct(planner: Planner, p: Problem, eta: float | None) -> None:
    def stride(strides: tuple[int, ...]) -> float:
        return abs(strides[SOURCE]) or float("inf")

    # Lanes follow the fastest axis of x: its channels, or else the axis that the strips do not run along.
    innermost = min(stride(axis.strides) for axis in (p.channels, *p.groups)) < min(
        stride(p.x.strides), stride(p.y.strides)
    )
    if stride(p.x.strides) < stride(p.y.strides) and p.places(p.y) >= PLACES // 2:
        p = p.transposed()
    digits, pairs = number({"channel": p.channels.extent, "filter": p.outputs.extent, **group_extents(p)})
    lanes = min(WARP, next_power_of_two(pairs)) if innermost else 1

    strip, taps = p.strip(7 if p.places(p.x) % 7 == 0 else PLACES), p.y.window.taps
    y_taps = ceil_div(taps, ceil_div(taps, max(1, 128 // p.itemsize // strip.taps)))
    y_taps = min(y_taps, MAX_TAPS)
    extents = {
        "x chunk": ceil_div(p.x.window.taps, strip.taps),
        "y chunk": ceil_div(taps, y_taps),
        "pair tile": ceil_div(pairs, lanes),
    }
    strips, tiles = p.strip_count(strip.places), number(extents)[1]
    # Several strips for each thread pay for the block's sum.
    shares = ceil_div(strips, 4 * DIRECT_THREADS // lanes)
    splits = split_choices(p, shares, tiles, 6 * planner.gpu.multiprocessors)[-1]

    block_digits, blocks = number(extents | {"split": splits})
    ordered = [*(digits[key] for key in (*GROUPS, "channel", "filter")), *block_digits.values()]
    shared = (y_taps * strip.taps + 1) * DIRECT_THREADS // WARP * lanes * p.itemsize
    with shared_sum(planner, p.out, p.dtype, splits, eta) as out:
        name = template(
            "adder_weight_direct", p.dtype, strip.name, y_taps, lanes, *map(p.dtype_of, range(OUT)), out.dtype
        )
        parameters = p.parameters(strip, ordered, strips)
        planner.launch(
            Kernel("l1/weight_direct.cu", name, p.wide),
            blocks,
            DIRECT_THREADS,
            shared,
            parameters,
            out,
            *p.inputs,
        )
