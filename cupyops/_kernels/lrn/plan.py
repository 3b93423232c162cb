"""The launches of LRN and its gradient."""

import math
from functools import partial

from cupyops import _dtypes
from cupyops._arguments import MAX_INDEX
from cupyops._arrays import Array, Operand, compute_type, like
from cupyops._kernels.lrn.problem import Arrays, LrnSettings, Problem
from cupyops._kernels.lrn.tiles import best_tile
from cupyops._kernels.lrn.wide import add_wide
from cupyops._kernels.pointwise import as_layout, copy, written_as
from cupyops._plan.integers import ceil_div
from cupyops._plan.launches import NARROW_OFFSET, Kernel, Planner, template
from cupyops._plan.structs import Struct, divisors, each, ints, pack, reals

NARROW_WINDOW = 15  # the widest that is unrolled in registers
THREADS = 256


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
            add_wide(planner, problem, formula, arrays)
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


def _tiled(planner: Planner, problem: Problem, formula: Struct, arrays: Arrays) -> None:
    tile = best_tile(planner.gpu, problem._replace(images=1))  # so that a new batch size compiles nothing
    x_bytes, g_bytes, out_bytes = tile.regions
    parameters = pack(
        problem.fields(formula),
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
