"""The descriptions of the L1 distance and of its gradient for either side."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from cupyops._arguments import array, check_grad_output
from cupyops._arrays import Array, Operand, compute_type, dense, gradient_like
from cupyops._operator import NO_SETTINGS, Framework, NoSettings, Operator
from cupyops._ops.batching import aligned, batch_size, item_shape, spread, spread_grad_output
from cupyops._ops.cdist import onnx, plan, reference
from cupyops._ops.cdist.plan import Side


def _results(a: Operand, b: Operand, settings: NoSettings = NO_SETTINGS) -> tuple[Array]:
    a, b = array("a", a, "(..., P, K)"), array("b", b, "(..., R, K)")
    pairs = list(zip_longest(reversed(a.shape[:-2]), reversed(b.shape[:-2]), fillvalue=1))
    if (
        min(a.ndim, b.ndim) < 2
        or a.shape[-1] != b.shape[-1]
        or any(m != n and m != 1 and n != 1 for m, n in pairs)
    ):
        raise ValueError(
            "a and b must have shapes (..., P, K) and (..., R, K) whose leading axes broadcast, "
            f"not {a.shape} and {b.shape}"
        )
    leading = [n if m == 1 else m for m, n in reversed(pairs)]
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
)
CDIST_GRAD = Operator(
    "l1_cdist_grad",
    ("grad_output", "a", "b"),
    Side,
    _grad_results,
    plan.gradient,
    reference.gradient,
    batched=_grad_batched,
)
