"""Plans for cuda/l1/direct.cu: the legal ways to lay out its tasks, and what each costs."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from cupyops import _dtypes
from cupyops._arrays import Array
from cupyops._kernels.l1.formulas import Formula
from cupyops._kernels.l1.parameters import GROUPS, coordinates, parameters
from cupyops._kernels.l1.partials import split_choices, split_cycles
from cupyops._kernels.l1.problem import EXTRA, MAX_EXTENT, OUT, SOURCE, WEIGHT, Axis, Problem
from cupyops._kernels.l1.strips import MAX_TAPS, Strip, widest_strip
from cupyops._plan.gpu import WARP, Gpu
from cupyops._plan.integers import ceil_div
from cupyops._plan.launches import Kernel, Planner, template

THREADS = 128
LENGTHS = (8, 7, 14, 16)  # of a strip
LONG_LENGTH = 15  # with a long chunk of taps; odd, so that strips along a row start in different banks
ONE_TAP_LENGTHS = (1, 2, 4, 8, 16)
TASK_THREADS = (1, 8, WARP)
LINE_BYTES = 128


class DirectPolicy(NamedTuple):
    """As in cuda/l1/direct.cu."""

    strip: Strip
    direction: str
    one_tap: bool
    task_threads: int
    unroll: int
    trimmed: bool

    @property
    def name(self) -> str:
        return template("DirectPolicy", self.strip.name, *self[1:])


class Direct(NamedTuple):
    """One way to launch the kernel."""

    problem: Problem
    formula: Formula
    policy: DirectPolicy
    leader: int  # the array whose memory order the tasks follow
    splits: int = 1

    @property
    def axes(self) -> dict[str, Axis]:
        """From fastest to slowest, with the strides from one task to the next."""
        p, length = self.problem, self.policy.strip.length

        def along(extent: int, strides: tuple[int, ...], step: int = 1) -> Axis:
            return Axis(extent, tuple(0 if which == WEIGHT else s * step for which, s in enumerate(strides)))

        axes = {
            "y": along(p.extent(p.y), p.y.strides),
            "x_phase": along(p.phases(p.x), p.x.strides),
            "strip": along(ceil_div(p.phase_extent(p.x), length), p.x.strides, length),
            "output": p.outputs,
            "image": p.images,
            **dict(zip(GROUPS, p.groups, strict=True)),
        }
        return dict(sorted(axes.items(), key=lambda item: abs(item[1].strides[self.leader]) or math.inf))

    @property
    def grid(self) -> dict[str, int]:
        return {name: axis.extent for name, axis in self.axes.items()} | {"split": self.splits}

    def cache_lines(self) -> list[int]:
        """That one access of a warp touches, in each array."""
        p, lanes, spread = self.problem, WARP, []
        for axis in (p.channels._replace(extent=self.policy.task_threads), *self.axes.values()):
            if lanes > 1 and axis.extent > 1:
                spread.append(axis._replace(extent=min(lanes, axis.extent)))
                lanes = ceil_div(lanes, axis.extent)

        def lines(which: int) -> int:
            itemsize = _dtypes.ITEMSIZE[p.dtype_of(which)]
            steps = [(axis.extent, abs(axis.strides[which]) * itemsize) for axis in spread]
            span = itemsize + sum((count - 1) * step for count, step in steps if step < LINE_BYTES)
            runs = math.prod(count for count, step in steps if step >= LINE_BYTES)
            return runs * ceil_div(span, LINE_BYTES)

        return [lines(which) for which in range(len(p.arrays))]

    def instructions(self, gpu: Gpu) -> tuple[float, float]:
        """A thread's: outside its loop, and for one channel at one chunk of taps."""
        strip, tuning = self.policy.strip, gpu.tuning.direct
        lines: list[float] = [*self.cache_lines()]
        if strip.taps > MAX_TAPS:
            lines[SOURCE] /= tuning.lines_at_once
        access = [max(tuning.access, tuning.line * count) for count in lines]
        shuffles = tuning.shuffle * math.log2(self.policy.task_threads)
        each_result = access[OUT] + access[EXTRA] * self.formula.anchored + shuffles
        loads = strip.inputs * access[SOURCE] + strip.taps * access[WEIGHT]
        terms = strip.length * strip.taps * self.formula.term_instructions(gpu)
        return tuning.setup + strip.length * each_result, loads + terms + (
            0 if self.policy.one_tap else tuning.chunk
        )

    def launch(self, planner: Planner, out: Array) -> None:
        p, tasks = self.problem.writing(out), math.prod(self.grid.values())
        kernel = Kernel(
            "l1/direct.cu",
            self.formula.kernel_name("l1_direct", self.policy.name, p.dtype, p.types()),
            p.wide,
        )
        struct = parameters(p, self.policy.strip, tasks, coordinates(self.grid))
        blocks = ceil_div(tasks * self.policy.task_threads, THREADS)
        planner.launch(kernel, blocks, THREADS, 0, struct, out, *p.inputs, *self.formula.more)


def _policies(gpu: Gpu, p: Problem) -> Iterator[DirectPolicy]:
    tuning = gpu.tuning.direct
    lengths: Sequence[int] = (
        [n for n in ONE_TAP_LENGTHS if n < 2 * p.phase_extent(p.x)] if p.one_tap else LENGTHS
    )
    strips = [widest_strip(p, length) for length in lengths]
    strips = [strip for strip in strips if strip.taps == min(strips).taps]  # never longer at the cost of taps
    if p.itemsize == 4 and (long := widest_strip(p, LONG_LENGTH, long=True)).taps > MAX_TAPS:
        strips.append(long)
    # Threads that divide the channels gain only where those are innermost, or the tasks are few.
    shared = p.one_tap or p.rows_innermost(SOURCE, p.channels, p.x)
    for strip, threads in product(strips, TASK_THREADS):
        divisible = shared and p.channels.extent >= threads and strip.length <= tuning.most_shared_length
        if threads == 1 or divisible:
            unroll = (
                min(tuning.channels_in_flight, tuning.loads_in_flight // strip.length) if p.one_tap else 1
            )
            yield DirectPolicy(strip, p.direction, p.one_tap, threads, unroll, p.trimmed)


def direct_estimates(gpu: Gpu, p: Problem, formula: Formula) -> Iterator[tuple[float, Direct]]:
    """Each way to launch, with its cycles."""
    tuning = gpu.tuning.direct
    largest = max((OUT, SOURCE, WEIGHT), key=lambda which: (p.arrays[which] or p.out).size)
    for policy, leader in product(_policies(gpu, p), dict.fromkeys((OUT, largest))):
        direct = Direct(p, formula, policy, leader)
        tasks, (fixed, each_step) = math.prod(direct.grid.values()), direct.instructions(gpu)
        threads, strip = tasks * policy.task_threads, policy.strip
        resident = tuning.long_resident_blocks if strip.taps > MAX_TAPS else tuning.resident_blocks
        chunks = math.ceil(p.reach(p.y, 1) * p.taps(p.y))
        chunks *= math.ceil(p.reach(p.x, strip.length) * p.taps(p.x) / strip.taps)
        channels = ceil_div(p.channels.extent, policy.task_threads)
        steps, stages = channels * chunks, channels // policy.unroll if p.one_tap or p.trimmed else 1
        for splits in split_choices(gpu, p.partial_bytes, stages, ceil_div(threads, THREADS), resident):
            share, blocks = ceil_div(steps, splits), ceil_div(threads * splits, THREADS)
            instructions = fixed + share * each_step
            latency = (ceil_div(share, policy.unroll) + 1) * gpu.tuning.load_cycles + instructions
            waiting = ceil_div(blocks, resident * gpu.multiprocessors) * latency
            issuing = ceil_div(blocks, gpu.multiprocessors) * instructions
            if tasks * splits <= MAX_EXTENT:
                cycles = max(issuing, waiting) + split_cycles(gpu, p.partial_bytes, splits)
                yield cycles, direct._replace(splits=splits)
