"""Plans for cuda/l1/direct.cu."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from cupyops import _dtypes
from cupyops._arrays import Array
from cupyops._kernels.l1.panels import LOAD_CYCLES, THREADS
from cupyops._kernels.l1.partials import split_choices, split_cycles
from cupyops._kernels.l1.problem import (
    EXTRA,
    GROUPS,
    MAX_EXTENT,
    OUT,
    SOURCE,
    WEIGHT,
    Axis,
    Problem,
    Strip,
    Term,
    number,
)
from cupyops._plan.gpu import WARP, Gpu
from cupyops._plan.integers import ceil_div
from cupyops._plan.launches import Kernel, Planner, template

PLACES = (8, 7, 14, 16)
ONE_TAP_PLACES = (1, 2, 4, 8, 16)
SETUP_INSTRUCTIONS = 250
RESIDENT_BLOCKS = 12
LINE_BYTES = 128


class Direct(NamedTuple):
    problem: Problem
    term: Term
    strip: Strip
    team: int
    leader: int  # the array whose memory order threads follow
    splits: int = 1

    @property
    def axes(self) -> dict[str, Axis]:
        """From fastest to slowest, with the strides from one thread to the next."""
        p = self.problem

        def along(extent: int, strides: tuple[int, ...], places: int = 1) -> Axis:
            return Axis(
                extent, tuple(0 if which == WEIGHT else s * places for which, s in enumerate(strides))
            )

        axes = {
            "y": along(p.extent(p.y), p.y.strides),
            "x phase": along(p.phases(p.x), p.x.strides),
            "strip": along(ceil_div(p.places(p.x), self.strip.places), p.x.strides, self.strip.places),
            "output": p.outputs,
            "image": p.images,
            **dict(zip(GROUPS, p.groups, strict=True)),
        }
        return dict(sorted(axes.items(), key=lambda item: abs(item[1].strides[self.leader]) or math.inf))

    def grid(self) -> tuple[dict[str, tuple[int, int]], int]:
        return number({name: axis.extent for name, axis in self.axes.items()} | {"split": self.splits})

    def access_costs(self) -> list[float]:
        """For each array, in instructions: four issue while the L1 cache looks up a line."""
        p, lanes, spread = self.problem, WARP, []
        for axis in (p.channels._replace(extent=self.team), *self.axes.values()):
            if lanes > 1 and axis.extent > 1:
                spread.append(axis._replace(extent=min(lanes, axis.extent)))
                lanes = ceil_div(lanes, axis.extent)

        def lines(which: int) -> int:
            itemsize = _dtypes.ITEMSIZE[p.dtype_of(which)]
            steps = [(axis.extent, abs(axis.strides[which]) * itemsize) for axis in spread]
            span = itemsize + sum((count - 1) * step for count, step in steps if step < LINE_BYTES)
            return math.prod(count for count, step in steps if step >= LINE_BYTES) * ceil_div(
                span, LINE_BYTES
            )

        return [max(5, 4 * lines(which)) for which in range(4)]

    def launch(self, planner: Planner, out: Array) -> None:
        p, (digits, tasks) = self.problem, self.grid()
        types = [*map(p.dtype_of, range(OUT)), out.dtype]
        name = template(
            "adder_direct",
            self.term.name,
            p.direction,
            p.dtype,
            self.strip.name,
            p.one_tap,
            self.team,
            *types,
        )
        order = (*GROUPS, "y", "strip", "x phase", "output", "image", "split")
        parameters = p.parameters(self.strip, [digits[key] for key in order], tasks)
        blocks = ceil_div(tasks * self.team, THREADS)
        planner.launch(Kernel("l1/direct.cu", name, p.wide), blocks, THREADS, 0, parameters, out, *p.inputs)


def timed_direct(gpu: Gpu, p: Problem, term: Term) -> Iterator[tuple[float, Direct]]:
    """Each way to launch, with an estimate of its cycles."""
    teams = [team for team in (1, 8, WARP) if team == 1 or (p.one_tap and p.channels.extent >= team)]
    lengths: Sequence[int] = [n for n in ONE_TAP_PLACES if n < 2 * p.places(p.x)] if p.one_tap else PLACES
    lengths = [n for n in lengths if p.strip(n).taps == p.strip(min(lengths)).taps]  # not at the cost of taps
    largest = max((OUT, SOURCE, WEIGHT), key=lambda which: (p.arrays[which] or p.out).size)
    for places, team, leader in product(lengths, teams, dict.fromkeys((OUT, largest))):
        if team > 1 and places > 8:  # its registers would leave too few loads in flight
            continue
        direct = Direct(p, term, p.strip(places), team, leader)
        strip, threads, cost = direct.strip, direct.grid()[1] * team, direct.access_costs()
        steps = ceil_div(p.channels.extent, team) * p.taps(p.y) * ceil_div(p.taps(p.x), strip.taps)
        loads = strip.slots * cost[SOURCE] + strip.taps * cost[WEIGHT]
        step = (0 if p.one_tap else 30) + loads + strip.places * strip.taps * term.instructions
        each_place = cost[OUT] + cost[EXTRA] * term.anchored + 2 * (team.bit_length() - 1)
        in_flight = min(8, 32 // strip.places) if p.one_tap else 1
        slots = RESIDENT_BLOCKS * gpu.multiprocessors
        for splits in (
            split_choices(p, steps // in_flight, ceil_div(threads, THREADS), slots) if p.one_tap else [1]
        ):
            share, blocks = ceil_div(steps, splits), ceil_div(threads * splits, THREADS)
            instructions = SETUP_INSTRUCTIONS + strip.places * each_place + share * step
            waiting = ceil_div(blocks, slots) * (
                (ceil_div(share, in_flight) + 1) * LOAD_CYCLES + instructions
            )
            issuing = ceil_div(blocks, gpu.multiprocessors) * instructions
            if threads * splits // team <= MAX_EXTENT:
                yield max(issuing, waiting) + split_cycles(p, splits), direct._replace(splits=splits)
