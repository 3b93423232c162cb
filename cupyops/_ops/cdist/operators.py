"""The descriptions of the L1 distance and of its gradient for either side."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from cupyops._arguments import array, broadcast, check_grad_output
from cupyops._arrays import Array, Operand, compute_type, dense, gradient_like
from cupyops._operator import NO_SETTINGS, Framework, NoSettings, Operator, Part, Ranks
from cupyops._ops.batching import aligned, batch_size, item_shape, spread, spread_grad_output
from cupyops._ops.cdist import onnx, plan, reference
from cupyops._ops.cdist.plan import Side
from cupyops._ops.rules import widened


def _results(a: Operand, b: Operand, settings: NoSettings = NO_SETTINGS) -> tuple[Array]:
    a, b = array("a", a, "(..., P, K)"), array("b", b, "(..., R, K)")
    pairs = list(zip_longest(reversed(a.shape[:-2]), reversed(b.shape[:-2]), fillvalue=1))
    leading = [extent for pair in reversed(pairs) if (extent := broadcast(*pair)) is not None]
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1] or len(leading) < len(pairs):
        raise ValueError(
            "a and b must have shapes (..., P, K) and (..., R, K) whose leading axes broadcast, "
            f"not {a.shape} and {b.shape}"
        )
    return (dense((*leading, a.shape[-2], b.shape[-2]), compute_type(a, b)),)


def _grad_results(grad_output: Operand, a: Operand, b: Operand, side: Side) -> tuple[Array]:
    check_grad_output(grad_output, _results(a, b)[0].shape)
    return (gradient_like(b if side.of_b else a, grad_output, a, b),)


def _gradient(
    framework: Framework, wanted: Sequence[bool], g: Any, a: Any, b: Any, settings: NoSettings
) -> tuple[Any, ...]:
    return tuple(
        framework.call(CDIST_GRAD, (g, a, b), Side(of_b)) if wanted[of_b] else None for of_b in (False, True)
    )


def _aligned(mapped: Sequence[bool], a: Any, b: Any) -> tuple[Any, Any]:
    rank = max(a.ndim - mapped[0], b.ndim - mapped[1])
    return aligned(a, mapped[0], rank), aligned(b, mapped[1], rank)


def _batched(framework: Framework, mapped: Sequence[bool], a: Any, b: Any, settings: NoSettings) -> Any:
    return framework.call(CDIST, _aligned(mapped, a, b), settings)


def _grad_batched(framework: Framework, mapped: Sequence[bool], g: Any, a: Any, b: Any, side: Side) -> Any:
    size, sides, flags = batch_size(mapped, g, a, b), [a, b], list(mapped[1:])
    of_b = side.of_b
    shapes = [item_shape(matrix, flag) for matrix, flag in zip(sides, flags, strict=True)]
    (distances,) = _results(dense(shapes[0], "float32"), dense(shapes[1], "float32"))
    g = spread_grad_output(framework, g, mapped[0], (size, *distances.shape))
    # Each item has a gradient of its own, even of a side that they all share.
    sides[of_b], flags[of_b] = spread(framework, sides[of_b], flags[of_b], (size, *shapes[of_b])), True
    return framework.call(CDIST_GRAD, (g, *_aligned(flags, *sides)), side)


def _split_sides(a: Any, b: Any) -> tuple[bool, bool]:
    """Whether the first axis of each is that of the distances."""
    (distances,) = _results(dense(a.shape, "float32"), dense(b.shape, "float32"))
    of_a, of_b = (side.ndim == distances.ndim and side.shape[0] == distances.shape[0] for side in (a, b))
    return of_a, of_b and b.ndim > 2


def _parts(ranks: Ranks, a: Any, b: Any) -> list[Any]:
    return [
        ranks.part(s) if split else ranks.whole(s)
        for s, split in zip((a, b), _split_sides(a, b), strict=True)
    ]


def _sharded(ranks: Ranks, a: Any, b: Any, settings: NoSettings) -> tuple[Any]:
    return (Part(ranks.call(CDIST, _parts(ranks, a, b), settings)),)


def _grad_sharded(ranks: Ranks, g: Any, a: Any, b: Any, side: Side) -> tuple[Any]:
    sides = _parts(ranks, a, b)
    if _split_sides(a, b)[side.of_b]:
        return (Part(ranks.call(CDIST_GRAD, (ranks.part(g), *sides), side)),)
    sides[side.of_b] = widened(ranks, sides[side.of_b], g, a, b)
    return (ranks.reduce(ranks.call(CDIST_GRAD, (ranks.part(g), *sides), side), "sum"),)


CDIST = Operator(
    "l1_cdist",
    ("a", "b"),
    NoSettings,
    _results,
    plan.distances,
    reference.distances,
    _gradient,
    _batched,
    exported=onnx.distances,
    narrows=True,
    sharded=_sharded,
)
CDIST_GRAD = Operator(
    "l1_cdist_grad",
    ("grad_output", "a", "b"),
    Side,
    _grad_results,
    plan.gradient,
    reference.gradient,
    batched=_grad_batched,
    sharded=_grad_sharded,
)
