"""Fast GPU operators for CuPy, PyTorch and JAX, called like NumPy functions."""

from cupyops._bridges.dlpack import to_cupy, to_torch
from cupyops._ops.adder import (
    adder_conv1d,
    adder_conv1d_grad_input,
    adder_conv1d_grad_weight,
    adder_conv2d,
    adder_conv2d_fused,
    adder_conv2d_grad_input,
    adder_conv2d_grad_weight,
)
from cupyops._ops.cdist import l1_cdist, l1_cdist_grad
from cupyops._ops.knn import l1_knn
from cupyops._ops.logsigmoid import logsigmoid, logsigmoid_grad
from cupyops._ops.losses import (
    huber_loss,
    huber_loss_and_grad,
    huber_loss_grad,
    smooth_l1_loss,
    smooth_l1_loss_and_grad,
    smooth_l1_loss_grad,
)
from cupyops._ops.lrn import lrn, lrn_grad

__all__ = [
    "adder_conv1d",
    "adder_conv1d_grad_input",
    "adder_conv1d_grad_weight",
    "adder_conv2d",
    "adder_conv2d_fused",
    "adder_conv2d_grad_input",
    "adder_conv2d_grad_weight",
    "huber_loss",
    "huber_loss_and_grad",
    "huber_loss_grad",
    "l1_cdist",
    "l1_cdist_grad",
    "l1_knn",
    "logsigmoid",
    "logsigmoid_grad",
    "lrn",
    "lrn_grad",
    "smooth_l1_loss",
    "smooth_l1_loss_and_grad",
    "smooth_l1_loss_grad",
    "to_cupy",
    "to_torch",
]
