"""Plans: the launches of one call, as plain data that needs no GPU."""

from dataclasses import dataclass, field
from typing import NamedTuple

from cupyops._arguments import MAX_INDEX
from cupyops._arrays import PACK_BYTES, Array, Operand
from cupyops._plan.gpu import Gpu
from cupyops._plan.integers import round_up

NARROW_OFFSET = 2**30  # leaves 32-bit offsets room to step past the end
NULL = -1  # the buffer of an absent array
_WORKSPACE_ALIGNMENT = 256


class Kernel(NamedTuple):
    file: str  # in cuda/
    name: str  # with its template arguments
    wide: bool = False  # whether `Offset` needs 64 bits


class Launch(NamedTuple):
    """Every kernel takes one struct of parameters, then pointers."""

    kernel: Kernel
    blocks: int
    threads: int
    shared: int  # bytes
    parameters: bytes
    buffers: tuple[int, ...]


class Plan(NamedTuple):
    """The buffers are numbered: the array arguments, the results, the temporaries, then the views."""

    launches: tuple[Launch, ...]
    temporaries: tuple[int, ...]  # their offsets in the workspace
    workspace: int  # bytes
    views: tuple[tuple[int, int], ...] = ()  # an earlier buffer, and an offset in bytes from its address


@dataclass
class Planner:
    gpu: Gpu
    first_temporary: int
    launches: list[Launch] = field(default_factory=list)
    temporaries: list[int] = field(default_factory=list)
    workspace: int = 0
    views: list[tuple[int, int]] = field(default_factory=list)  # numbered down from NULL until `finish`

    def temporary(self, layout: Array) -> Array:
        """Room for a dense array, until the call ends."""
        buffer = self.first_temporary + len(self.temporaries)
        self.temporaries.append(self.workspace)
        self.workspace += round_up(layout.nbytes, _WORKSPACE_ALIGNMENT)
        return layout._replace(misalignment=0, buffer=buffer)

    def rows(self, array: Array, start: int, count: int) -> Array:
        """`array[start : start + count]`, of an array that is not such a view itself."""
        array = array._replace(shape=(min(count, array.shape[0] - start), *array.shape[1:]))
        offset = start * array.strides[0] * array.itemsize
        if offset == 0:
            return array
        self.views.append((array.buffer, offset))
        return array._replace(
            misalignment=(array.misalignment + offset) % PACK_BYTES, buffer=NULL - len(self.views)
        )

    def launch(
        self, kernel: Kernel, blocks: int, threads: int, shared: int, parameters: bytes, *arrays: Operand
    ) -> None:
        if blocks > MAX_INDEX:
            raise ValueError(f"the arrays are too large for one call, which would take {blocks} blocks")
        buffers = tuple(array.buffer if isinstance(array, Array) else NULL for array in arrays)
        self.launches.append(Launch(kernel, blocks, threads, shared, parameters, buffers))

    def finish(self) -> Plan:
        last = self.first_temporary + len(self.temporaries) - 1
        launches = tuple(
            launch._replace(buffers=tuple(last + NULL - b if b < NULL else b for b in launch.buffers))
            for launch in self.launches
        )
        return Plan(launches, tuple(self.temporaries), self.workspace, tuple(self.views))


def template(name: str, *arguments: str | int) -> str:
    """A C++ template with its arguments. cuda/common/numbers.cuh gives the types their NumPy names."""
    return f"{name}<{', '.join(str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)}>"
