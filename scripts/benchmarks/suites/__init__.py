"""The cases, the most important first. The first part of a case's name is its suite."""

from ..cases import Case
from . import adder, deployed, distance, first_call, geometries, host, memory, networks, search, sweep


def published() -> list[Case]:
    """What the docs show."""
    modules = networks, deployed, adder, memory, distance, search, host
    return [case for module in modules for case in module.cases()]


def all_cases(seed: int) -> list[Case]:
    further = *adder.further_cases(), *memory.further_cases(), *distance.further_cases()
    return [*published(), *further, *geometries.cases(), *first_call.cases(), *sweep.cases(seed)]
