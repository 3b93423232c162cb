"""The launches of the search and of its gradient."""

from typing import NamedTuple

from cupyops._arrays import Array, compute_type, dense
from cupyops._kernels.l1.problem import MAX_EXTENT
from cupyops._kernels.l1.search import add_search
from cupyops._kernels.l1.selection import sort
from cupyops._kernels.pointwise import written_as
from cupyops._plan.integers import ceil_div
from cupyops._plan.launches import Kernel, Planner, template
from cupyops._plan.structs import Struct, divisors, ints, longs, pack

THREADS = 256  # of cuda/l1/search/gradient.cu


class Search(NamedTuple):
    k: int


class Side(NamedTuple):
    of_data: bool  # the gradient is that of the data


def search(
    planner: Planner, distances: Array, indices: Array, queries: Array, data: Array, settings: Search
) -> None:
    if max(*queries.shape, *data.shape) > MAX_EXTENT:
        raise ValueError(
            f"the axes of queries {queries.shape} and data {data.shape} must stay below 2**31 on the GPU"
        )
    add_search(planner, distances, indices, queries, data)


def gradient(
    planner: Planner, out: Array, g: Array, indices: Array, queries: Array, data: Array, side: Side
) -> None:
    if indices.size > MAX_EXTENT:
        raise ValueError("the neighbours are too many for one gradient on the GPU; split the queries")
    own, other = (data, queries) if side.of_data else (queries, data)
    matrices = {"g": g, "indices": indices, "own": own, "other": other}
    fields: Struct = {
        **{name: {"row": longs(m.strides[0]), "column": longs(m.strides[1])} for name, m in matrices.items()},
        "size": longs(out.size),
        "columns": divisors(out.shape[1], wide=True),
        "k": divisors(indices.shape[1]),
        "pairs": ints(indices.size),
        "other_rows": ints(other.shape[0]),
    }

    def launch(name: str, threads: int, *arrays: Array | None) -> None:
        kernel = Kernel("l1/search/gradient.cu", name)
        planner.launch(kernel, ceil_div(threads, THREADS), THREADS, 0, pack(fields), *arrays)

    rows = pairs = None
    if side.of_data:
        rows, pairs = (planner.temporary(dense((1, max(indices.size, 1)), t)) for t in ("uint32", "int32"))
        if indices.size:
            launch(template("list_pairs", indices.dtype), indices.size, rows, pairs, indices)
            sort(planner, rows, pairs)
    with written_as(planner, out, dense(out.shape, out.dtype)) as result:
        arrays = result, g, own, other, indices
        name = template("pull_neighbours", compute_type(g, own, other), *(array.dtype for array in arrays))
        launch(name, out.size, *arrays, rows, pairs)
