"""The sizes in cuda/l1/panel.cuh, and how long blocks of its kernels take."""

from cupyops._plan.gpu import Gpu
from cupyops._plan.integers import ceil_div, round_up

THREADS = 128  # a warp for each of a multiprocessor's schedulers
LOAD_CYCLES = 900  # the least that a stage takes, waiting for memory


def strip_pitch(slots: int) -> int:
    return round_up(slots, 4) + (0 if round_up(slots, 4) % 16 else 4)


def row_pitch(elements: int) -> int:
    return round_up(elements, 8) + 4


def panel_size(rows: int, strips: int, slots: int) -> int:
    return rows * row_pitch(strips * strip_pitch(slots))


def cycles(
    gpu: Gpu, blocks: int, resident: int, stages: float, instructions: float, busy: tuple[float, ...]
) -> float:
    """For the busiest multiprocessor, when a block has that many stages and instructions a thread.

    `busy` is the share of cycles that issue with one, two or more blocks resident.
    """
    load = ceil_div(blocks, gpu.multiprocessors)
    last = load % resident
    issuing = instructions * ((load - last) / busy[resident - 1] + last / busy[last - 1])
    return max(issuing, ceil_div(load, resident) * (stages + 5) * LOAD_CYCLES)
