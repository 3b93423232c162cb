"""What the operators' batching rules share. A mapped array has the batch as an extra first axis."""

from collections.abc import Sequence
from typing import Any

from cupyops._arrays import Shape
from cupyops._operator import Framework


def batch_size(mapped: Sequence[bool], *arrays: Any) -> int:
    return arrays[list(mapped).index(True)].shape[0]


def item_shape(array: Any, mapped: bool) -> Shape:
    return tuple(getattr(array, "shape", ()))[mapped:]


def aligned(array: Any, mapped: bool, rank: int) -> Any:
    """An array that broadcasts against a batch of items of `rank` axes."""
    if not mapped:
        return array
    return array.reshape((array.shape[0], *[1] * (rank + 1 - array.ndim), *array.shape[1:]))


def spread(framework: Framework, array: Any, mapped: bool, shape: Shape) -> Any:
    """An array broadcast to `shape`, which starts with the batch."""
    return framework.xp.broadcast_to(aligned(array, mapped, len(shape) - 1), shape)


def spread_grad_output(framework: Framework, g: Any, mapped: bool, shape: Shape) -> Any:
    """The same, except that a scalar shared by the batch stays one."""
    return spread(framework, g, mapped, shape) if getattr(g, "ndim", 0) else g


def spread_pair(framework: Framework, mapped: Sequence[bool], g: Any, x: Any) -> tuple[Any, Any]:
    """`grad_output` and `x` for a whole batch, where each item's result has the shape of its `x`."""
    shape = (batch_size(mapped, g, x), *item_shape(x, mapped[1]))
    return spread_grad_output(framework, g, mapped[0], shape), spread(framework, x, mapped[1], shape)
