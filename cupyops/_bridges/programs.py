"""For libraries whose arrays may be on either side of the bus: one way to run a call on addresses."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from cupyops._arrays import Array, Operand
from cupyops._bridges import numpy as numpy_bridge
from cupyops._operator import Operator, Settings

CACHED_CALLS = 1024  # for each library


class HostProgram:
    """The NumPy implementation, with the interface of `Program`."""

    workspace = 0

    def __init__(
        self, operator: Operator, operands: Sequence[Operand], settings: Settings, results: Sequence[Array]
    ) -> None:
        self._operator, self._settings, self._layouts = operator, settings, (*operands, *results)

    def run(self, pointers: list[int], workspace: int, stream: None) -> None:
        views = [host_view(*pair) for pair in zip(self._layouts, pointers, strict=True)]
        count = len(self._operator.arrays)
        numpy_bridge.compute(self._operator, views[count:], views[:count], self._settings)


def host_view(layout: Operand, pointer: int) -> Any:
    """A NumPy array over memory that the caller keeps alive; scalars and None stand for themselves."""
    if not isinstance(layout, Array):
        return layout
    if layout.size == 0:
        return np.empty(layout.shape, layout.dtype)
    interface = {
        "version": 3,
        "data": (pointer, False),
        "shape": layout.shape,
        "strides": tuple(stride * layout.itemsize for stride in layout.strides),
        "typestr": f"u{layout.itemsize}",  # the interface has no name for bfloat16
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(layout.dtype)
