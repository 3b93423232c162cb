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


def library_of(array: Any) -> str:
    return type(array).__module__.partition(".")[0]


def of_one_library(
    operator: Operator, arrays: Sequence[Any], out: Any, protocol: str
) -> tuple[list[Any], dict[int, str]]:
    """The array arguments and then `out`; and by position, the names of those that have `protocol`."""
    values, names = [*arrays, out], {}
    # NumPy's scalars have DLPack too.
    library = library_of(next(v for v in values if hasattr(v, protocol) and not isinstance(v, SCALARS)))
    for position, name in enumerate((*operator.arrays, "out")):
        value = values[position]
        if library_of(value) == library and hasattr(value, protocol):
            names[position] = name
        elif position < len(arrays):
            values[position] = scalar(operator, position, value, library)
        elif value is not None:
            raise foreign(name, value, library)
    return values, names


def read_only_out() -> ValueError:
    return ValueError("out is read-only; pass a writable array")


def masked(name: str) -> TypeError:
    return TypeError(f"{name} is a masked array, whose mask would be lost; pass {name}.filled(value)")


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
