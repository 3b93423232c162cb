"""Under `torch.fx.symbolic_trace`, a layer or a call of a function is one node."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Proxy, Tracer, has_side_effect

from cupyops import _bridges
from cupyops._operator import OPERATORS, Operator, Settings


def cupyops_call(name: str, arrays: Sequence[Any], settings: Sequence[Any], out: Any) -> Any:
    """Pickled graphs name this function. Unlike the op, it takes a tensor or a number in the same place."""
    operator = OPERATORS[name]
    return _bridges.call(operator, arrays, operator.settings(*settings), out)


@has_side_effect
def cupyops_write(*arguments: Any) -> Any:
    """A call with `out` is no dead code, though nothing may read its result."""
    return cupyops_call(*arguments)


def record(proxy: Proxy, operator: Operator, arrays: Sequence[Any], settings: Settings, out: Any) -> Any:
    target: Any = cupyops_call if out is None else cupyops_write
    arguments = operator.name, tuple(arrays), tuple(settings), out
    result: Any = proxy.tracer.create_proxy("call_function", target, arguments, {}, name=operator.name)
    return result if operator.result_count == 1 else tuple(result[i] for i in range(operator.result_count))


def keep_whole(tracer: Any, layer: Any) -> None:
    """Make a layer a leaf, which keeps its settings and hooks. By default only torch's own layers are."""
    if isinstance(tracer, Tracer) and not tracer.is_leaf_module(layer, tracer.path_of_module(layer)):
        kind, others = type(layer), tracer.is_leaf_module
        vars(tracer)["is_leaf_module"] = lambda module, name: type(module) is kind or others(module, name)
