"""Host arrays: the NumPy implementation."""

import functools
from collections.abc import MutableSequence, Sequence
from typing import Any

import numpy as np

from cupyops._arrays import PACK_BYTES, Array, Shape
from cupyops._bridges.scalars import SCALARS, foreign, library_of, masked, read_only_out, scalar
from cupyops._operator import Operator, Settings

_MAX_AXES = 64  # NumPy's


def call(operator: Operator, arrays: Sequence[Any], settings: Settings, out: Any = None) -> Any:
    arrays = [_adopt(operator, position, value) for position, value in enumerate(arrays)]
    if out is not None:
        if not isinstance(out, np.ndarray):
            operator.resolve([describe(array) for array in arrays], settings)  # an input may be at fault
            raise foreign("out", out, "NumPy")
        if not out.flags.writeable:
            raise read_only_out()
    layouts = _resolve(operator, settings, *map(_key, (out, *arrays)))
    if out is None:
        results = [np.ndarray(shape, dtype, strides=strides) for shape, dtype, strides in layouts]
    else:
        results = [out]
    compute(operator, results, arrays, settings)
    return results[0] if len(results) == 1 else tuple(results)


def compute(
    operator: Operator, results: Sequence[np.ndarray], arrays: Sequence[Any], settings: Settings
) -> None:
    """Fill the results of a checked call."""
    out = results[0]
    if any(isinstance(array, np.ndarray) and np.may_share_memory(out, array) for array in arrays):
        temporary = np.empty_like(out)
        compute(operator, [temporary], arrays, settings)
        out[...] = temporary
    elif any(result.size for result in results):
        with np.errstate(all="ignore"):  # as on the GPU, NaN and infinity propagate in silence
            operator.reference(*map(np.asarray, results), *arrays, settings)


def describe(value: Any) -> Any:
    """The `Array` of a NumPy array; scalars and None describe themselves."""
    if not isinstance(value, np.ndarray):
        return value
    return _describe(*_key(value))._replace(misalignment=value.ctypes.data % PACK_BYTES)


def _key(value: Any) -> Any:
    """What the checks depend on, which a scalar's value is no part of."""
    if isinstance(value, np.ndarray):
        return value.shape, value.strides, value.dtype
    return None if value is None else 0.0


def _describe(shape: Shape, strides: Shape, dtype: np.dtype) -> Array:
    return Array(shape, tuple(stride // (dtype.itemsize or 1) for stride in strides), dtype.name)


@functools.lru_cache(1024)
def _resolve(operator: Operator, settings: Settings, *keys: Any) -> list[tuple[Shape, np.dtype, Shape]]:
    """Check a call, given the keys of `out` and the arrays; each result's shape, dtype and byte strides."""
    out, *operands = (_describe(*key) if isinstance(key, tuple) else key for key in keys)
    return [
        (result.shape, np.dtype(result.dtype), tuple(stride * result.itemsize for stride in result.strides))
        for result in operator.resolve(operands, settings, out)
    ]


def _adopt(operator: Operator, position: int, value: Any) -> np.ndarray | float | None:
    if type(value) is np.ndarray:
        return value
    if value is None or isinstance(value, SCALARS):
        return scalar(operator, position, value, "NumPy")
    name = operator.arrays[position]
    _check_host_data(name, value)
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    _check_host_data(name, array)  # `__array__` may give a masked one
    return np.asarray(array)


def _check_host_data(name: str, value: Any, depth: int = 0) -> None:
    """At any depth of a list, NumPy would drop a mask or a tensor's gradient, or copy from a GPU."""
    if isinstance(value, np.ma.MaskedArray):
        raise masked(name)
    if isinstance(value, tuple | MutableSequence):
        if depth == _MAX_AXES:
            raise ValueError(f"{name.partition('[')[0]} is not an array: it has more than {depth} axes")
        if not set(map(type, value)) <= {float, int, bool}:
            for index, item in enumerate(value):
                if not isinstance(item, SCALARS):
                    _check_host_data(f"{name}[{index}]", item, depth + 1)
    elif not isinstance(value, np.ndarray) and (
        hasattr(value, "__dlpack_device__") or hasattr(value, "__cuda_array_interface__")
    ):
        if depth:
            raise TypeError(
                f"{name} is a {library_of(value)} array, but a list counts as a NumPy array; "
                "stack the items with their own library"
            )
        raise foreign(name, value, "NumPy")
