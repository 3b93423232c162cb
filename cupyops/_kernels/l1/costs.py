"""Choosing among launches by their estimated time."""

from collections.abc import Iterable, Sequence

from cupyops._plan.gpu import Gpu
from cupyops._plan.integers import ceil_div


def quickest[Choice](estimates: Iterable[tuple[float, Choice]]) -> Choice:
    """Given each choice's cycles. Tests and scripts/tune.py replace this function, to force the others."""
    return min(estimates, key=lambda estimate: estimate[0])[1]


def grid_cycles(
    gpu: Gpu, blocks: int, resident: int, stages: float, instructions: float, issue_shares: Sequence[float]
) -> float:
    """For the busiest multiprocessor, when a block has that many stages, and instructions in each thread.

    It is limited either by issuing them, or by each stage's wait for memory.
    """
    load = ceil_div(blocks, gpu.multiprocessors)
    last = load % resident  # the blocks of a partial last wave
    issuing = instructions * ((load - last) / issue_shares[resident - 1] + last / issue_shares[last - 1])
    waiting = ceil_div(load, resident) * (stages + gpu.tuning.block_loads) * gpu.tuning.load_cycles
    return max(issuing, waiting)
