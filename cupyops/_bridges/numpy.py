"""Host arrays: the NumPy implementation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cupyops._arrays import PACK_BYTES, Array
from cupyops._bridges.scalars import SCALARS, foreign, scalar
from cupyops._operator import Operator, Settings


def call(operator: Operator, arrays: Sequence[Any], settings: Settings, out: Any = None) -> Any:
    arrays = [_adopt(operator, position, value) for position, value in enumerate(arrays)]
    if out is not None:
        if not isinstance(out, np.ndarray):
            raise foreign("out", out, "NumPy")
        if not out.flags.writeable:
            raise ValueError("out is read-only; pass a writable array")
    layouts = operator.resolve([describe(array) for array in arrays], settings, describe(out))
    results = [_allocate(layout) for layout in layouts] if out is None else [out]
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
            operator.reference(*map(np.asarray, results), *arrays, *settings)


def describe(value: Any) -> Any:
    """The `Array` of a NumPy array; scalars and None describe themselves."""
    if not isinstance(value, np.ndarray):
        return value
    strides = tuple(stride // (value.itemsize or 1) for stride in value.strides)
    return Array(value.shape, strides, value.dtype.name, value.ctypes.data % PACK_BYTES)


def _adopt(operator: Operator, position: int, value: Any) -> np.ndarray | float | None:
    name = operator.arrays[position]
    if value is None or isinstance(value, SCALARS):
        return scalar(operator, position, value, "NumPy")
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; pass {name}.filled(value)")
    if hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray):
        raise foreign(name, value, "NumPy")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None


def _allocate(layout: Array) -> np.ndarray:
    strides = tuple(stride * layout.itemsize for stride in layout.strides)
    return np.ndarray(layout.shape, layout.dtype, strides=strides)
