"""Number types, by their NumPy names, and the rules that combine them."""

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
ITEMSIZE = {name: np.dtype(name).itemsize for name in FLOATS + INTEGERS}


def promote(*dtypes: str) -> str:
    """The type of a result. Integers count only when there is no float, and then as float64."""
    floats = {dtype for dtype in dtypes if dtype in FLOATS}
    if len(floats) == 1:
        return floats.pop()
    return "float64" if "float64" in floats or not floats else "float32"


def widen(dtype: str) -> str:
    """The type in which results of a float type are computed."""
    return "float64" if dtype == "float64" else "float32"


def rounded(value: float, dtype: str) -> float:
    """A number as the GPU holds it in a compute type: overflow is infinite, and subnormals are zero."""
    with np.errstate(over="ignore"):
        value = float(np.dtype(dtype).type(value))
    return 0.0 if abs(value) < float(np.finfo(dtype).smallest_normal) else value
