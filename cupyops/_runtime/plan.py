"""Plans: the launches of one call, as plain data that needs no GPU."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cupyops import _dtypes
from cupyops._arguments import MAX_INDEX
from cupyops._arrays import Array, Operand

NARROW_OFFSET = 2**30  # leaves 32-bit offsets room to step past the end
NULL = -1  # the buffer of an absent array
WARP = 32
_WORKSPACE_ALIGNMENT = 256
RESERVED_BYTES = 1024  # of shared memory, for each block


class Gpu(NamedTuple):
    architecture: int  # 90 for sm_90
    multiprocessors: int
    shared_per_block: int  # bytes, after opting in
    shared_per_multiprocessor: int

    @property
    def staging_bytes(self) -> int:
        """The shared memory that a multiprocessor's blocks should take.

        Copies in flight wait in the L1 cache, which is what shared memory leaves; with too little they stall.
        """
        return self.shared_per_multiprocessor - (32 * 1024 if self.shared_per_multiprocessor > 2**17 else 0)

    def resident(self, shared: int, most: int) -> int:
        """The blocks that fit in `staging_bytes`, where registers allow `most`."""
        taken = round_up(shared, 128) + RESERVED_BYTES
        if min(most, self.shared_per_multiprocessor // taken) * taken <= self.staging_bytes:
            return max(1, min(most, self.staging_bytes // taken))
        # Only for so few blocks can a block's size leave the spare memory too small for another.
        spare = self.shared_per_multiprocessor - self.staging_bytes
        return max(1, min(self.staging_bytes // taken, self.staging_bytes // max(spare, 1)))

    def padded(self, shared: int, most: int) -> int:
        """The shared memory to ask for, so that no more blocks than `resident` fit."""
        resident = self.resident(shared, most)
        if resident == most:
            return shared
        return max(shared, self.shared_per_multiprocessor // (resident + 1) - RESERVED_BYTES + 1)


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
    """The buffers are numbered: the array arguments, the results, then the temporaries."""

    launches: tuple[Launch, ...]
    temporaries: tuple[int, ...]  # their offsets in the workspace
    workspace: int  # bytes


@dataclass
class Planner:
    gpu: Gpu
    first_temporary: int
    launches: list[Launch] = field(default_factory=list)
    temporaries: list[int] = field(default_factory=list)
    workspace: int = 0

    def temporary(self, layout: Array) -> Array:
        """Room for a dense array, until the call ends."""
        buffer = self.first_temporary + len(self.temporaries)
        self.temporaries.append(self.workspace)
        self.workspace += round_up(layout.nbytes, _WORKSPACE_ALIGNMENT)
        return layout._replace(misalignment=0, buffer=buffer)

    def launch(
        self, kernel: Kernel, blocks: int, threads: int, shared: int, parameters: bytes, *arrays: Operand
    ) -> None:
        if blocks > MAX_INDEX:
            raise ValueError(f"the arrays are too large for one call, which would take {blocks} blocks")
        buffers = tuple(array.buffer if isinstance(array, Array) else NULL for array in arrays)
        self.launches.append(Launch(kernel, blocks, threads, shared, parameters, buffers))

    def finish(self) -> Plan:
        return Plan(tuple(self.launches), tuple(self.temporaries), self.workspace)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def next_power_of_two(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def template(name: str, *arguments: str | int) -> str:
    """A C++ template with its arguments. cuda/common/numbers.cuh gives the types their NumPy names."""
    return f"{name}<{', '.join(str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)}>"


# A struct is written as a list of fields, each a format of the `struct` module and its values.
Field = tuple[str, Sequence[Any]]


def ints(*values: int, wide: bool = False) -> Field:
    return "q" if wide else "i", values


def longs(*values: int) -> Field:
    return "q", values


def reals(dtype: str, *values: float) -> Field:
    return "d" if dtype == "float64" else "f", [_dtypes.rounded(value, dtype) for value in values]


def divisors(*values: int, wide: bool = False) -> Field:
    """`Divisor` of cuda/common/indexing.cuh: the value, and the multiplier and shift that divide by it."""
    words: list[int] = []
    for value in values:
        value = max(value, 1)  # nothing is divided by the extent of an empty axis
        shift = (value - 1).bit_length()
        words += value, (((1 << shift) - value) << (64 if wide else 32)) // value + 1, shift
    return "Q" if wide else "I", words


def pack(*fields: Field) -> bytes:
    """The bytes of a C struct that is aligned to 8."""
    layout = "".join(f"{len(values)}{code}" for code, values in fields)
    return struct.pack(f"{layout}0q", *(value for _, values in fields for value in values))
