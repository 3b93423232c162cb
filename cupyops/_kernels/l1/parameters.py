"""The struct `Problem` of cuda/l1/problem.cuh, with the grid of a launch."""

from collections.abc import Mapping
from typing import NamedTuple

from cupyops._kernels.l1.problem import ARRAYS, GROUP_AXES, MAX_EXTENT, Axis, Problem, Sliding
from cupyops._kernels.l1.strips import Strip
from cupyops._kernels.l1.window import window_fields
from cupyops._plan.integers import ceil_div
from cupyops._plan.structs import Field, Struct, divisors, ints, longs, pack

GROUPS = tuple(f"group {axis}" for axis in range(GROUP_AXES))


class Coordinate(NamedTuple):
    stride: int
    extent: int


def coordinates(extents: Mapping[str, int]) -> dict[str, Coordinate]:
    """Of a flat grid, given its axes from fastest to slowest."""
    found, stride = {}, 1
    for name, extent in extents.items():
        found[name] = Coordinate(stride, extent)
        stride *= extent
    return found


def group_extents(p: Problem) -> dict[str, int]:
    """From fastest to slowest."""
    return {name: axis.extent for name, axis in zip(reversed(GROUPS), reversed(p.groups), strict=True)}


def parameters(p: Problem, strip: Strip, strips: int, grid: Mapping[str, Coordinate], **rest: Field) -> bytes:
    """`grid` has the groups and the kernel's own coordinates, which the `rest` of its Grid follows."""
    if max(strips, *map(max, grid.values())) > MAX_EXTENT:
        raise ValueError("the arrays are too large for one call on the GPU; split the batch")
    wide = p.wide
    axes: dict[str, Axis | Sliding] = {
        "image": p.images,
        "output": p.outputs,
        "channel": p.channels,
        "y": p.y,
        "x": p.x,
    }

    def strides(which: int) -> Struct:
        return {
            "group": ints(*(axis.strides[which] for axis in p.groups), wide=wide),
            **{name: ints(axis.strides[which], wide=wide) for name, axis in axes.items()},
        }

    def coordinate(name: str) -> Struct:
        return {"stride": divisors(grid[name].stride), "extent": divisors(grid[name].extent)}

    return pack(
        {
            **{name: strides(which) for which, name in enumerate(ARRAYS)},
            "split_stride": longs(p.out.size),
            "y": window_fields(p.y.window),
            "x": window_fields(p.x.window),
            "images": ints(p.images.extent),
            "outputs": ints(p.outputs.extent),
            "channels": ints(p.channels.extent),
            "source_step": ints(strip.source_step),
            "strips": ints(strips),
            "row_strips": divisors(ceil_div(p.phase_extent(p.x), strip.length)),
            "image_rows": divisors(p.phase_extent(p.y)),
            "groups": [coordinate(name) for name in GROUPS],
            "grid": {**{name: coordinate(name) for name in sorted(grid.keys() - GROUPS)}, **rest},
        }
    )
