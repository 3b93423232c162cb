"""The operators as `torch.ops.cupyops`, for compilers, transforms, modes and tensor subclasses.

An op takes a `Tensor?` for each array, then a `float?` for each (a scalar made into a tensor would promote),
then the settings.
"""

import hashlib
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cupyops._arrays import Array, Shape
from cupyops._bridges.scalars import common_device, scalar
from cupyops._bridges.torch import fx, onnx, private
from cupyops._bridges.torch.autograd import TORCH, OneLevel, any_tangent, join, record, split, with_tangents
from cupyops._bridges.torch.eager import check_storage, dtype_name, run
from cupyops._operator import OPERATORS, Operator, Settings, check_no_overlap, check_out

_LIBRARY = torch.library.Library("cupyops", "DEF")
_SCHEMA_TYPES = {
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    Shape: "int[]",
    float | None: "float?",
    int | None: "int?",
    tuple[float, float] | None: "float[]?",
}


def call(operator: Operator, arrays: Sequence[Any], settings: Settings, out: Any = None) -> Any:
    """`torch.compile` traces this, so it keeps no cache."""
    for name, array in zip((*operator.arrays, "out"), (*arrays, out), strict=True):
        if isinstance(array, torch.fx.Proxy):
            return fx.record(array, operator, arrays, settings, out)
        if isinstance(array, Tensor) and hasattr(array, "device_mesh"):
            import cupyops._bridges.torch.sharded  # noqa: F401  (registers the rules)
        if isinstance(array, Tensor) and (array.is_nested or array.layout != torch.strided):
            kind = "nested" if array.is_nested else f"of layout {array.layout}"
            raise TypeError(f"{name} must be a dense tensor, not one that is {kind}")
    tensors, scalars = split(arrays)
    scalars = [scalar(operator, position, value, "PyTorch") for position, value in enumerate(scalars)]
    op = partial(_exported, operator) if onnx.is_exporting() else _op(operator)
    if out is None:
        return op(*tensors, *scalars, *settings)

    common_device(operator, _devices((*tensors, out)))
    if all(tensor is None for tensor in tensors):  # the dispatcher needs a tensor; scalars alone are float64
        tensors[0], scalars[0] = out.new_full((), scalars[0], dtype=torch.float64), None
    result = op(*tensors, *scalars, *settings)
    check_out(describe(out), describe(result))
    if not torch.compiler.is_compiling():  # symbolic strides cannot be sorted; copy_ has a check of its own
        check_no_overlap(describe(out))
        if private.is_plain(out) and out.numel():
            check_storage("out", out, describe(out).span[1])
    return out.copy_(result)


def _op(operator: Operator) -> Any:
    return getattr(torch.ops.cupyops, operator.name).default


def unpack(operator: Operator, arguments: Sequence[Any]) -> tuple[list[Any], Settings]:
    count = len(operator.arrays)
    values = (tuple(value) if isinstance(value, list) else value for value in arguments[2 * count :])
    return join(arguments[:count], arguments[count : 2 * count]), operator.settings(*values)


def describe(array: Any, batch_axes: int = 0) -> Any:
    if not isinstance(array, Tensor):
        return array
    return Array(tuple(array.shape[batch_axes:]), array.stride()[batch_axes:], dtype_name(array.dtype))


def _devices(arrays: Sequence[Any]) -> list[Any]:
    return [array.device if isinstance(array, Tensor) else None for array in arrays]


def pack(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


@private.skipped_by_compiler
def _kernel(operator: Operator, *arguments: Any) -> Any:
    return run(operator, *unpack(operator, arguments))


def _exported(operator: Operator, *arguments: Any) -> Any:
    return onnx.call(operator, *unpack(operator, arguments))


@cache
def _fingerprint() -> str:
    """Of the Python source, since installs from a checkout change it under one version number."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return f"+cupyops-{hashlib.sha256(b''.join(path.read_bytes() for path in sources)).hexdigest()[:16]}"


def _fake(operator: Operator, *arguments: Any) -> Any:
    # The compiler's disk cache holds what our result and gradient rules gave, but its key has only the op's
    # name. Every compilation passes here before it looks there, whatever tag its thread or its user has set.
    if _fingerprint() not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _fingerprint()

    arrays, settings = unpack(operator, arguments)
    device = common_device(operator, _devices(arrays))
    layouts = operator.resolve([describe(array) for array in arrays], settings)
    return pack(
        [
            torch.empty_strided(r.shape, r.strides, dtype=getattr(torch, r.dtype), device=device)
            for r in layouts
        ]
    )


@private.skipped_by_compiler
def _autograd(operator: Operator, keys: Any, *arguments: Any) -> Any:
    """`register_autograd` would give zeros in forward mode, and fail under `torch.func.grad`."""
    if onnx.is_exporting():  # a graph that was captured before, such as a `torch.export` program
        return _exported(operator, *arguments)
    grad, forward_grad = torch.is_grad_enabled(), private.is_forward_grad_enabled()

    def below() -> Any:
        with private.below_autograd():
            return _op(operator).redispatch(keys & private.KEYS_BELOW_AUTOGRAD, *arguments)

    def below_in_callers_modes(*_: Any) -> Any:
        """An autograd function turns both modes off, but outer `torch.func` transforms need them."""
        with torch.set_grad_enabled(grad), private.set_forward_grad_enabled(forward_grad):
            return below()

    def recorded() -> Any:
        if not (grad and any(tensor.requires_grad for tensor in tensors)):
            return below_in_callers_modes() if dual else below()
        if not private.transforms_active():
            return record(lambda *_: below(), operator, *unpack(operator, arguments))
        with private.enable_single_level_autograd_function():
            return record(below_in_callers_modes, operator, *unpack(operator, arguments), OneLevel)

    tensors = [tensor for tensor in arguments[: len(operator.arrays)] if tensor is not None]
    dual = any_tangent(tensors)
    if not dual:
        return recorded()
    with private.set_forward_grad_enabled(False):  # the backward pass still finds the arrays' tangents
        results = recorded()
    return pack(with_tangents(operator, *unpack(operator, arguments), results))


def _vmap(operator: Operator, info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, int]:
    arrays, settings = unpack(operator, arguments)
    mapped = [axis is not None for axis in axes[: len(arrays)]]
    arrays = [a if axis is None else a.movedim(axis, 0) for a, axis in zip(arrays, axes, strict=False)]
    layouts = operator.resolve([describe(*pair) for pair in zip(arrays, mapped, strict=True)], settings)
    results = operator.batch(TORCH, mapped, arrays, settings, layouts)
    if results is None and info.batch_size == 0:
        first = arrays[mapped.index(True)]
        results = [first.new_empty((0, *r.shape), dtype=getattr(torch, r.dtype)) for r in layouts]
    elif results is None:
        columns = [a.unbind() if m else [a] * info.batch_size for a, m in zip(arrays, mapped, strict=True)]
        items = [operator.each(call(operator, item, settings)) for item in zip(*columns, strict=True)]
        results = [torch.stack(column) for column in zip(*items, strict=True)]
    return pack(results), 0


def _flops(operator: Any, *arguments: Any, out_val: Any) -> int:
    """Two for each term, as a convolution's multiply-add counts."""
    arrays, settings = unpack(operator, arguments)
    return 2 * operator.terms(*map(describe, arrays), settings)


def _schema(settings: Any) -> list[str]:
    defaults = {name: f"={value}" for name, value in settings._field_defaults.items()}
    fields = settings.__annotations__.items()
    return [f"{_SCHEMA_TYPES[kind]} {name}{defaults.get(name, '')}" for name, kind in fields]


def _register(operator: Operator) -> None:
    tensors = [f"Tensor? {name}" for name in operator.arrays]
    scalars = [f"float? {name}_scalar" for name in operator.arrays]
    arguments = ", ".join([*tensors, *scalars, *_schema(operator.settings)])
    results = ", ".join(["Tensor"] * operator.result_count)
    # A result's strides follow its inputs', so the compiler must keep those that it traced.
    tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    _LIBRARY.define(f"{operator.name}({arguments}) -> ({results})", tags=tags)
    _LIBRARY.impl(operator.name, partial(_kernel, operator), "CompositeExplicitAutograd")
    _LIBRARY.impl(operator.name, partial(_autograd, operator), "Autograd", with_keyset=True)
    torch.library.register_fake(_op(operator), partial(_fake, operator), lib=_LIBRARY)
    torch.library.register_vmap(_op(operator), partial(_vmap, operator), lib=_LIBRARY)
    if operator.terms:
        register_flop_formula(_op(operator).overloadpacket, get_raw=True)(partial(_flops, operator))


for _operator in OPERATORS.values():
    _register(_operator)
