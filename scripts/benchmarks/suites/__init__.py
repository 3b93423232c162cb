"""The cases. The first part of a case's name is the table that shows it."""

from ..cases import Case
from . import adder, first_call, host, memory, sweep, training


def all_cases(seed: int) -> list[Case]:
    return [
        *memory.cases(),
        *adder.cases(),
        *host.cases(),
        *first_call.cases(),
        *training.cases(),
        *sweep.cases(seed),
    ]
