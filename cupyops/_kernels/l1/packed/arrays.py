"""A problem's arrays, as cuda/l1/packed/arrays.cuh reads them. An adder has one axis of groups."""

import math

from cupyops._arrays import Array
from cupyops._kernels.l1.partials import WORKSPACE_BYTES
from cupyops._kernels.l1.problem import EXTRA, SOURCE, Axis, Problem, Sliding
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


def workspace_limit(p: Problem) -> int:
    return max(WORKSPACE_BYTES, _total_bytes(p))


def moved_bytes(p: Problem) -> float:
    """Of all the arrays, without the pixels of x that a stride skips."""
    x = p.arrays[EXTRA if p.backward else SOURCE]
    share = math.prod(min(axis.window.taps / axis.window.stride, 1) for axis in (p.y, p.x))
    return _total_bytes(p) - (1 - share) * (_stored_bytes(x) if x else 0)


def _total_bytes(p: Problem) -> int:
    return sum(_stored_bytes(array) for array in p.arrays if array)


def _stored_bytes(array: Array) -> int:
    """A broadcast axis counts once."""
    low, high = array.span
    return min(array.size, high - low) * array.itemsize


def terms(p: Problem) -> int:
    positions = p.images.extent * p.y.window.outputs * p.x.window.outputs
    pairs = p.groups[0].extent * p.outputs.extent * p.channels.extent
    return positions * pairs * p.y.window.taps * p.x.window.taps


def can_pack(p: Problem) -> bool:
    return p.dtype == "float32" and min(terms(p), p.y.window.pixels, p.x.window.pixels) > 0
