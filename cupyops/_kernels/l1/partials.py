"""Sums that blocks share: what that costs, and the launches of cuda/l1/finish.cu that complete them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from cupyops import _dtypes
from cupyops._arrays import PACK_BYTES, Array, dense, like
from cupyops._kernels.l1.problem import Problem
from cupyops._plan.integers import ceil_div, next_power_of_two
from cupyops._plan.launches import Kernel, Planner, template
from cupyops._plan.structs import ints, longs, pack, reals

THREADS = 256
WORKSPACE_BYTES = 31 * 2**20  # for partial results
LAUNCH_CYCLES = 4500
BYTES_PER_CYCLE = 2000  # to and from the L2 cache


def split_choices(problem: Problem, stages: int, blocks: int, slots: int) -> list[int]:
    """Ways to share `stages` among blocks, when `blocks` fill few waves of `slots`. No share is empty."""
    if blocks >= 8 * slots:
        return [1]
    most = min(stages, WORKSPACE_BYTES // (problem.out.size * problem.itemsize))
    wanted = {1, 2, 3, 4, 5, 6, 8, *(slots * thirds // 3 // blocks for thirds in (1, 2, 3, 6, 9))}
    return sorted(
        {ceil_div(stages, ceil_div(stages, min(n, most))) if min(n, most) > 1 else 1 for n in wanted}
    )


def split_cycles(problem: Problem, splits: int) -> float:
    traffic = 2 * splits * problem.out.size * problem.itemsize
    return 0 if splits == 1 else LAUNCH_CYCLES + 2 * splits + traffic / BYTES_PER_CYCLE


@contextmanager
def shared_sum(
    planner: Planner, out: Array, dtype: str, splits: int, eta: float | None = None
) -> Iterator[Array]:
    """The array that the first of `splits` partial results of a dense `out` goes to; the others follow it."""
    if splits == 1 and eta is None:
        yield out
        return
    partials = planner.temporary(dense((splits * out.size,), dtype))
    yield like(out, dtype)._replace(buffer=partials.buffer)

    width = PACK_BYTES // _dtypes.ITEMSIZE[dtype]
    width = 1 if out.size % width or out.misalignment else width
    packs, most_blocks = out.size // width, 8 * planner.gpu.multiprocessors
    # Few elements with many parts: several threads take each, but neighbours still read a whole sector.
    teams = min(
        next_power_of_two(min(ceil_div(splits, 4), ceil_div(most_blocks * THREADS // 4, packs))), THREADS // 2
    )
    blocks = min(ceil_div(packs, THREADS // teams), most_blocks)
    totals, squares = (
        (out, None) if eta is None else (partials, planner.temporary(dense((blocks,), "float64")))
    )
    kernel = Kernel("l1/finish.cu", template("add_partials", dtype, totals.dtype, width))
    parameters = pack(longs(packs), ints(splits, teams))
    planner.launch(kernel, blocks, THREADS, THREADS * PACK_BYTES, parameters, totals, partials, squares)
    if eta is not None:
        kernel = Kernel("l1/finish.cu", template("rescale", dtype, out.dtype))
        parameters = pack(reals("float64", eta * math.sqrt(out.size)), longs(out.size), ints(blocks))
        planner.launch(
            kernel,
            min(ceil_div(out.size, THREADS), most_blocks),
            THREADS,
            THREADS,
            parameters,
            out,
            totals,
            squares,
        )
