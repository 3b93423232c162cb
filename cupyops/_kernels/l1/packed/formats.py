"""The formats of cuda/l1/packed/formats.cuh."""

from typing import NamedTuple


class Format(NamedTuple):
    name: str  # in C++
    field: str  # of PackedTuning
    width: int  # values in a chunk
    planes: int = 1
    gated: bool = False  # operands may not fit it, so the exact kernel must follow
    longest_sum: int = 2**30  # in chunks, that its integers hold
    # In a block that packs. Every block pays for a sample, so formats that draw one take few large blocks.
    threads: int = 1024


BYTE_GRID = Format("ByteGrid", "byte_grid", 16, longest_sum=2**20, threads=256)
WORD_GRID = Format("WordGrid", "word_grid", 8, gated=True, longest_sum=2**11)
FLOAT16_TERMS = Format("Float16Terms", "float16_terms", 8, gated=True)
KNOTS = Format("Knots", "knots", 8, planes=3)
