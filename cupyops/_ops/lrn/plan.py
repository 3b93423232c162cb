"""The launches of LRN and its gradient, on arrays seen as dense (images, channels, columns)."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cupyops import _dtypes
from cupyops._arguments import MAX_INDEX
from cupyops._arrays import PACK_BYTES, Array, Operand, compute_type, like
from cupyops._ops.pointwise import as_layout, copy, written_as
from cupyops._runtime.plan import (
    NARROW_OFFSET,
    WARP,
    Field,
    Kernel,
    Planner,
    ceil_div,
    divisors,
    ints,
    pack,
    reals,
    round_up,
    template,
)

NARROW_WINDOW = 15  # the widest that is unrolled in registers
THREADS = 256
TILE_BYTES = 44 * 1024  # five tiles on an H100's multiprocessor, so that some load while others compute
RUN_BYTES = 64
PACKS_PER_THREAD = 2  # forward; the gradient loads two arrays
WIDE_THREADS, WIDE_RUN = 512, 9  # as in cuda/lrn/wide.cu


class Problem(NamedTuple):
    images: int
    channels: int
    columns: int
    before: int
    after: int
    gradient: bool
    types: tuple[str, str, str]  # to compute in; of x and the result; of grad_output

    @property
    def width(self) -> int:
        """The elements in a pack."""
        return PACK_BYTES // max(_dtypes.ITEMSIZE[dtype] for dtype in self.types[1:])

    @property
    def wide(self) -> bool:
        """Offsets may run a few rows, or a few windows, past the end."""
        return (self.images * self.channels + 8) * self.columns + 3 * self.channels > NARROW_OFFSET

    @property
    def window(self) -> str:
        return template("Window", self.before, self.after, self.gradient)


def lrn(planner: Planner, out: Array, x: Array, *settings: Any) -> None:
    lrn_grad(planner, out, None, x, *settings)


def lrn_grad(
    planner: Planner,
    out: Array,
    grad_output: Operand,
    x: Array,
    before: int,
    after: int,
    factor: float,
    beta: float,
    k: float,
    axis: int,
) -> None:
    """The gradient, or LRN itself if there is no `grad_output`."""
    dtype, channels = compute_type(grad_output, x), x.shape[axis]
    if channels > MAX_INDEX:
        raise ValueError(f"axis {axis} of x has {channels} channels; the GPU takes at most {MAX_INDEX}")
    if not _dtypes.rounded(factor, dtype) or not _dtypes.rounded(beta, dtype):
        # The window has no say, and 0 times an overflowing square would be NaN.
        with np.errstate(all="ignore"):
            return copy(
                planner, out, x if grad_output is None else grad_output, float(np.float64(k) ** -beta)
            )

    def stored(operand: Operand) -> Array:
        is_float = isinstance(operand, Array) and operand.dtype in _dtypes.FLOATS
        return as_layout(planner, operand, like(x, operand.dtype if is_float else dtype))  # type: ignore[union-attr]

    order = x.order
    x = stored(x)
    g = None if grad_output is None else stored(grad_output)
    columns = math.prod(x.shape[a] for a in order[order.index(axis % x.ndim) + 1 :])
    before, after = min(before, channels - 1), min(after, channels - 1)
    types = dtype, x.dtype, (g or x).dtype
    problem = Problem(x.size // (channels * columns), channels, columns, before, after, g is not None, types)
    formula = reals(dtype, factor, -beta, k, -2 * factor * beta)

    with written_as(planner, out, like(x, x.dtype)) as result:
        arrays = result, x, g
        aligned = not any(array.misalignment for array in arrays if array)
        if before + after >= NARROW_WINDOW:
            _wide(planner, problem, formula, arrays)
        elif (
            columns == 1
            and aligned
            and channels % problem.width == 0
            and x.size // problem.width <= NARROW_OFFSET
        ):
            _packed(planner, problem, formula, arrays)
        else:
            _tiled(planner, problem, formula, arrays)
    return None


def _packed(planner: Planner, problem: Problem, formula: Field, arrays: tuple[Operand, ...]) -> None:
    per_row = problem.channels // problem.width
    count, unroll = problem.images * per_row, 1 if problem.gradient else PACKS_PER_THREAD
    kernel = Kernel(
        "lrn/packed.cu", template("lrn_packed", problem.window, *problem.types, problem.width, unroll)
    )
    parameters = pack(formula, ints(count), divisors(per_row))
    planner.launch(kernel, ceil_div(count, THREADS * unroll), THREADS, 0, parameters, *arrays)


class Tile(NamedTuple):
    run: int  # channels for a thread
    runs: int
    images: int
    columns: int
    owned: int
    pitch: int

    @property
    def threads(self) -> int:
        return round_up(self.images * self.runs * self.columns, WARP)


def _tiles(problem: Problem) -> Iterator[Tile]:
    channels, columns, width = problem.channels, problem.columns, problem.width
    longest = RUN_BYTES // _dtypes.ITEMSIZE[problem.types[1]]
    lengths = [run for run in (4, 8, 16, 32) if run <= longest]
    if columns < WARP:
        lengths += [run + 1 for run in lengths]  # odd runs start in different banks
    for run in lengths:
        all_runs = ceil_div(channels, run)
        for threads in range(2 * WARP, THREADS + 1, WARP):
            if columns <= threads:
                runs = min(all_runs, threads // columns)
                images = threads // (runs * columns) if runs == all_runs else 1
                yield Tile(
                    run, ceil_div(all_runs, ceil_div(all_runs, runs)), images, columns, columns, columns
                )
            else:
                owned = round_up(ceil_div(columns, ceil_div(columns, threads - width)), width)
                least_pitch = owned + 2 * width
                yield Tile(run, 1, 1, owned + width - 1, owned, least_pitch + (columns - least_pitch) % width)


def _regions(problem: Problem, tile: Tile) -> list[int]:
    """The bytes of shared memory for x, grad_output and the result."""
    reach, width = problem.before + problem.after, problem.width

    def region(halo: int, dtype: str) -> int:
        rows = tile.images * min(problem.channels, tile.runs * tile.run + halo)
        return round_up((rows * tile.pitch + 2 * width) * _dtypes.ITEMSIZE[dtype], PACK_BYTES)

    _, x, g = problem.types
    if problem.gradient:
        return [region(2 * reach, x), region(reach, g), region(0, x)]
    return [region(reach, x), 0, region(0, x)]


def _tile_cost(problem: Problem, tile: Tile) -> float:
    """The work for an image, in steps of one thread along the channels."""
    setup, reach = 8, problem.before + problem.after
    steps = tile.run + setup + reach * (1.0 if problem.gradient else 0.3)
    tiles = (
        ceil_div(problem.columns, tile.owned) * ceil_div(problem.channels, tile.runs * tile.run) / tile.images
    )

    words = set()
    for thread in range(min(WARP, tile.images * tile.runs * tile.columns)):
        image, run = divmod(thread // tile.columns, tile.runs)
        element = (image * problem.channels + run * tile.run) * tile.pitch + thread % tile.columns
        words.add(element * _dtypes.ITEMSIZE[problem.types[1]] // 4)
    conflicts = max(Counter(word % WARP for word in words).values())
    return tiles * (tile.threads + WARP / 4) * steps * max(1.0, conflicts / 2)


@functools.lru_cache(256)
def _best_tile(problem: Problem) -> Tile:
    fitting = {tile for tile in _tiles(problem) if sum(_regions(problem, tile)) <= TILE_BYTES}
    return min(sorted(fitting), key=lambda tile: _tile_cost(problem, tile))


def _tiled(planner: Planner, problem: Problem, formula: Field, arrays: tuple[Operand, ...]) -> None:
    tile = _best_tile(problem._replace(images=1))  # so that a new batch size compiles nothing
    x_bytes, g_bytes, out_bytes = _regions(problem, tile)
    column_tiles = ceil_div(problem.columns, tile.owned)
    run_tiles = ceil_div(problem.channels, tile.runs * tile.run)
    row_packs = ceil_div(tile.columns + problem.width - 1, problem.width)
    parameters = pack(
        formula,
        ints(problem.images, problem.columns, wide=problem.wide),
        ints(problem.channels, tile.images, tile.owned, tile.pitch, x_bytes, x_bytes + g_bytes),
        divisors(tile.columns, tile.runs, column_tiles, run_tiles, row_packs),
    )
    kernel = Kernel(
        "lrn/tiled.cu",
        template(
            "lrn_tiled",
            problem.window,
            *problem.types,
            problem.width,
            tile.run,
            math.gcd(tile.run, problem.channels),
        ),
        problem.wide,
    )
    blocks = column_tiles * run_tiles * ceil_div(problem.images, tile.images)
    threads = tile.threads if column_tiles == 1 else round_up(row_packs * problem.width, WARP)
    planner.launch(kernel, blocks, threads, x_bytes + g_bytes + out_bytes, parameters, *arrays)


def _wide(planner: Planner, problem: Problem, formula: Field, arrays: tuple[Operand, ...]) -> None:
    column_tiles = ceil_div(problem.columns, WARP)
    columns = ceil_div(problem.columns, column_tiles)
    all_runs = ceil_div(problem.channels, WIDE_RUN)
    run_tiles = ceil_div(all_runs, WIDE_THREADS // columns)
    runs = ceil_div(all_runs, run_tiles)
    images = max(1, THREADS // (runs * columns))
    threads = round_up(images * runs * columns, WARP)
    parameters = pack(
        formula,
        ints(problem.images, problem.columns, wide=problem.wide),
        ints(problem.channels, problem.before, problem.after, images),
        divisors(columns, runs, column_tiles, run_tiles),
    )
    kernel = Kernel("lrn/wide.cu", template("lrn_wide", problem.gradient, *problem.types), problem.wide)
    shared = threads * WIDE_RUN * _dtypes.ITEMSIZE[problem.types[0]] if problem.gradient else 0
    blocks = column_tiles * run_tiles * ceil_div(problem.images, images)
    planner.launch(kernel, blocks, threads, shared, parameters, *arrays)
