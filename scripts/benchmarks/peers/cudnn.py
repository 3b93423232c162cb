"""The ordinary convolution of the same shapes, for scale. It runs at PyTorch's defaults, so with TF32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight


def adder_conv2d(x: Tensor, weight: Tensor, **geometry: Any) -> Tensor:
    return torch.conv2d(x, weight, **geometry)


def adder_conv2d_grad_input(grad_output: Tensor, x: Tensor, weight: Tensor, **geometry: Any) -> Any:
    return conv2d_input(x.shape, weight, grad_output, **geometry)


def adder_conv2d_grad_weight(grad_output: Tensor, x: Tensor, weight: Tensor, **geometry: Any) -> Any:
    return conv2d_weight(x, weight.shape, grad_output, **geometry)
