"""How a filter moves over an image."""

from typing import NamedTuple


class Window(NamedTuple):
    """One spatial axis: tap t of output o reads pixel o * stride - padding + t * dilation."""

    pixels: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # before the first pixel
