"""The launches of LRN and its gradient."""

import math
from functools import partial

from cupyops import _dtypes
from cupyops._arguments import MAX_INDEX
from cupyops._arrays import Array, Operand, compute_type, like
from cupyops._kernels.lrn.problem import LrnSettings, Problem
from cupyops._kernels.lrn.tiles import best_tile
from cupyops._kernels.pointwise import as_layout, copy, written_as
from cupyops._plan.gpu import WARP
from cupyops._plan.integers import ceil_div, round_up
from cupyops._plan.launches import NARROW_OFFSET, Kernel, Planner, template
from cupyops._plan.structs import Struct, divisors, each, ints, pack, reals

Arrays = tuple[Array, Array, Array | None]  # the result, x and grad_output

NARROW_WINDOW = 15  # the widest that is unrolled in registers
THREADS = 256
WIDE_THREADS, WIDE_RUN = {"float32": 512, "float64": 384}, 9  # as in cuda/lrn/wide.cu


def lrn(planner: Planner, out: Array, x: Array, settings: LrnSettings) -> None:
    lrn_grad(planner, out, None, x, settings)


def lrn_grad(
    planner: Planner,
    out: Array,
    grad_output: Operand,
    x: Array,
    settings: LrnSettings,
) -> None:
    """The gradient, or LRN itself if there is no `grad_output`."""
    before, after, factor, beta, k, axis = settings
    dtype, channels = compute_type(grad_output, x), x.shape[axis]
    if channels > MAX_INDEX:
        raise ValueError(f"axis {axis} of x has {channels} channels; the GPU takes at most {MAX_INDEX}")
    if (scale := settings.constant_scale(dtype)) is not None:
        return copy(planner, out, x if grad_output is None else grad_output, scale)

    order, layout = x.order, like(x, dtype)
    x = as_layout(planner, x, layout)
    g = None if grad_output is None else as_layout(planner, grad_output, layout)
    columns = math.prod(x.shape[a] for a in order[order.index(axis % x.ndim) + 1 :])
    before, after = min(before, channels - 1), min(after, channels - 1)
    types = dtype, x.dtype, (g or x).dtype
    shape = x.size // (channels * columns), channels, columns
    beta_rest = beta - _dtypes.rounded(beta, dtype)
    formula = each(
        partial(reals, dtype),
        factor=factor,
        k=k,
        coupling=-2 * factor * beta,
        minus_beta=-beta,
        minus_beta_rest=-beta_rest,
    )
    split_power = x.dtype == dtype == "float32" and (abs(beta) > 0.75 or beta_rest != 0)

    with written_as(planner, out, like(x, x.dtype)) as result:
        arrays = result, x, g
        problem = Problem(
            *shape, before, after, g is not None, types, split_power, x.misalignment == result.misalignment
        )
        if before + after >= NARROW_WINDOW:
            _wide(planner, problem, formula, arrays)
        elif (
            columns == 1
            and not result.misalignment
            and channels % problem.width == 0
            and x.size // problem.width <= NARROW_OFFSET
        ):
            _packed(planner, problem, formula, arrays)
        else:
            _tiled(planner, problem, formula, arrays)
    return None


def _packed(planner: Planner, problem: Problem, formula: Struct, arrays: Arrays) -> None:
    per_row = problem.channels // problem.width
    count, unroll = problem.images * per_row, 1 if problem.gradient else planner.gpu.tuning.lrn.thread_packs
    skews = [a.misalignment // a.itemsize % problem.width if a else 0 for a in arrays[1:]]
    name = template("lrn_packed", problem.window, *problem.types, problem.width, *skews, unroll)
    kernel = Kernel("lrn/packed.cu", name)
    parameters = pack({"formula": formula, "count": ints(count), "per_row": divisors(per_row)})
    planner.launch(kernel, ceil_div(count, THREADS * unroll), THREADS, 0, parameters, *arrays)


def _problem_fields(problem: Problem, formula: Struct) -> Struct:
    offsets = each(partial(ints, wide=problem.wide), images=problem.images, columns=problem.columns)
    return {"formula": formula, **offsets, "channels": ints(problem.channels)}


def _tiled(planner: Planner, problem: Problem, formula: Struct, arrays: Arrays) -> None:
    tile = best_tile(planner.gpu, problem._replace(images=1))  # so that a new batch size compiles nothing
    x_bytes, g_bytes, out_bytes = tile.regions
    parameters = pack(
        _problem_fields(problem, formula),
        each(ints, tile_images=tile.images, owned=tile.owned, pitch=tile.pitch),
        each(ints, g_start=x_bytes, out_start=out_bytes and x_bytes + g_bytes),
        each(divisors, tile_columns=tile.columns, tile_runs=tile.runs),
        each(divisors, column_tiles=tile.counts[0], run_tiles=tile.counts[1], row_packs=tile.row_packs),
    )
    # Only 16-bit gradients over wide windows are short of instructions, and worth a variant for each pitch.
    wide_window = problem.before > planner.gpu.tuning.lrn.fixed_pitch_reach
    pitch = tile.pitch if problem.gradient and problem.itemsize == 2 and wide_window else 0
    name = template(
        "lrn_tiled", problem.window, *problem.types, problem.width, tile.run, tile.grain, tile.segments, pitch
    )
    shared = planner.gpu.padded(sum(tile.regions), tile.most_resident(planner.gpu))
    blocks = math.prod(tile.counts) * ceil_div(problem.images, tile.images)
    kernel = Kernel("lrn/tiled.cu", name, problem.wide)
    planner.launch(kernel, blocks, tile.threads, shared, parameters, *arrays)


def _wide(planner: Planner, problem: Problem, formula: Struct, arrays: Arrays) -> None:
    all_runs, most_threads = ceil_div(problem.channels, WIDE_RUN), WIDE_THREADS[problem.types[0]]
    # The gradient's sums reach into the runs around a tile's own. Fewer columns make room for more runs.
    lead, trail = (ceil_div(n, WIDE_RUN) * problem.gradient for n in (problem.after, problem.before))
    wanted_runs = min(all_runs, planner.gpu.tuning.lrn.runs_per_halo_run * (lead + trail))
    most_columns = next((n for n in (WARP, 16) if n * wanted_runs <= most_threads), 8)
    column_tiles = ceil_div(problem.columns, most_columns)
    columns = ceil_div(problem.columns, column_tiles)
    most_runs = most_threads // columns
    if all_runs <= most_runs or 2 * (lead + trail) > most_runs:
        lead = trail = 0
    run_tiles = ceil_div(all_runs, most_runs - lead - trail)
    owned = ceil_div(all_runs, run_tiles)
    runs = lead + owned + trail
    images = max(1, THREADS // (runs * columns))
    threads = round_up(images * runs * columns, WARP)
    parameters = pack(
        _problem_fields(problem, formula),
        each(ints, before=problem.before, after=problem.after, tile_images=images),
        each(ints, lead=lead * WIDE_RUN, owned=owned * WIDE_RUN),
        each(divisors, tile_columns=columns, tile_runs=runs, column_tiles=column_tiles, run_tiles=run_tiles),
    )
    kernel = Kernel("lrn/wide.cu", template("lrn_wide", problem.gradient, *problem.types), problem.wide)
    shared = threads * WIDE_RUN * _dtypes.ITEMSIZE[problem.types[0]] if problem.gradient else 0
    blocks = column_tiles * run_tiles * ceil_div(problem.images, images)
    planner.launch(kernel, blocks, threads, shared, parameters, *arrays)
