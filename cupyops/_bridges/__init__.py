"""Hands a call to the bridge of the library that its arrays belong to."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from cupyops._bridges.scalars import SCALARS
from cupyops._operator import Operator, Settings


def call(operator: Operator, arrays: Sequence[Any], settings: Settings, out: Any = None) -> Any:
    for lead in arrays:
        if lead is not None and not isinstance(lead, SCALARS):
            break
    else:
        lead = out

    # A library that was never imported has no arrays. Plain import statements, and no cache,
    # let torch.compile trace this on a first call.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(lead, torch.Tensor):
        import cupyops._bridges.torch as torch_bridge

        return torch_bridge.call(operator, arrays, settings, out)

    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(lead, cupy.ndarray):
        import cupyops._bridges.cupy as cupy_bridge

        return cupy_bridge.call(operator, arrays, settings, out)

    jax = sys.modules.get("jax")
    if jax is not None and isinstance(lead, jax.Array):
        import cupyops._bridges.jax as jax_bridge

        return jax_bridge.call(operator, arrays, settings, out)

    if hasattr(lead, "__dlpack_device__") and not isinstance(lead, np.ndarray):
        import cupyops._bridges.dlpack as dlpack_bridge

        return dlpack_bridge.call(operator, arrays, settings, out)

    import cupyops._bridges.numpy as numpy_bridge

    return numpy_bridge.call(operator, arrays, settings, out)
