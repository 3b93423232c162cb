"""A call on the memory of plain tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cupyops._arrays import PACK_BYTES, Array
from cupyops._bridges.programs import CACHED_CALLS, HostProgram
from cupyops._bridges.scalars import common_device, scalar
from cupyops._bridges.torch import private, step
from cupyops._operator import Operator, Settings


def is_watched(arrays: Sequence[Any]) -> bool:
    """Whether a compiler, tracer, transform or mode must see the call."""
    return (
        torch.compiler.is_dynamo_compiling()
        or private.dispatch_mode_count() > 0
        or torch.overrides.has_torch_function(arrays)
        or private.transforms_active()
        or private.in_forward_mode()
        or torch.jit.is_tracing()
    )


@private.skipped_by_compiler
def run(operator: Operator, arrays: Sequence[Any], settings: Settings, out: Any = None) -> Any:
    keys: list[Any] = []
    pointers = []
    arguments = arrays if out is None else (*arrays, out)
    for array in arguments:
        if array is not None and isinstance(array, Tensor):
            pointer = array.data_ptr()
            keys.append((array.shape, array.stride(), array.dtype, pointer % PACK_BYTES, array.device))
            pointers.append(pointer)
        else:
            keys.append(scalar(operator, len(keys), array, "PyTorch"))
            pointers.append(0)

    program, ends, layouts, device, current_stream = _prepare(operator, settings, False, *keys)
    for position, name, end in ends:
        check_storage(name, arguments[position], end)
    if operator.rescaled and operator.gradient is None:  # all that a compiled backward pass shows of a weight
        step.note(operator.rescaled_array(arrays), settings.eta)

    if out is None:
        results = []
        for shape, strides, dtype in layouts:
            result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            results.append(result)
            pointers.append(result.data_ptr())
        out = results[0] if len(results) == 1 else tuple(results)
    else:
        if out.is_cuda and program.hazards.found(pointers):
            program = _prepare(operator, settings, True, *keys)[0]
        torch.autograd.graph.increment_version(out)

    # The allocator hands freed memory only to later work on the same stream.
    workspace = (
        torch.empty(program.workspace, dtype=torch.uint8, device=device) if program.workspace else None
    )
    program.run(pointers, 0 if workspace is None else workspace.data_ptr(), current_stream())
    return out


def check_storage(name: str, tensor: Tensor, end: int) -> None:
    """`end` counts the elements from its first to past its last."""
    if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + end) * tensor.itemsize:
        raise ValueError(
            f"the storage of {name} was freed or shrunk, as FSDP does outside a module's own passes; "
            "gather or reallocate it first"
        )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(CACHED_CALLS)
def _prepare(
    operator: Operator, settings: Settings, through_temporary: bool, *keys: Any
) -> tuple[Any, list[tuple[Any, ...]], list[tuple[Any, ...]], torch.device, Callable[[], Any]]:
    device = common_device(operator, [key[-1] if isinstance(key, tuple) else None for key in keys])
    described = [
        Array(tuple(key[0]), key[1], dtype_name(key[2]), key[3]) if isinstance(key, tuple) else key
        for key in keys
    ]
    operands, out = described[: len(operator.arrays)], described[len(operator.arrays) :]
    results = operator.resolve(operands, settings, *out)
    layouts = [(result.shape, result.strides, getattr(torch, result.dtype)) for result in results]
    ends = [
        (position, name, array.span[1])
        for position, (name, array) in enumerate(zip((*operator.arrays, "out"), described, strict=False))
        if isinstance(array, Array) and array.size
    ]
    if device.type == "cpu":
        return HostProgram(operator, operands, settings, results), ends, layouts, device, lambda: None
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"the tensors are on device {device}; move them to an NVIDIA GPU or the CPU")

    from cupyops._bridges.gpu import GpuProgram
    from cupyops._runtime.program import Stream

    program = GpuProgram(operator, operands, settings, results, device.index, through_temporary)
    raw_stream, index = private.stream_getter(), device.index
    return program, ends, layouts, device, lambda: Stream(raw_stream(index))
