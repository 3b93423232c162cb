"""What an adder call takes besides its arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cupyops._arguments import MAX_INDEX, choice, integer, real
from cupyops._arrays import Shape
from cupyops._bridges import under_cuda_autocast
from cupyops._kernels.l1.window import Window

PerAxis = int | Sequence[int]
Range = tuple[float, float]
GRID_BITS = (2, 3, 4, 5, 6, 7, 8)
_LARGEST_FLOAT32 = 3.4028234663852886e38


class AdderSettings(NamedTuple):
    stride: Shape
    padding: Shape
    same: bool  # the padding is "same" instead
    dilation: Shape
    groups: int
    eta: float | None
    bits: int | None = None
    x_range: Range | None = None  # it holds 0

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def on_grid(self) -> bool:
        return self.bits is not None and self.bits <= 8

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


class FusedSettings(NamedTuple):
    stride: Shape
    padding: Shape
    same: bool
    dilation: Shape
    groups: int
    bits: int | None
    x_range: Range | None
    relu: bool

    @classmethod
    def of(cls, s: AdderSettings, relu: bool) -> "FusedSettings":
        if not isinstance(relu, bool):
            raise TypeError(f"relu must be True or False, not {relu!r}")
        return cls(s.stride, s.padding, s.same, s.dilation, s.groups, s.bits, s.x_range, relu)

    @property
    def adder(self) -> AdderSettings:
        geometry = self.stride, self.padding, self.same, self.dilation, self.groups
        return AdderSettings(*geometry, eta=None, bits=self.bits, x_range=self.x_range)


def per_axis(name: str, value: Any, rank: int, minimum: int) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)):
        return (integer(name, value, minimum),) * rank
    if len(value) != rank:
        raise ValueError(f"{name} must be an integer or {rank} of them, not {value!r}")
    return tuple([integer(name, item, minimum) for item in value])


def precision(bits: int | None, x_range: Sequence[float] | None) -> tuple[int | None, Range | None]:
    if bits is not None:
        bits = integer("bits", bits, -MAX_INDEX)
        if bits != 16 and bits not in GRID_BITS:
            raise ValueError(f"bits must be None, 16 or from 2 to 8, not {bits}")
    if x_range is None:
        return bits, None
    if bits not in GRID_BITS:
        raise ValueError(f"x_range sets the grid of 2 to 8 bits, but bits is {bits}")
    if not isinstance(x_range, (tuple, list)) or len(x_range) != 2:
        raise TypeError(f"x_range must be a pair of numbers (lowest, highest), not {x_range!r}")
    lowest, highest = real("x_range", x_range[0]), real("x_range", x_range[1])
    if not -_LARGEST_FLOAT32 <= lowest <= highest <= _LARGEST_FLOAT32:
        raise ValueError(f"x_range must be (lowest, highest) within float32's range, not {x_range!r}")
    return bits, (min(lowest, 0.0), max(highest, 0.0))


def adder_settings(
    rank: int,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
    eta: float | None,
    bits: int | None = None,
    x_range: Sequence[float] | None = None,
    x: Any = None,
) -> AdderSettings:
    """Autocast is read here, so that a backward pass follows its forward pass wherever it runs."""
    bits, x_range = precision(bits, x_range)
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
        16 if bits is None and under_cuda_autocast(x) else bits,
        x_range,
    )
