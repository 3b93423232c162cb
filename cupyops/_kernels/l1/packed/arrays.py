"""A problem's arrays, as cuda/l1/packed/arrays.cuh reads them. An adder has one axis of groups."""

from cupyops._kernels.l1.problem import Axis, Problem, Sliding
from cupyops._plan.launches import template
from cupyops._plan.structs import Struct, ints


def layout(p: Problem, which: int, channels: Axis, images: Axis | None = None) -> Struct:
    axes: dict[str, Axis | Sliding] = {
        "group": p.groups[0],
        "image": images or p.images,
        "channel": channels,
        "y": p.y,
        "x": p.x,
    }
    return {name: ints(axis.strides[which], wide=p.wide) for name, axis in axes.items()}


def channels_type(p: Problem, which: int, channels: Axis) -> str:
    return template("Channels", p.dtype_of(which), p.has_packs(which, channels.extent, channels))


def total_bytes(p: Problem) -> int:
    """Of all the arrays, in memory: a broadcast axis counts once."""
    return sum(min(a.size, a.span[1] - a.span[0]) * a.itemsize for a in p.arrays if a)


def terms(p: Problem) -> int:
    positions = p.images.extent * p.y.window.outputs * p.x.window.outputs
    pairs = p.groups[0].extent * p.outputs.extent * p.channels.extent
    return positions * pairs * p.y.window.taps * p.x.window.taps


def can_pack(p: Problem) -> bool:
    return p.dtype == "float32" and min(terms(p), p.y.window.pixels, p.x.window.pixels) > 0
