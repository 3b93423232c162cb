"""Checks of single arguments. They run on every call, and `torch.compile` traces them."""

import sys
from typing import Any

import numpy as np

from cupyops._arrays import Array, Operand, Shape, shape_of

MAX_INDEX = 2**31 - 1  # kernels hold sizes along one axis in 32 bits
_LARGEST = sys.float_info.max
_INTEGERS = (int, np.integer)
_REALS = (float, int, np.floating, np.integer)


def integer(name: str, value: Any, minimum: int, maximum: int = MAX_INDEX) -> int:
    if type(value) is int and minimum <= value <= maximum:
        return value
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be from {minimum} to {maximum}, not {value}")
    return int(value)


def real(name: str, value: Any, minimum: float = -_LARGEST) -> float:
    if type(value) is float and minimum <= value <= _LARGEST:
        return value
    if isinstance(value, bool) or not isinstance(value, _REALS):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    if (
        not minimum <= (value if isinstance(value, int) else float(value)) <= _LARGEST
    ):  # a huge int has no float
        bound = "" if minimum == -_LARGEST else f" and at least {minimum:g}"
        raise ValueError(f"{name} must be finite{bound}, not {value}")
    return float(value)


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {options}, not {value!r}")
    return value


def array(name: str, operand: Operand, wanted: str) -> Array:
    if not isinstance(operand, Array):
        raise ValueError(f"{name} must be an array of shape {wanted}, not the scalar {operand}")
    return operand


def broadcast(m: int, n: int) -> int | None:
    """Two extents as one, or None. Plain ones go first: comparing a symbol that was traced as 1 fixes it."""
    if type(n) is int and n == 1:
        return m
    if (type(m) is int and m == 1) or m == n or m == 1:
        return n
    return m if n == 1 else None


def check_grad_output(grad_output: Operand, shape: Shape) -> None:
    given = shape_of(grad_output)
    if given and (len(given) != len(shape) or given != shape):
        raise ValueError(f"grad_output must be a scalar or have the result's shape {shape}, not {given}")
