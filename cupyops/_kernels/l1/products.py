"""The weight gradient: choose between its two kernels, and among the ways to launch one."""

from cupyops._kernels.l1 import costs, weight_direct
from cupyops._kernels.l1.partials import shared_sum
from cupyops._kernels.l1.problem import EXTRA, OUT, SOURCE, WEIGHT, Axis, Problem, Sliding
from cupyops._kernels.l1.strips import widest_strip
from cupyops._kernels.l1.weight_tiled import (
    LENGTH,
    MMA_CHANNELS,
    WeightTiled,
    on_tensor_cores,
    weight_estimates,
)
from cupyops._plan.integers import ceil_div
from cupyops._plan.launches import Planner


def add_products(planner: Planner, p: Problem, eta: float | None) -> None:
    p = _taps_as_channels(p)
    gpu, pairs = planner.gpu, p.outputs.extent * p.channels.extent
    direct_blocks = pairs * p.groups[0].extent * ceil_div(p.strip_count(LENGTH), weight_direct.THREADS)
    small = direct_blocks * p.y.window.taps <= gpu.tuning.weight.direct_blocks * gpu.multiprocessors
    best: weight_direct.WeightDirect | WeightTiled
    if pairs <= gpu.tuning.weight.direct_pairs or (small and not on_tensor_cores(gpu, p)):
        best = weight_direct.choose(gpu, p)
    else:
        short_rows = p.phase_extent(p.x) <= LENGTH // 2 < p.phase_extent(p.y)
        best = costs.quickest(weight_estimates(gpu, p.transposed() if short_rows else p))
    with shared_sum(planner, p.out, p.dtype, best.splits, eta) as out:
        best.launch(planner, out)


def _taps_as_channels(p: Problem) -> Problem:
    """For one channel at a stride too long for a strip to share loads, as in a first audio layer."""
    window, strides = p.x.window, p.x.strides
    unpadded = (
        window.padding == 0
        and (window.outputs - 1) * window.stride + (window.taps - 1) * window.dilation < window.pixels
    )
    if (
        p.channels.extent != 1
        or not unpadded
        or widest_strip(p, LENGTH).taps > 1
        or window.taps < MMA_CHANNELS
    ):
        return p
    taps = Axis(window.taps, (strides[SOURCE] * window.dilation, strides[WEIGHT], 0, strides[OUT]))
    x = Sliding.plain(window.outputs, (strides[SOURCE] * window.stride, 0, strides[EXTRA], 0))
    return p._replace(channels=taps, x=x)
