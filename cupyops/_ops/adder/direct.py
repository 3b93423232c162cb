"""Plans for cuda/adder/direct.cu."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cupyops import _dtypes
from cupyops._arrays import Array
from cupyops._ops.adder.panels import LOAD_CYCLES, THREADS
from cupyops._ops.adder.partials import split_choices, split_cycles
from cupyops._ops.adder.problem import (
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
from cupyops._runtime.plan import WARP, Gpu, Kernel, Planner, ceil_div, template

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
    splits: int = 1

    @property
    def axes(self) -> dict[str, Axis]:
        """Threads follow the result's memory order. These are a thread's own strides, not those of taps."""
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
        return dict(sorted(axes.items(), key=lambda item: abs(item[1].strides[OUT])))

    def grid(self) -> tuple[dict[str, tuple[int, int]], int]:
        return number({name: axis.extent for name, axis in self.axes.items()} | {"split": self.splits})

    def access_cost(self, which: int) -> float:
        """In instructions, of which a multiprocessor issues four while its L1 cache looks up one line."""
        p = self.problem
        lanes = next((axis for axis in self.axes.values() if axis.extent > 1), Axis())
        itemsize = _dtypes.ITEMSIZE[p.dtype_of(which)]

        def lines(count: int, axis: Axis) -> int:
            return max(1, min(count, count * abs(axis.strides[which]) * itemsize // LINE_BYTES))

        return max(5, 4 * lines(self.team, p.channels) * lines(WARP // self.team, lanes))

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
        planner.launch(
            Kernel("adder/direct.cu", name, p.wide), blocks, THREADS, 0, parameters, out, *p.inputs
        )


def timed_direct(gpu: Gpu, p: Problem, term: Term) -> Iterator[tuple[float, Direct]]:
    """Each way to launch, with an estimate of its cycles."""
    teams = [team for team in (1, 8, WARP) if team == 1 or (p.one_tap and p.channels.extent >= team)]
    lengths: Sequence[int] = [n for n in ONE_TAP_PLACES if n < 2 * p.places(p.x)] if p.one_tap else PLACES
    lengths = [n for n in lengths if p.strip(n).taps == p.strip(min(lengths)).taps]  # not at the cost of taps
    for direct in (Direct(p, term, p.strip(places), team) for places in lengths for team in teams):
        strip, threads = direct.strip, direct.grid()[1] * direct.team
        steps = ceil_div(p.channels.extent, direct.team) * p.taps(p.y) * ceil_div(p.taps(p.x), strip.taps)
        loads = strip.slots * direct.access_cost(SOURCE) + strip.taps * direct.access_cost(WEIGHT)
        step = (0 if p.one_tap else 30) + loads + strip.places * strip.taps * term.instructions
        each_place = direct.access_cost(OUT) * (1 + term.anchored) + 2 * (direct.team.bit_length() - 1)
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
            if threads * splits // direct.team <= MAX_EXTENT:
                yield max(issuing, waiting) + split_cycles(p, splits), direct._replace(splits=splits)
