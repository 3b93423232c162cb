"""What cuDNN offers: the adder's weight gradient from a convolution's, and LRN."""

import ctypes
import functools
from ctypes import byref, c_double, c_float, c_void_p
from typing import Any

import torch
from torch import Tensor

from . import eager

DATA_TYPES = {torch.float32: 0, torch.float16: 2}  # cudnnDataType_t
ACROSS_CHANNELS = 0  # cudnnLRNMode_t
ONE, ZERO = c_float(1), c_float(0)


def adder_conv2d_grad_weight(arithmetic: str, **arguments: Any) -> Tensor:
    """In "float32", "tf32" or "bf16". The last includes its casts."""
    flags = torch.backends.cudnn
    with flags.flags(enabled=True, benchmark=flags.benchmark, allow_tf32=arithmetic != "float32"):
        operands = torch.bfloat16 if arithmetic == "bf16" else torch.float32
        return eager.adder_conv2d_grad_weight(**arguments, operands=operands)


def _call(name: str, *arguments: Any) -> None:
    """PyTorch does not bind cuDNN's LRN, but it has loaded the library."""
    if status := getattr(_library(), f"cudnn{name}")(*arguments):
        raise RuntimeError(f"cudnn{name} gave status {status}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcudnn.so.{torch.backends.cudnn.version() // 10000}")


def _create(kind: str) -> c_void_p:
    pointer = c_void_p()
    _call(f"Create{kind}", byref(pointer))
    return pointer


@functools.cache
def _handle() -> c_void_p:
    return _create("")


@functools.cache
def _window(size: int, alpha: float) -> c_void_p:
    window = _create("LRNDescriptor")
    _call("SetLRNDescriptor", window, size, c_double(alpha), c_double(0.75), c_double(1.0))
    return window


@functools.cache
def _layout(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> c_void_p:
    layout = _create("TensorDescriptor")
    _call("SetTensor4dDescriptorEx", layout, DATA_TYPES[dtype], *shape, *strides)
    return layout


def _run(direction: str, window: c_void_p, *inputs: Tensor) -> Tensor:
    def described(*tensors: Tensor) -> list[c_void_p]:
        return [p for t in tensors for p in (_layout(t.dtype, t.shape, t.stride()), c_void_p(t.data_ptr()))]

    result = torch.empty_like(inputs[-1])
    _call("SetStream", _handle(), c_void_p(torch.cuda.current_stream().cuda_stream))
    arguments = byref(ONE), *described(*inputs), byref(ZERO), *described(result)
    _call(f"LRNCrossChannel{direction}", _handle(), window, ACROSS_CHANNELS, *arguments)
    return result


class _Lrn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, window: c_void_p) -> Tensor:
        y = _run("Forward", window, x)
        context.window = window
        context.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        x, y = context.saved_tensors
        return _run("Backward", context.window, y, grad_output, x), None


def lrn(x: Tensor, size: int, alpha: float) -> Any:
    return _Lrn.apply(x, _window(size, alpha))
