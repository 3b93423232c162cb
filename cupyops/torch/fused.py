"""The layer that `fuse` makes of an adder and what follows it."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import cupyops._bridges.torch as bridge
from cupyops._ops.adder.grid import Grid, packed_levels
from cupyops._ops.adder.operators import ADDER_FUSED
from cupyops._ops.adder.settings import FusedSettings, PerAxis, adder_settings
from cupyops.torch.layers import Layer

FEW_CHANNELS = 4  # in a group; packed, fewer would take more room than the floats


class FusedAdder(Layer):
    """`cupyops.adder_conv2d_fused` with fixed arguments. A call takes `x` and, optionally, `residual`.

    With an `x_range`, the weight is rounded here, once, and `shift` takes in what that changes.

    >>> layer = FusedAdder(torch.ones(1, 1, 1, 1), torch.tensor([2.0]), torch.tensor([5.0]))
    >>> layer(torch.tensor([[[0.0, 4.0]]]))
    tensor([[[3., 0.]]])
    """

    _shown = ("stride", "padding", "dilation", "groups", "relu", "bits", "x_range")
    weight: Tensor
    scale: Tensor
    shift: Tensor
    levels: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        scale: Tensor,
        shift: Tensor,
        *,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        relu: bool = True,
        bits: int | None = None,
        x_range: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        settings = adder_settings(2, stride, padding, dilation, groups, None, bits, x_range)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.relu, self.bits, self.x_range = relu, settings.bits, settings.x_range

        device, dtype = weight.device, torch.promote_types(weight.dtype, torch.float32)
        weight, scale, shift = (tensor.detach().to("cpu", torch.float64) for tensor in (weight, scale, shift))
        levels = None
        if settings.x_range and weight.isfinite().all():
            grid = Grid.of(np.zeros(()), settings)
            steps = grid.steps(weight.numpy(), np.float64)
            shift = shift - scale * torch.from_numpy(grid.lost(weight.numpy(), steps))
            weight = torch.from_numpy(steps * grid.step)
            if weight.shape[1] >= FEW_CHANNELS:
                levels = torch.from_numpy(packed_levels(grid, steps, settings.groups)).to(device)
        for name, tensor in (("weight", weight), ("scale", scale), ("shift", shift)):
            self.register_buffer(name, tensor.to(device, dtype, copy=True))
        self.register_buffer("levels", levels)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """`.half()` must not narrow the buffers: the shift cancels a mean far larger than the result."""

        def keep_wide(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return tensor.to(changed.device) if changed.itemsize < min(tensor.itemsize, 4) else changed

        return super()._apply(keep_wide, *args, **kwargs)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        geometry = self.stride, self.padding, self.dilation, self.groups
        settings = FusedSettings.of(adder_settings(2, *geometry, None, self.bits, self.x_range, x), self.relu)
        return bridge.call(
            ADDER_FUSED, (x, self.weight, self.scale, self.shift, residual, self.levels), settings
        )
