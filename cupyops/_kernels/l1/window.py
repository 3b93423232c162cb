"""How a filter moves over an image."""

import math
from typing import NamedTuple

from cupyops._plan.structs import Struct, divisors, each, ints


class Window(NamedTuple):
    """One spatial axis: tap t of output o reads pixel o * stride - padding + t * dilation."""

    pixels: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # before the first pixel

    @property
    def is_whole(self) -> bool:
        """Whether the filter has several taps, and covers the axis exactly."""
        return self.taps > 1 and self == Window(self.taps, 1, self.taps)

    @property
    def tap_period(self) -> int:
        """Between the taps that reach the same pixel."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def output_period(self) -> int:
        """Between the outputs of those taps."""
        return self.dilation // math.gcd(self.stride, self.dilation)


def window_fields(window: Window) -> Struct:
    """`Window` of cuda/l1/window.cuh."""
    return {
        **each(ints, **window._asdict()),
        "output_period": ints(window.output_period),
        "tap_period": divisors(window.tap_period),
        "by_stride": divisors(window.stride),
    }
