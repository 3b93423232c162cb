"""The operators as PyTorch layers. Importing this also registers `torch.ops.cupyops`, which a saved
`torch.export` program needs before it loads.
"""

from cupyops.torch.adders import AdderConv1d, AdderConv2d, AdderLinear, scale_adder_gradients
from cupyops.torch.calibration import calibrate
from cupyops.torch.conversion import convert
from cupyops.torch.fusion import fuse
from cupyops.torch.layers import HuberLoss, LocalResponseNorm, LogSigmoid, SmoothL1Loss

__all__ = [
    "AdderConv1d",
    "AdderConv2d",
    "AdderLinear",
    "HuberLoss",
    "LocalResponseNorm",
    "LogSigmoid",
    "SmoothL1Loss",
    "calibrate",
    "convert",
    "fuse",
    "scale_adder_gradients",
]
