"""What an adder call takes besides its arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cupyops._arguments import choice, integer, real
from cupyops._arrays import Shape
from cupyops._kernels.l1.window import Window

PerAxis = int | Sequence[int]


class AdderSettings(NamedTuple):
    stride: Shape
    padding: Shape
    same: bool  # the padding is "same" instead
    dilation: Shape
    groups: int
    eta: float | None

    @property
    def rank(self) -> int:
        return len(self.stride)

    def windows(self, x_shape: Shape, weight_shape: Shape) -> list[Window]:
        found = []
        for axis in range(-self.rank, 0):
            pixels, taps = x_shape[axis], weight_shape[axis]
            stride, dilation = self.stride[axis], self.dilation[axis]
            reach = (taps - 1) * dilation
            padded = reach if self.same else 2 * self.padding[axis]
            outputs = (pixels + padded - reach - 1) // stride + 1
            found.append(Window(pixels, outputs, taps, stride, dilation, padded // 2))
        return found


def per_axis(name: str, value: Any, rank: int, minimum: int) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)):
        return (integer(name, value, minimum),) * rank
    if len(value) != rank:
        raise ValueError(f"{name} must be an integer or {rank} of them, not {value!r}")
    return tuple([integer(name, item, minimum) for item in value])


def adder_settings(
    rank: int, stride: PerAxis, padding: PerAxis | str, dilation: PerAxis, groups: int, eta: float | None
) -> AdderSettings:
    stride, same = per_axis("stride", stride, rank, 1), False
    if isinstance(padding, str):
        padding, same = 0, choice("padding", padding, ("valid", "same")) == "same"
        if same and max(stride) > 1:
            raise ValueError(f"padding 'same' needs a stride of 1, not {stride}; give the padding in pixels")
    return AdderSettings(
        stride,
        per_axis("padding", padding, rank, 0),
        same,
        per_axis("dilation", dilation, rank, 1),
        integer("groups", groups, 1),
        None if eta is None else real("eta", eta, 0.0),
    )
