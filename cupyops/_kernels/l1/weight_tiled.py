"""Plans for cuda/l1/weight_tiled.cu: the legal tiles of a weight gradient, and what each costs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cupyops._arrays import Array
from cupyops._kernels.l1.costs import grid_cycles
from cupyops._kernels.l1.loaders import THREADS, tile_size
from cupyops._kernels.l1.parameters import coordinates, group_extents, parameters
from cupyops._kernels.l1.partials import split_choices, split_cycles
from cupyops._kernels.l1.problem import EXTRA, PACK, SOURCE, Axis, Problem
from cupyops._kernels.l1.strips import MAX_TAPS, Strip, widest_strip
from cupyops._plan.gpu import WARP, Gpu
from cupyops._plan.integers import ceil_div
from cupyops._plan.launches import Kernel, Planner, template

LENGTH, WARP_STRIPS = 8, 4
MMA_FILTERS, MMA_CHANNELS = 16, 8
TRANSPOSED_PADDING = 8  # after each strip of a `TransposedTile`
RESIDENT_BLOCKS = 3  # that registers allow in float32
# Along the filters and the channels: a warp's products, and a block's warps.
WARP_PRODUCTS = ((2, 4), (2, 2), (2, 1), (1, 2), (1, 1))
BLOCK_WARPS = ((2, 2), (4, 1), (1, 4), (2, 1), (1, 2), (1, 1))


class WeightTilePolicy(NamedTuple):
    """As in cuda/l1/weight_tiled.cu."""

    strip: Strip
    warp_filters: int
    warp_channels: int
    filters: int
    channels: int
    folded_taps: int
    g_pack: int
    full: bool
    tensor_cores: bool
    resident_blocks: int

    @property
    def name(self) -> str:
        return template("WeightTilePolicy", self.strip.name, *self[1:])


class WeightTiled(NamedTuple):
    """One way to launch the kernel. A warp has m by n products, and a block m_warps by n_warps of those."""

    gpu: Gpu
    problem: Problem
    strip: Strip
    folded_taps: int
    m: int
    n: int
    m_warps: int
    n_warps: int
    splits: int = 1

    @property
    def filters(self) -> int:
        return MMA_FILTERS * self.m * self.m_warps

    @property
    def channels(self) -> int:
        return MMA_CHANNELS * self.n * self.n_warps

    @property
    def slices(self) -> int:
        return THREADS // WARP // (self.m_warps * self.n_warps)

    @property
    def strips(self) -> int:
        return self.slices * WARP_STRIPS

    @property
    def stage_size(self) -> int:
        """Enough for either kind of tile."""
        xs, gs = (
            tile_size(self.channels, self.strips, self.strip.inputs),
            tile_size(self.filters, self.strips, LENGTH),
        )
        return xs + gs + 2 * TRANSPOSED_PADDING * self.strips

    @property
    def shared(self) -> int:
        totals = self.slices * self.filters * (self.channels * self.strip.taps + 1)
        return max(2 * self.stage_size, totals) * self.problem.itemsize

    @property
    def resident(self) -> int:
        return self.gpu.resident(self.shared, RESIDENT_BLOCKS)

    @property
    def grid(self) -> dict[str, int]:
        p = self.problem
        return {
            "x_chunk": ceil_div(p.x.window.taps, self.strip.taps),
            "y_tap": p.y.window.taps // self.folded_taps,
            "channel_tile": ceil_div(p.channels.extent * self.folded_taps, self.channels),
            "filter_tile": ceil_div(p.outputs.extent, self.filters),
            **group_extents(p),
            "split": self.splits,
        }

    @property
    def stage_cycles(self) -> float:
        """Products and copies overlap only in part, so their times add."""
        tuning = self.gpu.tuning.weight
        copies = self.strips * (self.channels * self.strip.inputs + self.filters * LENGTH) / THREADS
        products = 3 * LENGTH // 2 * self.m * self.n * self.strip.taps
        fragments = tuning.filter_fragment * self.m + tuning.channel_fragment * self.n
        return tuning.stage + products * tuning.mma_cycles + tuning.copy * copies + fragments

    @property
    def policy(self) -> WeightTilePolicy:
        p = self.problem
        return WeightTilePolicy(
            strip=self.strip,
            warp_filters=MMA_FILTERS * self.m,
            warp_channels=MMA_CHANNELS * self.n,
            filters=self.filters,
            channels=self.channels,
            folded_taps=self.folded_taps,
            g_pack=PACK if p.has_packs(EXTRA, p.x.window.outputs) else 1,
            full=p.outputs.extent % self.filters == 0
            and p.channels.extent * self.folded_taps % self.channels == 0,
            tensor_cores=on_tensor_cores(self.gpu, p),
            resident_blocks=RESIDENT_BLOCKS if p.itemsize == 4 else 2,
        )

    def launch(self, planner: Planner, out: Array) -> None:
        p = self.problem.writing(out)
        source = (
            _stored(p, SOURCE, p.channels) if self.folded_taps == 1 else p.stored(SOURCE, p.channels, p.x)
        )
        name = template(
            "weight_tiled",
            self.policy.name,
            p.dtype,
            p.types(source=source, extra=_stored(p, EXTRA, p.outputs)),
        )
        struct = parameters(p, self.strip, p.strip_count(LENGTH), coordinates(self.grid))
        kernel, blocks = Kernel("l1/weight_tiled.cu", name, p.wide), math.prod(self.grid.values())
        planner.launch(kernel, blocks, THREADS, self.shared, struct, out, *p.inputs)


def on_tensor_cores(gpu: Gpu, p: Problem) -> bool:
    return p.dtype == "float32" and gpu.tuning.weight.tensor_cores


def _stored(p: Problem, which: int, rows: Axis) -> str:
    if p.has_packs(which, rows.extent, rows):
        return template("Stored", p.dtype_of(which), "ROWS_IN_PACKS")
    return p.stored(which, rows, p.x)


def _tiles(gpu: Gpu, p: Problem) -> list[WeightTiled]:
    """They depend on the layer alone, so that new image and batch sizes compile little."""
    tuning, strip, taps = gpu.tuning.weight, widest_strip(p, LENGTH, packs=True), p.y.window.taps
    folds = taps <= tuning.most_folded_taps and ceil_div(p.channels.extent * taps, MMA_CHANNELS) < taps
    roomy = p.itemsize == 4 and strip.inputs <= tuning.short_fragment_inputs and not folds
    tiles = [
        WeightTiled(gpu, p, strip, taps if folds else 1, m, n, *warps)
        for m, n in WARP_PRODUCTS
        for warps in BLOCK_WARPS
        if m * n * strip.taps <= (tuning.most_products if roomy else MAX_TAPS)
    ]

    def strip_cycles(tile: WeightTiled) -> float:
        count = tile.grid["filter_tile"] * tile.grid["channel_tile"]
        return count * tile.stage_cycles / tile.strips * (1 + tuning.lone_block_penalty / tile.resident)

    best = min((tile for tile in tiles if tile.shared <= gpu.shared_per_block), key=strip_cycles)
    # Half the channels leave half the partial results, which counts where there are few pixels.
    narrower = best._replace(n_warps=1)
    return (
        [narrower, best]
        if best.m_warps == best.n_warps == 2 and narrower.shared <= gpu.shared_per_block
        else [best]
    )


def weight_estimates(gpu: Gpu, p: Problem) -> Iterator[tuple[float, WeightTiled]]:
    """Each way to launch, with its cycles."""
    tuning = gpu.tuning.weight
    for tile in _tiles(gpu, p):
        blocks, stages = math.prod(tile.grid.values()), ceil_div(p.strip_count(LENGTH), tile.strips)
        fixed = tuning.setup + tuning.product_store * tile.m * tile.n * tile.strip.taps
        each_stage, resident = tile.stage_cycles, tile.resident
        for splits in split_choices(gpu, p.partial_bytes, stages, blocks, resident):
            share = ceil_div(stages, splits)
            cycles = grid_cycles(
                gpu, blocks * splits, resident, share, fixed + share * each_stage, tuning.issue_shares
            )
            yield cycles + split_cycles(gpu, p.partial_bytes, splits), tile._replace(splits=splits)
