"""Arrays known only through `__cuda_array_interface__`, such as Numba's.

`cupy.asarray` would block on the producer's stream, not order its later work, and ignore read-only memory.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cupyops._arrays import Array, Shape, dense
from cupyops._bridges import numpy as numpy_bridge
from cupyops._bridges.scalars import common_device, masked, of_one_library, read_only_out
from cupyops._operator import Operator, Settings, check_dtype
from cupyops._runtime.libraries import import_cupy

PROTOCOL = "__cuda_array_interface__"
_DEFAULT_STREAM = 1  # CUDA's legacy one, on which a producer that names none may still be working


class _Shared(NamedTuple):
    """What a producer says of its array."""

    name: str
    owner: Any
    pointer: int
    read_only: bool
    shape: Shape
    strides: Shape  # in bytes
    dtype: np.dtype
    stream: int

    def device(self) -> int | None:
        """None for an empty array, whose pointer means nothing."""
        if math.prod(self.shape) == 0:
            return None
        runtime = import_cupy().cuda.runtime
        attributes = runtime.pointerGetAttributes(self.pointer)
        if attributes.type == runtime.memoryTypeUnregistered:
            raise ValueError(f"{self.name} has a {PROTOCOL} whose pointer no GPU can read")
        return attributes.device

    def view(self) -> Any:
        """A CuPy array. Its device must be the current one."""
        cupy = import_cupy()
        if math.prod(self.shape) == 0:
            return cupy.empty(self.shape, self.dtype)
        low, high = Array(self.shape, self.strides, "uint8").span
        size = high - low + self.dtype.itemsize - 1
        memory = cupy.cuda.UnownedMemory(self.pointer + low, size, self.owner, cupy.cuda.runtime.getDevice())
        return cupy.ndarray(self.shape, self.dtype, cupy.cuda.MemoryPointer(memory, -low), self.strides)


def call(operator: Operator, arrays: Sequence[Any], settings: Settings, out: Any = None) -> Any:
    if not any(hasattr(value, PROTOCOL) for value in (*arrays, out)):  # not a matter of an array's type alone
        return numpy_bridge.call(operator, arrays, settings, out)
    values, names = of_one_library(operator, arrays, out, PROTOCOL)
    shared = {position: _read(name, values[position]) for position, name in names.items()}
    if out is not None and shared[len(arrays)].read_only:
        raise read_only_out()
    devices = [shared[position].device() if position in shared else None for position in range(len(values))]
    device = common_device(operator, devices) if any(d is not None for d in devices) else None

    from cupyops._bridges.cupy import call as run

    streams = {array.stream for array in shared.values()}
    with import_cupy().cuda.Device(device):
        for position, array in shared.items():
            values[position] = array.view()
        _order(streams, ours_first=False)
        results = run(operator, values[:-1], settings, values[-1])
        _order(streams, ours_first=True)  # the producer may read `out` next, or reuse an input's memory
    return results if out is None else out


def to_cupy(x: Any) -> Any:
    array = _read("x", x)
    device = array.device()
    with import_cupy().cuda.Device(device):
        _order([array.stream], ours_first=False)
        return array.view()


def _read(name: str, array: Any) -> _Shared:
    interface = getattr(array, PROTOCOL)
    if interface.get("mask") is not None:
        raise masked(name)
    shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
    if dtype.kind != "c":  # CuPy can share these, though no operator takes them
        check_dtype(name, dtype.name)
    strides = interface.get("strides") or [n * dtype.itemsize for n in dense(shape, dtype.name).strides]
    pointer, read_only = interface["data"]
    stream = interface.get("stream") or _DEFAULT_STREAM
    return _Shared(name, array, pointer, read_only, shape, tuple(map(int, strides)), dtype, stream)


def _order(streams: Iterable[int], ours_first: bool) -> None:
    """Make each of the producer's streams wait for CuPy's current one, or the reverse."""
    cuda = import_cupy().cuda
    current = cuda.get_current_stream()
    if current.is_capturing():  # nothing runs yet, and a graph cannot wait for work outside it
        return
    ours = current.ptr or _DEFAULT_STREAM
    for theirs in set(streams) - {ours}:
        first, second = (ours, theirs) if ours_first else (theirs, ours)
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, first)
        cuda.runtime.streamWaitEvent(second, event.ptr)
