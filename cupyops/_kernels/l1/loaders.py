"""The sizes of the tiles in cuda/l1/loaders.cuh, in elements."""

from cupyops._plan.integers import round_up

THREADS = 128  # a warp for each of a multiprocessor's schedulers


def row_pitch(elements: int) -> int:
    return round_up(elements, 8) + 4


def tile_size(rows: int, strips: int, length: int) -> int:
    strip_pitch = round_up(length, 4) + (0 if round_up(length, 4) % 16 else 4)
    return rows * row_pitch(strips * strip_pitch)
