"""The descriptions of the search and of its gradient for either side."""

from collections.abc import Sequence
from typing import Any

from cupyops._arguments import array
from cupyops._arrays import Array, Operand, compute_type, dense, gradient_like
from cupyops._operator import Framework, Operator, Part, Ranks
from cupyops._ops.batching import batch_size, item_shape, spread
from cupyops._ops.knn import plan, reference
from cupyops._ops.knn.plan import Search, Side
from cupyops._ops.rules import widened


def _results(queries: Operand, data: Operand, settings: Search) -> tuple[Array, Array]:
    queries, data = array("queries", queries, "(P, K)"), array("data", data, "(R, K)")
    if queries.ndim != 2 or data.ndim != 2 or queries.shape[1] != data.shape[1]:
        raise ValueError(
            f"queries and data must have shapes (P, K) and (R, K), not {queries.shape} and {data.shape}"
        )
    if not 1 <= settings.k <= data.shape[0]:
        raise ValueError(f"k must be from 1 to the {data.shape[0]} rows of data, not {settings.k}")
    shape = queries.shape[0], settings.k
    return dense(shape, compute_type(queries, data)), dense(shape, "int64")


def _grad_results(g: Array, indices: Array, queries: Array, data: Array, side: Side) -> tuple[Array]:
    distances, _ = _results(queries, data, Search(indices.shape[-1]))
    if g.shape != distances.shape or indices.shape != distances.shape:
        raise ValueError(f"grad_output and indices must have the result's shape {distances.shape}")
    own = data if side.of_data else queries
    return (dense(own.shape, gradient_like(own, g, queries, data).dtype),)


def _gradient(
    framework: Framework,
    wanted: Sequence[bool],
    g: Any,
    indices: Any,
    queries: Any,
    data: Any,
    settings: Search,
) -> tuple[Any, ...]:
    return tuple(
        framework.call(KNN_GRAD, (g, indices, queries, data), Side(of_data)) if wanted[of_data] else None
        for of_data in (False, True)
    )


def _stacked(batch: Any) -> Any:
    """The rows of all its matrices."""
    return batch.reshape((batch.shape[0] * batch.shape[1], batch.shape[2]))


def _batched(framework: Framework, mapped: Sequence[bool], queries: Any, data: Any, settings: Search) -> Any:
    return None if mapped[1] else framework.call(KNN, (_stacked(queries), data), settings)


def _grad_batched(
    framework: Framework, mapped: Sequence[bool], g: Any, indices: Any, queries: Any, data: Any, side: Side
) -> Any:
    if mapped[3] or side.of_data:
        return None
    shape = (batch_size(mapped, g, indices, queries),)
    pairs = zip((g, indices, queries), mapped, strict=False)
    rows = [_stacked(spread(framework, m, flag, shape + item_shape(m, flag))) for m, flag in pairs]
    return framework.call(KNN_GRAD, (*rows, data), side)


def _sharded(ranks: Ranks, queries: Any, data: Any, settings: Search) -> tuple[Any, ...]:
    return tuple(map(Part, ranks.call(KNN, (ranks.part(queries), ranks.whole(data)), settings)))


def _grad_sharded(ranks: Ranks, g: Any, indices: Any, queries: Any, data: Any, side: Side) -> tuple[Any]:
    rows, data = [ranks.part(matrix) for matrix in (g, indices, queries)], ranks.whole(data)
    if not side.of_data:
        return (Part(ranks.call(KNN_GRAD, (*rows, data), side)),)
    return (ranks.reduce(ranks.call(KNN_GRAD, (*rows, widened(ranks, data, g, queries)), side), "sum"),)


KNN = Operator(
    "l1_knn",
    ("queries", "data"),
    Search,
    _results,
    plan.search,
    reference.search,
    _gradient,
    _batched,
    result_count=2,
    index_results=(1,),
    narrows=True,
    sharded=_sharded,
)
KNN_GRAD = Operator(
    "l1_knn_grad",
    ("grad_output", "indices", "queries", "data"),
    Side,
    _grad_results,
    plan.gradient,
    reference.gradient,
    batched=_grad_batched,
    sharded=_grad_sharded,
)
