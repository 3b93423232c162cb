"""Hands a call to the bridge of the library that its arrays belong to."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cupyops._bridges.scalars import SCALARS
from cupyops._operator import Operator, Settings

_OLDEST_JAX = (0, 10)


def call(operator: Operator, arrays: Sequence[Any], settings: Settings, out: Any = None) -> Any:
    for lead in arrays:
        # No scalar has a length, and asking is quicker than trying each of their types.
        if hasattr(type(lead), "__len__") or not (lead is None or isinstance(lead, SCALARS)):
            break
    else:
        lead = out

    if _is_tensor(lead):  # a plain import statement, and no cache, lets torch.compile trace a first call
        import cupyops._bridges.torch as torch_bridge

        return torch_bridge.call(operator, arrays, settings, out)

    kind: type = type(lead)
    return _bridge(kind)(operator, arrays, settings, out)


def _is_tensor(array: Any) -> bool:
    """Without `sys.modules`, which torch.compile would walk while its own imports change it."""
    if not hasattr(type(array), "untyped_storage"):
        return False
    import torch

    return isinstance(array, torch.Tensor)


@functools.lru_cache
def _bridge(kind: type) -> Callable[..., Any]:
    """A library that was never imported has no arrays."""
    cupy, jax, fx = sys.modules.get("cupy"), sys.modules.get("jax"), sys.modules.get("torch.fx")
    if cupy is not None and issubclass(kind, cupy.ndarray):
        name = "cupy"
    elif jax is not None and issubclass(kind, (jax.Array, jax.core.Tracer)):
        if jax.__version_info__ < _OLDEST_JAX:
            oldest = ".".join(map(str, _OLDEST_JAX))
            raise ImportError(
                f"cupyops needs JAX {oldest} or later, not {jax.__version__}; pip install -U jax"
            )
        name = "jax"
    elif fx is not None and issubclass(kind, fx.Proxy):
        name = "torch"
    elif issubclass(kind, (np.ndarray, list, tuple, *SCALARS)):
        name = "numpy"
    elif hasattr(kind, "__dlpack_device__"):
        name = "dlpack"
    else:
        name = "cuda_interface"
    return importlib.import_module(f"{__name__}.{name}").call


def under_cuda_autocast(array: Any) -> bool:
    if not (_is_tensor(array) and array.is_cuda):
        return False
    import torch

    return bool(torch.is_autocast_enabled("cuda"))
