"""CuPy arrays: CuPy's allocator and current stream."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cupyops._arrays import PACK_BYTES, Array
from cupyops._bridges.gpu import GpuProgram
from cupyops._bridges.programs import CACHED_CALLS
from cupyops._bridges.scalars import common_device, foreign, scalar
from cupyops._operator import Operator, Settings
from cupyops._runtime.program import cupy, current_device

ndarray = cupy.ndarray
_alloc = cupy.cuda.alloc


def call(operator: Operator, arrays: Sequence[Any], settings: Settings, out: Any = None) -> Any:
    if out is not None and not isinstance(out, ndarray):
        raise foreign("out", out, "CuPy")
    keys: list[Any] = []
    buffers = []
    for array in arrays if out is None else (*arrays, out):
        if isinstance(array, ndarray):
            data = array.data
            keys.append((array.shape, array.strides, array.dtype, data.ptr % PACK_BYTES, data.device_id))
            buffers.append(array)
        else:
            keys.append(None if array is None else scalar(operator, len(keys), array, "CuPy"))
            buffers.append(None)

    program, layouts = _prepare(operator, settings, False, *keys)
    if current_device() != program.device:
        with cupy.cuda.Device(program.device):
            return call(operator, arrays, settings, out)

    if out is None:
        for shape, dtype, nbytes, strides in layouts:
            out = ndarray(shape, dtype, _alloc(nbytes), strides)
            buffers.append(out)
        if len(layouts) > 1:
            out = tuple(buffers[len(arrays) :])
    elif program.hazards.found([0 if array is None else array.data.ptr for array in buffers]):
        program, _ = _prepare(operator, settings, True, *keys)

    # The pool hands freed memory only to later work on the same stream.
    workspace = _alloc(program.workspace) if program.workspace else None
    program.run(buffers, 0 if workspace is None else workspace.ptr, None)
    return out


@functools.lru_cache(CACHED_CALLS)
def _prepare(
    operator: Operator, settings: Settings, through_temporary: bool, *keys: Any
) -> tuple[GpuProgram, list[tuple[Any, ...]]]:
    device = common_device(operator, [key[-1] if isinstance(key, tuple) else None for key in keys])
    described = [_describe(name, key) for name, key in zip((*operator.arrays, "out"), keys, strict=False)]
    operands, out = described[: len(operator.arrays)], described[len(operator.arrays) :]
    results = operator.resolve(operands, settings, *out)
    layouts = [(r.shape, np.dtype(r.dtype), r.nbytes, _byte_strides(r)) for r in results]
    return GpuProgram(operator, operands, settings, results, device, through_temporary), layouts


def _describe(name: str, key: Any) -> Any:
    if not isinstance(key, tuple):
        return key
    shape, strides, dtype, misalignment, _ = key
    if not dtype.isnative or any(offset % dtype.itemsize for offset in (misalignment, *strides)):
        raise ValueError(f"{name} must hold aligned numbers in native byte order; pass a copy")
    return Array(shape, tuple(stride // dtype.itemsize for stride in strides), dtype.name, misalignment)


def _byte_strides(result: Array) -> tuple[int, ...] | None:
    """None for row-major, which CuPy sets up faster."""
    if result.size == 0 or result.order == tuple(range(result.ndim)):
        return None
    return tuple(stride * result.itemsize for stride in result.strides)
