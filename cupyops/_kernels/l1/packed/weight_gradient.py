"""Plans for cuda/l1/packed/weight_gradient.cu, and the choice between it and the exact kernels."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cupyops._arrays import PACK_BYTES
from cupyops._kernels.l1 import costs
from cupyops._kernels.l1.packed.arrays import (
    can_pack,
    channels_type,
    layout,
    moved_bytes,
    terms,
    workspace_limit,
)
from cupyops._kernels.l1.partials import shared_sum, split_choices, split_cycles
from cupyops._kernels.l1.problem import EXTRA, OUT, SOURCE, WEIGHT, Problem
from cupyops._kernels.l1.window import Window, window_fields
from cupyops._plan.gpu import WARP, Gpu
from cupyops._plan.integers import ceil_div
from cupyops._plan.launches import NARROW_OFFSET, Kernel, Planner, template
from cupyops._plan.packed_tuning import ProductTile
from cupyops._plan.structs import divisors, ints, longs, pack

MOST_TAPS = 3  # along each axis, in a block
MOST_PRODUCTS = 16  # of 16 x 16, in a warp's registers


class Taps(NamedTuple):
    y: int
    x: int
    advance: int  # slots from one position to the next
    spacing: int  # and from one tap to the next
    sample: int  # pixels from one slot to the next

    @classmethod
    def of(cls, y: int, window: Window) -> "Taps":
        """Taps share slots only where they lie close enough for that to save loads."""
        sample = math.gcd(window.stride, window.dilation)
        advance, spacing = window.stride // sample, window.dilation // sample
        if window.taps == 1 or advance > 2 or spacing > 2:
            return cls(y, 1, 1, 1, window.stride)
        return cls(y, ceil_div(window.taps, ceil_div(window.taps, MOST_TAPS)), advance, spacing, sample)

    @property
    def halo(self) -> int:
        return (self.x - 1) * self.spacing


class RoundedProducts(NamedTuple):
    problem: Problem
    tile: ProductTile
    taps: Taps
    splits: int = 1

    @property
    def row_positions(self) -> int:
        """Zeros at the start of a row also serve as those at the end of the row before."""
        window, taps = self.problem.x.window, self.taps
        slots = (window.outputs - 1) * taps.advance + taps.halo + 1
        leading = ceil_div(window.padding, taps.sample) if taps.x == window.taps else 0
        trailing = max(slots - ceil_div(window.padding + window.pixels, taps.sample), 0)
        return max(window.outputs, ceil_div(slots - min(leading, trailing), taps.advance))

    @property
    def positions(self) -> int:
        return self.problem.images.extent * self.problem.y.window.outputs * self.row_positions

    @property
    def slots(self) -> int:
        return self.tile.positions * self.taps.advance

    @property
    def stages(self) -> int:
        return ceil_div(self.positions, (self.slots - 1 - self.taps.halo) // self.taps.advance + 1)

    @property
    def extents(self) -> dict[str, int]:
        """Of the grid, from the fastest. Blocks that read the same pixels are neighbours."""
        p = self.problem
        return {
            "x_chunks": ceil_div(p.x.window.taps, self.taps.x),
            "y_chunks": ceil_div(p.y.window.taps, self.taps.y),
            "channel_tiles": ceil_div(p.channels.extent, self.tile.channels),
            "filter_tiles": ceil_div(p.outputs.extent, self.tile.filters),
            "splits": self.splits,
        }

    @property
    def blocks(self) -> int:
        return self.problem.groups[0].extent * math.prod(self.extents.values())

    @property
    def products(self) -> int:
        return self.tile.m * self.tile.n * self.taps.y * self.taps.x

    @property
    def held(self) -> int:
        """The values that a thread loads for a stage."""
        tile = self.tile
        g_passes = ceil_div(tile.positions * tile.filters, 8 * tile.threads)
        return 8 * (g_passes + self.taps.y * ceil_div(self.slots * tile.channels, 8 * tile.threads))

    @property
    def shared(self) -> int:
        tile, taps = self.tile, self.taps
        stage = tile.filters * (tile.positions | 1) + taps.y * tile.channels * ((self.slots + taps.halo) | 1)
        g_sums = 8 * tile.threads // tile.filters * (tile.filters + 1)
        other_teams = (tile.teams - 1) * tile.filters * tile.channels * taps.y * taps.x
        return 4 * (tile.channels + tile.filters) + max(
            2 * stage * PACK_BYTES // 8, 4 * (g_sums + other_teams)
        )

    def resident(self, gpu: Gpu) -> int:
        """The blocks whose sums and loads fit in a multiprocessor's registers."""
        tuning = gpu.tuning.packed.products
        registers = max(8 * self.products + self.held + tuning.spare_registers, tuning.least_registers)
        return 0 if registers > 255 else 2**16 // (self.tile.threads * registers)

    def cycles(self, gpu: Gpu) -> float:
        p, tile, packed, tuning = self.problem, self.tile, gpu.tuning.packed, gpu.tuning.packed.products
        stages, scale = ceil_div(self.stages, self.splits), tile.threads // (4 * WARP)
        each_stage = tuning.stage + tuning.product * self.products * tile.steps + tuning.load * self.held
        warp = tuning.setup + tuning.product_store * self.products + stages * each_stage
        resident = gpu.resident(self.shared, self.resident(gpu))
        shares = [
            tuning.issue_shares[min(n * scale, len(tuning.issue_shares)) - 1] for n in range(1, resident + 1)
        ]
        summing = costs.grid_cycles(gpu, self.blocks, resident, stages, warp * scale, shares)
        moving = moved_bytes(p) / packed.memory_bytes_per_cycle
        return max(summing, moving) + tuning.launch_cycles + split_cycles(gpu, p.partial_bytes, self.splits)

    def launch(self, planner: Planner, eta: float | None) -> None:
        """The weight and the result must be dense, with the channels innermost; the weight in float32."""
        p, tile = self.problem, self.tile
        struct = pack(
            {
                "input": layout(p, SOURCE, p.channels),
                "g": layout(p, EXTRA, p.outputs),
                "split_stride": longs(p.out.size),
                "y": window_fields(p.y.window),
                "x": window_fields(p.x.window),
                "images": ints(p.images.extent),
                "filters": ints(p.outputs.extent),
                "channels": ints(p.channels.extent),
                "sample": ints(self.taps.sample),
                "stages": ints(self.stages),
                "row_positions": divisors(self.row_positions),
                "row_slots": divisors(self.row_positions * self.taps.advance),
                "rows": divisors(p.y.window.outputs),
                **{name: divisors(extent) for name, extent in self.extents.items()},
            }
        )
        with shared_sum(planner, p.out, p.dtype, self.splits, eta) as out:
            in_pairs = all(
                p.writing(out).has_packs(which, p.channels.extent, p.channels, 2) for which in (WEIGHT, OUT)
            )
            name = template(
                "weight_gradient",
                template("ProductTile", *tile, self.resident(planner.gpu)),
                template("Taps", *self.taps[:-1]),
                2 if in_pairs else 1,
                channels_type(p, SOURCE, p.channels),
                channels_type(p, EXTRA, p.outputs),
                out.dtype,
            )
            kernel = Kernel("l1/packed/weight_gradient.cu", name, p.wide)
            planner.launch(kernel, self.blocks, tile.threads, self.shared, struct, out, *p.inputs)


def choose_rounded(gpu: Gpu, p: Problem, copies: int) -> RoundedProducts | None:
    """The quickest tile, or None if the exact kernels are, which need no `copies` of the weight's size."""
    if not can_pack(p):
        return None
    tuning = gpu.tuning.packed
    summing = terms(p) / tuning.exact_products_per_cycle / gpu.multiprocessors
    exact = max(summing, moved_bytes(p) / tuning.memory_bytes_per_cycle) + 2 * tuning.launch_cycles
    copying = copies * (tuning.launch_cycles / 2 + 2 * p.partial_bytes / tuning.memory_bytes_per_cycle)
    room = workspace_limit(p) - copies * p.partial_bytes
    estimates: list[tuple[float, RoundedProducts | None]] = [(exact, None)]
    estimates += (
        (cycles + copying, c) for cycles, c in _estimates(gpu, p) if c.splits * p.partial_bytes <= room
    )
    return costs.quickest(estimates)


def _estimates(gpu: Gpu, p: Problem) -> Iterator[tuple[float, RoundedProducts]]:
    y_taps = ceil_div(p.y.window.taps, ceil_div(p.y.window.taps, MOST_TAPS))
    for tile in gpu.tuning.packed.products.tiles:
        for taps in {Taps.of(n, p.x.window): None for n in (1, y_taps)}:
            whole = RoundedProducts(p, tile, taps)
            fits = (
                whole.products <= MOST_PRODUCTS
                and whole.resident(gpu)
                and whole.shared <= gpu.shared_per_block
            )
            if not fits or max(whole.positions * taps.advance, whole.blocks) > NARROW_OFFSET:
                continue
            resident = gpu.resident(whole.shared, whole.resident(gpu))
            for splits in split_choices(gpu, p.partial_bytes, whole.stages, whole.blocks, resident):
                split = whole._replace(splits=splits)
                yield split.cycles(gpu), split
