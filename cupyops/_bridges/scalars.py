"""Arguments that are not arrays of the call's library: scalars, and mistakes."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from cupyops._operator import Operator

SCALARS = (float, int, np.floating, np.integer, np.bool_, ml_dtypes.bfloat16)


def scalar(operator: Operator, position: int, value: Any, library: str) -> float | None:
    """The value of the array argument at `position`, which is no array of `library`."""
    if value is None:
        return None
    if isinstance(value, SCALARS):
        return float(value)
    raise foreign(operator.arrays[position], value, library)


def foreign(name: str, value: Any, library: str) -> TypeError:
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    if isinstance(value, list | tuple):
        kind += ", which counts as a NumPy array"
    return TypeError(f"{name} must be a {library} array, as in the rest of the call, not {kind}")


def common_device(operator: Operator, devices: Sequence[Any]) -> Any:
    """The one device of the array arguments and then `out`; None stands for a scalar."""
    named = [pair for pair in zip((*operator.arrays, "out"), devices, strict=False) if pair[1] is not None]
    first, device = named[0]
    for name, other in named:
        if other != device:
            raise ValueError(
                f"{first} is on device {device} but {name} is on {other}; move them to one device"
            )
    return device
