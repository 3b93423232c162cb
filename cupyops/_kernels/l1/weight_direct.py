"""Plans for cuda/l1/weight_direct.cu."""

import math
from typing import NamedTuple

from cupyops._arrays import Array
from cupyops._kernels.l1.parameters import coordinates, group_extents, parameters
from cupyops._kernels.l1.partials import split_choices
from cupyops._kernels.l1.problem import SOURCE, Axis, Problem, Sliding
from cupyops._kernels.l1.strips import MAX_TAPS, Strip, widest_strip
from cupyops._plan.gpu import WARP, Gpu
from cupyops._plan.integers import ceil_div, next_power_of_two
from cupyops._plan.launches import Kernel, Planner, template

THREADS = 256


class WeightDirectPolicy(NamedTuple):
    """As in cuda/l1/weight_direct.cu."""

    strip: Strip
    y_taps: int
    pairs: int

    @property
    def name(self) -> str:
        return template("WeightDirectPolicy", self.strip.name, *self[1:])


class WeightDirect(NamedTuple):
    """One way to launch the kernel."""

    problem: Problem
    policy: WeightDirectPolicy
    splits: int = 1

    @property
    def grid(self) -> dict[str, int]:
        p, policy = self.problem, self.policy
        return {
            "x_chunk": ceil_div(p.x.window.taps, policy.strip.taps),
            "y_chunk": ceil_div(p.y.window.taps, policy.y_taps),
            "pair_tile": ceil_div(math.prod(_pairs(p).values()), policy.pairs),
            "split": self.splits,
        }

    @property
    def shared_size(self) -> int:
        return (self.policy.y_taps * self.policy.strip.taps + 1) * THREADS // WARP * self.policy.pairs

    def launch(self, planner: Planner, out: Array) -> None:
        p, strip = self.problem.writing(out), self.policy.strip
        name = template("weight_direct", self.policy.name, p.dtype, p.types())
        struct = parameters(
            p, strip, p.strip_count(strip.length), coordinates(_pairs(p)) | coordinates(self.grid)
        )
        kernel, blocks = Kernel("l1/weight_direct.cu", name, p.wide), math.prod(self.grid.values())
        planner.launch(kernel, blocks, THREADS, self.shared_size * p.itemsize, struct, out, *p.inputs)


def _pairs(p: Problem) -> dict[str, int]:
    return {"channel": p.channels.extent, "filter": p.outputs.extent, **group_extents(p)}


def _finest(*axes: Axis | Sliding) -> float:
    return min(abs(axis.strides[SOURCE]) or math.inf for axis in axes)


def choose(gpu: Gpu, p: Problem) -> WeightDirect:
    tuning = gpu.tuning.weight
    # Threads follow the fastest axis of x: its channels, or else one that the strips do not run along.
    channels_innermost = _finest(p.channels, *p.groups) < _finest(p.x, p.y)
    pairs = min(WARP, next_power_of_two(math.prod(_pairs(p).values()))) if channels_innermost else 1
    # A strip that does not run along the taps shares no loads.
    shares_loads = p.y.window.taps > 1 or p.one_tap
    if _finest(p.x) < _finest(p.y) and p.phase_extent(p.y) >= 4 and shares_loads:  # half a strip
        p = p.transposed()

    along_row = pairs == 1 and _finest(p.x) < _finest(p.y)  # odd strips then start in different banks
    strip, taps = widest_strip(p, 7 if along_row or p.phase_extent(p.x) % 7 == 0 else 8), p.y.window.taps
    y_chunks = ceil_div(taps, max(1, tuning.direct_sum_bytes // p.itemsize // strip.taps))
    direct = WeightDirect(p, WeightDirectPolicy(strip, min(ceil_div(taps, y_chunks), MAX_TAPS), pairs))
    shares = ceil_div(p.strip_count(strip.length), tuning.direct_thread_strips * THREADS // pairs)
    blocks = math.prod(direct.grid.values())
    splits = split_choices(gpu, p.partial_bytes, shares, blocks, tuning.direct_resident_blocks)[-1]
    return direct._replace(splits=splits)
