"""Tiles for cuda/lrn/tiled.cu: list those that fit, and take the one with the least work."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from cupyops import _dtypes
from cupyops._arrays import PACK_BYTES
from cupyops._kernels.lrn.problem import Problem
from cupyops._plan.gpu import WARP, Gpu
from cupyops._plan.integers import ceil_div, round_up

THREADS = 256
REGISTERS = 2**16  # in a multiprocessor


class Tile(NamedTuple):
    problem: Problem
    run: int  # channels in an item
    runs: int
    images: int
    owned: int  # columns

    @property
    def whole_rows(self) -> bool:
        return self.owned == self.problem.columns

    @property
    def columns(self) -> int:
        return self.owned if self.whole_rows else self.owned + self.problem.width - 1

    @property
    def row_packs(self) -> int:
        return ceil_div(self.columns + self.problem.width - 1, self.problem.width)

    @property
    def pitch(self) -> int:
        least = self.row_packs * self.problem.width
        return self.owned if self.whole_rows else least + self.problem.columns % self.problem.width

    @property
    def items(self) -> int:
        return self.images * self.runs * self.columns

    @property
    def segments(self) -> str:
        return "WHOLE" if self.whole_rows else "SHORT" if self.items <= THREADS else "LONG"

    @property
    def threads(self) -> int:
        if self.segments == "SHORT":
            return round_up(
                self.row_packs * self.problem.width, WARP
            )  # enough to span a pack's worth of rows
        return round_up(ceil_div(self.items, ceil_div(self.items, THREADS)), WARP)

    def most_resident(self, gpu: Gpu) -> int:
        """The blocks that registers and threads allow."""
        tuning = gpu.tuning.lrn
        registers = tuning.gradient_registers if self.problem.gradient else tuning.forward_registers
        return min(REGISTERS // registers, gpu.tuning.multiprocessor_threads) // self.threads

    @property
    def grain(self) -> int:
        return 0 if self.run == self.problem.channels else math.gcd(self.run, self.problem.channels)

    @property
    def counts(self) -> tuple[int, int]:
        """The tiles along the columns, and along the channels."""
        return ceil_div(self.problem.columns, self.owned), ceil_div(
            self.problem.channels, self.runs * self.run
        )

    @property
    def regions(self) -> tuple[int, int, int]:
        """The bytes of shared memory for x, grad_output and the result."""
        p = self.problem
        reach = p.before + p.after

        def region(halo: int, dtype: str) -> int:
            rows = self.images * min(p.channels, self.runs * self.run + halo)
            return round_up((rows * self.pitch + 2 * p.width) * _dtypes.ITEMSIZE[dtype], PACK_BYTES)

        _, x, g = p.types
        out = 0 if self.runs == 1 and p.same_alignment else region(0, x)
        return (region(2 * reach, x), region(reach, g), out) if p.gradient else (region(reach, x), 0, out)

    def cost(self, gpu: Gpu) -> float:
        """The work for an image, in steps of one thread along the channels."""
        p, tuning = self.problem, gpu.tuning.lrn
        halo = (p.before + p.after) * (1.0 if p.gradient else tuning.forward_halo) if self.grain else 0
        steps = (self.run + halo) * (tuning.fine_grain_factor if 0 < self.grain < 4 else 1) + tuning.item
        work = (
            round_up(self.items, WARP) * steps * max(1.0, self._bank_conflicts() / tuning.free_bank_conflicts)
        )
        # Each long segment has a setup of its own, in every thread.
        segments = (3 if p.gradient else 2) * (self.run + halo) if self.segments == "LONG" else 0
        setup = (tuning.setup + tuning.segment * segments) * (self.threads + WARP)
        # Few blocks, or few threads, hide little of each other's waits.
        resident = gpu.resident(sum(self.regions), self.most_resident(gpu))
        exposed = (
            1 + tuning.lone_block_penalty / resident + tuning.exposed_threads / (resident * self.threads)
        )
        return math.prod(self.counts) / self.images * (work + setup) * exposed

    def _bank_conflicts(self) -> int:
        if self.columns >= WARP:
            return 1
        words = set()
        for item in range(min(WARP, self.items)):
            image, run = divmod(item // self.columns, self.runs)
            element = (image * self.problem.channels + run * self.run) * self.pitch + item % self.columns
            words.add(element * self.problem.itemsize // 4)
        return max(Counter(word % WARP for word in words).values())


def tiles(gpu: Gpu, problem: Problem) -> Iterator[Tile]:
    channels, columns, width = problem.channels, problem.columns, problem.width
    tuning = gpu.tuning.lrn
    longest = tuning.longest_run_channels // (2 if problem.itemsize == 8 else 1)
    lengths = {min(channels, run) for run in (longest // 4, longest // 2, longest)}
    if columns < WARP:
        lengths |= {run + 1 for run in lengths if run < channels}  # odd runs start in different banks
    for run in sorted(lengths):
        all_runs = ceil_div(channels, run)
        for items in (*range(2 * WARP, THREADS, WARP), *(THREADS * n for n in tuning.thread_items)):
            if columns <= items:
                runs = min(all_runs, items // columns)
                images = items // (runs * columns) if runs == all_runs else 1
                yield Tile(problem, run, ceil_div(all_runs, ceil_div(all_runs, runs)), images, columns)
            else:
                owned = round_up(ceil_div(columns, ceil_div(columns, items - width)), width)
                yield Tile(problem, run, 1, 1, owned)


@functools.lru_cache(256)
def best_tile(gpu: Gpu, problem: Problem) -> Tile:
    fitting = (tile for tile in tiles(gpu, problem) if sum(tile.regions) <= gpu.tuning.lrn.tile_bytes)
    return min(fitting, key=lambda tile: tile.cost(gpu))
