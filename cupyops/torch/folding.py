"""An adder layer and its BatchNorm as one module. It settles in each call what a graph cannot know."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from cupyops._ops.adder.settings import adder_settings
from cupyops.torch.adders import AdderConv
from cupyops.torch.fused import FusedAdder


def _scale_and_shift(adder: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """In float64, since the mean that the shift cancels is hundreds of times the spread."""
    scale = adder.adder.new_ones(len(adder.adder), dtype=torch.float64)
    shift = torch.zeros_like(scale) if adder.b is None else adder.b.double()
    if norm is not None:
        scale = (1 if norm.weight is None else norm.weight.double()) * (
            norm.running_var.double() + norm.eps
        ).rsqrt()
        shift = (shift - norm.running_mean.double()) * scale + (
            0 if norm.bias is None else norm.bias.double()
        )
    return scale, shift


class FoldedAdder(FusedAdder):
    """`relu(norm(adder(x)) + residual)` for any adder layer. 1-D and linear ones see images of one row."""

    def __init__(self, adder: Any, norm: nn.Module | None, relu: bool) -> None:
        rank = adder._rank if isinstance(adder, AdderConv) else 0
        weight = adder.adder
        geometry: dict[str, Any] = {}
        padding_mode = adder.padding_mode if rank else "zeros"
        if rank:
            given = adder_settings(rank, adder.stride, adder.padding, adder.dilation, adder.groups, None)
            ones, zeros = (1,) * (2 - rank), (0,) * (2 - rank)
            geometry = {
                "stride": ones + given.stride,
                "dilation": ones + given.dilation,
                "groups": given.groups,
            }
            if padding_mode == "zeros":
                geometry["padding"] = "same" if given.same else zeros + given.padding
        super().__init__(
            weight.reshape(*weight.shape[:2], *(1,) * (2 - rank), *weight.shape[2:]),
            *_scale_and_shift(adder, norm),
            relu=relu,
            bits=adder.bits,
            x_range=adder.x_range,
            **geometry,
        )
        self.rank, self.normalized, self.padding_mode = rank, norm is not None, padding_mode
        self.margins = adder._margins() if rank else []
        # BatchNorm1d takes two ranks of input, and in only one is its axis that of the filters.
        self.unfused = nn.Sequential(adder, norm) if norm is not None and rank < 2 else None

    def forward(self, x: Tensor, residual: Any = None) -> Tensor:
        if self.unfused is not None and x.ndim != self.rank + 2:
            return self._finish(self.unfused(x), residual)
        if self.padding_mode != "zeros":
            x = nn.functional.pad(x, self.margins, self.padding_mode)
        x = self._widened(x)
        images = self._as_images(x)
        if residual is None:
            return self._like(x, super().forward(images))
        shape = self._result_shape(x, images)
        if isinstance(residual, Tensor) and (residual.dtype, residual.device) == (x.dtype, x.device):
            if residual.shape != shape and _expands(residual.shape, shape):
                residual = residual.expand(shape)
            if residual.shape == shape:
                return self._like(x, super().forward(images, self._as_images(residual)))
        without_relu = copy.copy(self)
        without_relu.relu = False
        return self._finish(self._like(x, FusedAdder.forward(without_relu, images)), residual)

    def _widened(self, x: Tensor) -> Tensor:
        """The result has the type of `x`. 16 bits need a BatchNorm, and autocast for the layers after it."""
        dtype = self.weight.dtype
        if x.dtype == dtype:
            return x
        narrow = self.normalized and dtype == torch.float32 and torch.is_autocast_enabled(x.device.type)
        return x if narrow and x.is_floating_point() else x.to(torch.promote_types(x.dtype, dtype))

    def _as_images(self, x: Tensor) -> Tensor:
        if self.rank == 0:
            return x.reshape(-1, x.shape[-1], 1, 1)
        return x if self.rank == 2 else x.unsqueeze(-2)

    def _like(self, x: Tensor, images: Tensor) -> Tensor:
        if self.rank == 0:
            return images.reshape(*x.shape[:-1], len(self.weight))
        return images if self.rank == 2 else images.squeeze(-2)

    def _result_shape(self, x: Tensor, images: Tensor) -> tuple[int, ...]:
        settings = adder_settings(2, self.stride, self.padding, self.dilation, self.groups, None)
        outputs = [window.outputs for window in settings.windows(images.shape, self.weight.shape)]
        return (*x.shape[: -1 - self.rank], len(self.weight), *outputs[2 - self.rank :])

    def _finish(self, y: Tensor, residual: Any) -> Tensor:
        y = y if residual is None else y + residual
        return y.relu() if self.relu else y


def _expands(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)
