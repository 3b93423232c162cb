"""AdderNet's L1 convolution."""

from collections.abc import Sequence
from typing import Any

from cupyops._arguments import choice, integer, real
from cupyops._bridges import call
from cupyops._operator import Settings
from cupyops._ops.adder.operators import ADDER, ADDER_GRAD_INPUT, ADDER_GRAD_WEIGHT

PerAxis = int | Sequence[int]


def per_axis(name: str, value: Any, rank: int, minimum: int) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)):
        return (integer(name, value, minimum),) * rank
    if len(value) != rank:
        raise ValueError(f"{name} must be an integer or {rank} of them, not {value!r}")
    return tuple([integer(name, item, minimum) for item in value])


def adder_settings(
    rank: int, stride: PerAxis, padding: PerAxis | str, dilation: PerAxis, groups: int, eta: float | None
) -> Settings:
    """(stride, padding, whether the padding is "same" instead, dilation, groups, eta)."""
    stride, same = per_axis("stride", stride, rank, 1), False
    if isinstance(padding, str):
        padding, same = 0, choice("padding", padding, ("valid", "same")) == "same"
        if same and max(stride) > 1:
            raise ValueError(f"padding 'same' needs a stride of 1, not {stride}; give the padding in pixels")
    return (
        stride,
        per_axis("padding", padding, rank, 0),
        same,
        per_axis("dilation", dilation, rank, 1),
        integer("groups", groups, 1),
        None if eta is None else real("eta", eta, 0.0),
    )


def adder_conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    eta: float | None = None,
    out: Any = None,
) -> Any:
    settings = adder_settings(2, stride, padding, dilation, groups, eta)
    return call(ADDER, (x, weight, bias), settings, out)


def adder_conv2d_grad_input(
    grad_output: Any,
    x: Any,
    weight: Any,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    out: Any = None,
) -> Any:
    settings = adder_settings(2, stride, padding, dilation, groups, None)
    return call(ADDER_GRAD_INPUT, (grad_output, x, weight), settings, out)


def adder_conv2d_grad_weight(
    grad_output: Any,
    x: Any,
    weight: Any,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    eta: float | None = None,
    out: Any = None,
) -> Any:
    settings = adder_settings(2, stride, padding, dilation, groups, eta)
    return call(ADDER_GRAD_WEIGHT, (grad_output, x, weight), settings, out)


def adder_conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    eta: float | None = None,
    out: Any = None,
) -> Any:
    settings = adder_settings(1, stride, padding, dilation, groups, eta)
    return call(ADDER, (x, weight, bias), settings, out)


def adder_conv1d_grad_input(
    grad_output: Any,
    x: Any,
    weight: Any,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    out: Any = None,
) -> Any:
    settings = adder_settings(1, stride, padding, dilation, groups, None)
    return call(ADDER_GRAD_INPUT, (grad_output, x, weight), settings, out)


def adder_conv1d_grad_weight(
    grad_output: Any,
    x: Any,
    weight: Any,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    eta: float | None = None,
    out: Any = None,
) -> Any:
    settings = adder_settings(1, stride, padding, dilation, groups, eta)
    return call(ADDER_GRAD_WEIGHT, (grad_output, x, weight), settings, out)
