"""How a filter moves over an image."""

from typing import NamedTuple

from cupyops._arrays import Shape


class Window(NamedTuple):
    """One spatial axis: tap t of output o reads pixel o * stride - padding + t * dilation."""

    pixels: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # before the first pixel


def windows(
    x_shape: Shape, weight_shape: Shape, stride: Shape, padding: Shape, same: bool, dilation: Shape
) -> list[Window]:
    found = []
    for axis in range(-len(stride), 0):
        pixels, taps = x_shape[axis], weight_shape[axis]
        reach = (taps - 1) * dilation[axis]
        padded = reach if same else 2 * padding[axis]
        outputs = (pixels + padded - reach - 1) // stride[axis] + 1
        found.append(Window(pixels, outputs, taps, stride[axis], dilation[axis], padded // 2))
    return found
