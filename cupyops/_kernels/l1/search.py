"""The k nearest rows in bounded workspace, for one batch of queries after another.

Where k is a small share of the rows, only the minima of runs are stored, as cuda/l1/runs.cuh explains.
Otherwise the distances themselves are, a chunk of rows at a time. Neither way's cost depends on the values.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cupyops import _dtypes
from cupyops._arrays import Array, dense
from cupyops._kernels.l1 import costs
from cupyops._kernels.l1.direct import Direct, direct_estimates
from cupyops._kernels.l1.partials import WORKSPACE_BYTES as SPLIT_BYTES
from cupyops._kernels.l1.partials import shared_sum
from cupyops._kernels.l1.problem import Axis, Problem, Sliding, arrange
from cupyops._kernels.l1.rows import Compared, compared
from cupyops._kernels.l1.selection import key_type, select, sort
from cupyops._kernels.l1.sums import sum_estimates
from cupyops._kernels.l1.tiled import Tiled
from cupyops._kernels.l1.window import Window
from cupyops._kernels.pointwise import copy
from cupyops._plan.gpu import Gpu
from cupyops._plan.integers import ceil_div, round_up
from cupyops._plan.launches import Planner, template

WORKSPACE_BYTES = 63 * 10**6  # the documented limit is 64 MB
RUNS = tuple(2**n for n in range(3, 17))  # their lengths


class Method(NamedTuple):
    batch: int  # of queries
    run: int  # or 1, to store distances
    columns: int  # that a query has of minima, or of distances at a time


def add_search(planner: Planner, distances: Array, indices: Array, queries: Array, data: Array) -> None:
    """The results are row-major."""
    pair, (count, k) = compared(queries, data, distances.dtype), distances.shape
    method = costs.quickest(_methods(planner.gpu, pair, distances))
    keys = planner.temporary(
        dense((method.batch, method.columns), pair.dtype if method.run > 1 else distances.dtype)
    )
    if method.run > 1:
        runs = planner.temporary(dense((method.batch, k), "int32"))
        candidates = planner.temporary(dense((method.batch, k * method.run), distances.dtype))
    for first in range(0, count, method.batch):
        part, best, rows = (
            planner.rows(array, first, method.batch) for array in (pair.a, distances, indices)
        )
        if method.run > 1:
            scratch = (planner.rows(array, 0, part.shape[0]) for array in (keys, runs, candidates))
            _by_runs(planner, pair._replace(a=part), best, rows, *scratch)
        else:
            _by_chunks(planner, pair._replace(a=part), best, rows, keys, whole=method.batch == count)
    sort(planner, distances, indices)


def _methods(gpu: Gpu, pair: Compared, distances: Array) -> Iterator[tuple[float, Method]]:
    """Each that fits the workspace, with its cycles."""
    tuning, (count, k), rows = gpu.tuning.search, distances.shape, pair.b.shape[0]
    words = pair.b.shape[1] * max(pair.b.itemsize / 4, 1)
    refined_word = tuning.lone_word if pair.dtype in _dtypes.FLOATS else tuning.read_word

    def batch_for(query_bytes: int) -> int:
        most = WORKSPACE_BYTES // query_bytes
        step = tuning.batch_queries if tuning.batch_queries <= most < count else 1
        return min(count, round_up(ceil_div(count, ceil_div(count, most // step * step)), step))

    def cycles(batch: int, launches: int, keys: int, refined: int) -> float:
        batches = ceil_div(count, batch)
        summing = words * (
            rows * max(tuning.read_word, count / batches * tuning.term) + batch * refined * refined_word
        )
        selecting = ceil_div(batch, gpu.multiprocessors) * keys * tuning.key
        return batches * (launches * tuning.launch_cycles + selecting + summing / gpu.multiprocessors)

    # A chunk that is shorter than k would spend its time on the keys that are kept.
    room = WORKSPACE_BYTES // distances.itemsize
    batch = batch_for(min(rows, room, max(k, room // (2 * tuning.batch_queries))) * distances.itemsize)
    chunks = ceil_div(rows, room // batch)
    yield cycles(batch, 2 * chunks, rows + (chunks - 1) * k, 0), Method(batch, 1, ceil_div(rows, chunks))

    for run in RUNS:
        minima = ceil_div(rows, run)
        query_bytes = minima * _dtypes.ITEMSIZE[pair.dtype] + k * (4 + run * distances.itemsize)
        if k < minima and query_bytes <= WORKSPACE_BYTES:
            batch = batch_for(query_bytes)
            yield cycles(batch, 5, minima + k * run, k * run), Method(batch, run, minima)


def _problem(pair: Compared, out: Array, queries: Axis, *spatial: Sliding) -> Problem:
    """The data is the source, and the queries are the weight."""
    channels = Axis(pair.a.shape[1], (pair.b.strides[1], pair.a.strides[1], 0, 0))
    return arrange((pair.b, pair.a, None, out), pair.dtype, [], queries, channels, spatial)


def _every_pair(pair: Compared, out: Array, in_extra: int, in_out: int) -> Problem:
    """Given the strides from one query to the next."""
    queries = Axis(pair.a.shape[0], (0, pair.a.strides[0], in_extra, in_out))
    return _problem(pair, out, queries, Sliding.plain(pair.b.shape[0], (pair.b.strides[0], 0, 0, 1)))


def _by_chunks(
    planner: Planner, pair: Compared, best: Array, indices: Array, room: Array, whole: bool
) -> None:
    rows, chunk = pair.b.shape[0], room.shape[1]
    # Each split sum takes workspace of its own.
    may_split = whole and chunk == rows and room.nbytes + SPLIT_BYTES <= WORKSPACE_BYTES
    for first in range(0, rows, chunk):
        data = planner.rows(pair.b, first, chunk)
        keys = dense((best.shape[0], data.shape[0]), room.dtype)._replace(buffer=room.buffer)
        problem = _every_pair(pair._replace(b=data), keys, 0, data.shape[0])
        estimates = sum_estimates(planner.gpu, pair.formula, problem)
        choice = costs.quickest(estimate for estimate in estimates if may_split or estimate[1].splits == 1)
        with shared_sum(planner, keys, pair.dtype, choice.splits) as out:
            choice.launch(planner, out)
        select(planner, best, indices, keys, first_row=first)


def _by_runs(
    planner: Planner,
    pair: Compared,
    best: Array,
    indices: Array,
    minima: Array,
    runs: Array,
    candidates: Array,
) -> None:
    gpu, (count, k), (rows, columns) = planner.gpu, best.shape, pair.b.shape
    run, exact = candidates.shape[1] // k, pair.dtype not in _dtypes.FLOATS

    copy(planner, minima._replace(dtype=f"float{8 * minima.itemsize}"), math.nan)
    minima = minima._replace(dtype=key_type(minima))
    formula = pair.formula._replace(epilogue=template("RunMinima", run))
    first = costs.quickest(
        (cycles, choice)
        for cycles, choice in sum_estimates(gpu, formula, _every_pair(pair, minima, minima.shape[1], 0))
        if choice.splits == 1 and run % choice.policy.strip.length == 0
    )
    first.launch(planner, minima)
    bits = max(255 * columns * pair.b.itemsize, 1).bit_length() if exact else None
    select(planner, None, runs, minima, bits=bits)

    formula = pair.formula._replace(epilogue=template("InChosenRuns", run), more=(runs,))
    problem = _problem(
        pair,
        candidates,
        Axis(count, (0, pair.a.strides[0], k, k * run)),
        Sliding.plain(k, (0, 0, 1, run)),
        Sliding(Window(rows, run), (pair.b.strides[0], 0, 0, 1)),
    )
    # Floats must be added in the same order again, or the runs that were chosen might not hold the least.
    # A thread that reads whole rows takes only one, or their lines would leave the L1 cache half read.
    second = costs.quickest(
        (cycles, choice)
        for cycles, choice in direct_estimates(gpu, problem, formula)
        if choice.splits == 1 and (exact or _sharers(choice) == _sharers(first))
        if _sharers(choice) > 1 or choice.policy.strip.length == 1
    )
    second.launch(planner, candidates)
    select(planner, best, indices, candidates, runs=runs, rows=rows)


def _sharers(choice: Tiled | Direct) -> int:
    """The threads that share a sum."""
    return choice.policy.task_threads if isinstance(choice, Direct) else 1
