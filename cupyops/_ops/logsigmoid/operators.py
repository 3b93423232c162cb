"""The descriptions of logsigmoid and its gradient."""

from collections.abc import Sequence
from typing import Any

from cupyops import _dtypes
from cupyops._arguments import check_grad_output
from cupyops._arrays import Array, Operand, gradient_like, shape_of
from cupyops._operator import Framework, NoSettings, Operator, Part, Ranks
from cupyops._ops.batching import spread_pair
from cupyops._ops.logsigmoid import onnx, plan, reference
from cupyops._ops.rules import tangent_of_gradient


def _results(x: Operand, settings: NoSettings) -> tuple[Array]:
    return _grad_results(None, x, settings)


def _grad_results(grad_output: Operand, x: Operand, settings: NoSettings) -> tuple[Array]:
    check_grad_output(grad_output, shape_of(x))
    return (gradient_like(x, grad_output),)


def _gradient(
    framework: Framework, wanted: Sequence[bool], g: Any, x: Any, settings: NoSettings
) -> tuple[Any]:
    return (framework.call(LOGSIGMOID_GRAD, (g, x), settings),)


def _second_gradient(
    framework: Framework, wanted: Sequence[bool], h: Any, g: Any, x: Any, settings: NoSettings
) -> tuple[Any, Any]:
    """sigmoid(x) * sigmoid(-x) keeps both tails, where s * (1 - s) loses one."""
    if not isinstance(x, float):
        x = framework.cast(x, _dtypes.widen(framework.dtype(h)))
    by_g = framework.call(LOGSIGMOID_GRAD, (h, x), settings)
    by_x = framework.call(LOGSIGMOID_GRAD, (-by_g * g, -x), settings) if wanted[1] else None
    return by_g, by_x


def _tangent(framework: Framework, of_x: Any, x: Any, settings: NoSettings) -> tuple[Any]:
    return _gradient(framework, (True,), of_x, x, settings)


def _grad_tangent(framework: Framework, *arguments: Any) -> tuple[Any]:
    return (tangent_of_gradient(framework, LOGSIGMOID_GRAD, *arguments),)


def _batched(framework: Framework, mapped: Sequence[bool], x: Any, settings: NoSettings) -> Any:
    return framework.call(LOGSIGMOID, (x,), settings)


def _grad_batched(framework: Framework, mapped: Sequence[bool], g: Any, x: Any, settings: NoSettings) -> Any:
    if isinstance(x, float):
        return None
    return framework.call(LOGSIGMOID_GRAD, spread_pair(framework, mapped, g, x), settings)


def _sharded(ranks: Ranks, *arguments: Any) -> Any:
    *arrays, settings = arguments
    operator = LOGSIGMOID if len(arrays) == 1 else LOGSIGMOID_GRAD
    return (Part(ranks.call(operator, list(map(ranks.part, arrays)), settings)),)


LOGSIGMOID = Operator(
    "logsigmoid",
    ("x",),
    NoSettings,
    _results,
    plan.logsigmoid,
    reference.logsigmoid,
    _gradient,
    _batched,
    pointwise=True,
    exported=onnx.logsigmoid,
    tangent=_tangent,
    sharded=_sharded,
)
LOGSIGMOID_GRAD = Operator(
    "logsigmoid_grad",
    ("grad_output", "x"),
    NoSettings,
    _grad_results,
    plan.logsigmoid_grad,
    reference.logsigmoid_grad,
    _second_gradient,
    _grad_batched,
    pointwise=True,
    tangent=_grad_tangent,
    sharded=_sharded,
)
