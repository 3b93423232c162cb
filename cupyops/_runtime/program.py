"""A compiled plan, ready to launch on any pointers."""

from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from cupyops._plan.launches import NULL, Plan
from cupyops._runtime import compiler

cupy = compiler.cupy
_NULL = cupy.cuda.function.CIntptr(0)
current_device = cupy.cuda.runtime.getDevice


class Stream(NamedTuple):
    """Another library's stream, as CuPy's launcher takes it."""

    ptr: int


class Program:
    def __init__(self, plan: Plan, device: int) -> None:
        self.device = device
        self.workspace = plan.workspace
        self._temporaries, self._views = plan.temporaries, plan.views
        # These follow the pointers in one list, from which each launch picks its arguments.
        self._constants = [_by_value(launch.parameters) for launch in plan.launches] + [_NULL]
        self._launches = [
            (
                compiler.load(launch.kernel, device),
                (launch.blocks,),
                (launch.threads,),
                itemgetter(position + NULL, *launch.buffers),
                launch.shared,
            )
            for position, launch in enumerate(plan.launches, -len(plan.launches))
        ]

    def run(self, pointers: list[Any], workspace: int, stream: Stream | None) -> None:
        """Launch on the arguments and results, as addresses or CuPy arrays; by default on CuPy's stream."""
        if stream is not None and current_device() != self.device:
            with cupy.cuda.Device(self.device):
                return self.run(pointers, workspace, stream)
        if self._temporaries:
            pointers = pointers + [workspace + offset for offset in self._temporaries]
        if self._views:
            pointers = pointers + [_address(pointers[buffer]) + offset for buffer, offset in self._views]
        values = pointers + self._constants
        for function, grid, block, pick, shared in self._launches:
            function(grid, block, pick(values), shared, stream)
        return None


def _address(pointer: Any) -> int:
    return pointer if isinstance(pointer, int) else pointer.data.ptr


def _by_value(struct: bytes) -> Any:
    """CuPy passes a NumPy array of one element by value. Wrapping it here saves a microsecond a launch."""
    return cupy.cuda.function.CNumpyArray(np.frombuffer(struct, f"V{len(struct)}"))
