"""Split-K: what sharing a sum among blocks costs, and the launches of cuda/l1/finish.cu that complete it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from cupyops._arrays import PACK_BYTES, Array, dense, like
from cupyops._plan.gpu import Gpu
from cupyops._plan.integers import ceil_div, next_power_of_two
from cupyops._plan.launches import Kernel, Planner, template
from cupyops._plan.structs import ints, longs, pack, reals

THREADS = 256
WORKSPACE_BYTES = 31 * 2**20  # for partial results; the documented limit is 32 MB


def split_choices(gpu: Gpu, partial_bytes: int, stages: int, blocks: int, resident: int) -> list[int]:
    """The ways to share `stages` that are worth estimating, in ascending order from 1. No share is empty.

    Unsplit, the grid has `blocks`, of which `resident` fit on a multiprocessor.
    """
    tuning, wave = gpu.tuning.split, resident * gpu.multiprocessors
    if blocks >= tuning.most_waves * wave:
        return [1]
    most = min(stages, WORKSPACE_BYTES // partial_bytes)
    wanted = {min(n, most) for n in (*tuning.counts, *(wave * n // 3 // blocks for n in tuning.wave_thirds))}
    return sorted({1, *(ceil_div(stages, ceil_div(stages, n)) for n in wanted if n > 1)})


def split_cycles(gpu: Gpu, partial_bytes: int, splits: int) -> float:
    if splits == 1:
        return 0
    tuning, traffic = gpu.tuning.split, 2 * splits * partial_bytes
    return tuning.launch_cycles + tuning.partial_cycles * splits + traffic / tuning.l2_bytes_per_cycle


@contextmanager
def shared_sum(
    planner: Planner, out: Array, dtype: str, splits: int, eta: float | None = None, relu: bool = False
) -> Iterator[Array]:
    """The array that the first of `splits` partial results of a dense `out` goes to; the others follow it."""
    if splits == 1 and eta is None:
        yield out
        return
    partials = planner.temporary(dense((splits * out.size,), dtype))
    yield like(out, dtype)._replace(buffer=partials.buffer)

    width = PACK_BYTES // max(partials.itemsize, out.itemsize)
    width = 1 if out.size % width or out.misalignment else width
    packs, most_blocks, tuning = out.size // width, planner.gpu.most_blocks(THREADS), planner.gpu.tuning.split
    # Few elements with many parts: several threads take each, but neighbours still read a whole sector.
    to_fill = ceil_div(int(most_blocks * THREADS * tuning.filled_share), packs)
    pack_threads = min(
        next_power_of_two(min(ceil_div(splits, tuning.thread_partials), to_fill)), THREADS // 2
    )
    blocks = min(ceil_div(packs, THREADS // pack_threads), most_blocks)
    totals, squares = (
        (out, None) if eta is None else (partials, planner.temporary(dense((blocks,), "float64")))
    )
    kernel = Kernel("l1/finish.cu", template("add_partials", dtype, totals.dtype, width, relu))
    struct = pack({"size": longs(packs), "count": ints(splits), "pack_threads": ints(pack_threads)})
    planner.launch(kernel, blocks, THREADS, THREADS * PACK_BYTES, struct, totals, partials, squares)
    if eta is not None:
        kernel = Kernel("l1/finish.cu", template("rescale", dtype, out.dtype))
        norm = reals("float64", eta * math.sqrt(out.size))
        struct = pack({"norm": norm, "size": longs(out.size), "squares": ints(blocks)})
        blocks = min(ceil_div(out.size, THREADS), most_blocks)
        planner.launch(kernel, blocks, THREADS, THREADS, struct, out, totals, squares)
