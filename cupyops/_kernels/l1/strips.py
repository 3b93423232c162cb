"""`Strip` of cuda/l1/strip.cuh: which taps and source values a thread holds at once."""

import math
from typing import NamedTuple

from cupyops._kernels.l1.problem import PACK, SOURCE, Problem
from cupyops._plan.integers import ceil_div, round_up
from cupyops._plan.launches import template

MAX_TAPS, MAX_INPUTS = 7, 24  # they live in registers
LONG_TAPS, LONG_INPUTS = 32, 48  # where it holds no more than the sums of one output


class Strip(NamedTuple):
    length: int
    taps: int = 1
    advance: int = 1  # in the fragment, from one result to the next
    spacing: int = 1  # and from one tap to the next
    pack_width: int = 1
    shift: int = 0
    ragged: bool = False
    phases: int = 1
    source_step: int = 1  # in pixels, between the fragment's values; not compiled in

    @property
    def inputs(self) -> int:
        last = self.shift + (self.length - 1) * self.advance + (self.taps - 1) * self.spacing
        return round_up(last // self.phases + 1, self.pack_width)

    @property
    def name(self) -> str:
        return template("Strip", *self[:-1])


def with_both_phases(p: Problem) -> Problem:
    """The form whose strips hold both phases of x, if there are two and the window fits in registers."""
    window = p.x.window
    fits = window.taps <= MAX_TAPS and (window.taps - 1) * window.dilation <= MAX_INPUTS // 2
    both_phases = p.backward and window.stride == 2 and fits and not p.trimmed
    return p._replace(x=p.x._replace(both_phases=both_phases))


def widest_strip(p: Problem, length: int, packs: bool = False, long: bool = False) -> Strip:
    """The strip that takes the window in the fewest chunks; in packs if asked and possible."""
    if p.x.both_phases:
        return _strip_of_both_phases(p, length, packs)
    window, taps = p.x.window, p.taps(p.x)
    advance, spacing = (1, window.output_period) if p.backward else (window.stride, window.dilation)
    step, most_taps = math.gcd(advance, spacing), LONG_TAPS if long else MAX_TAPS
    if p.trimmed:
        taps = min(taps, ceil_div(window.outputs + length - 1, spacing))
    strip = Strip(length, source_step=advance)
    for chunk in range(2, min(taps, most_taps) + 1):
        ragged = taps % chunk != 0 or p.direction == "PHASED" or p.trimmed
        wider = Strip(length, chunk, advance // step, spacing // step, ragged=ragged, source_step=step)
        fits = wider.inputs <= min(LONG_INPUTS if long else MAX_INPUTS, length * chunk)
        if fits and ceil_div(taps, chunk) < ceil_div(taps, strip.taps):
            strip = wider
    extent = window.outputs if p.backward else window.pixels
    in_one_chunk = strip.taps == taps and not p.trimmed
    if packs and in_one_chunk and strip.source_step == 1 and p.has_packs(SOURCE, extent):
        shifts = {origin % PACK for origin in _origins(p)}
        if len(shifts) == 1:
            return strip._replace(pack_width=PACK, shift=shifts.pop())
    return strip


def _strip_of_both_phases(p: Problem, length: int, packs: bool) -> Strip:
    window = p.x.window
    width = PACK if packs and length % (2 * PACK) == 0 and p.has_packs(SOURCE, window.outputs) else 1
    origin = window.padding - (window.taps - 1) * window.dilation  # in half pixels of the source
    shift = origin - 2 * (ceil_div(origin, 2) // width * width)
    return Strip(length, window.taps, spacing=window.dilation, pack_width=width, shift=shift, phases=2)


def _origins(p: Problem) -> list[int]:
    """Where the first strip starts in the source, for each phase that has taps."""
    window = p.x.window
    if not p.backward:
        return [-window.padding]
    last_taps = range(window.taps)[-window.tap_period :]
    return [-((tap * window.dilation - window.padding) // window.stride) for tap in last_taps]
