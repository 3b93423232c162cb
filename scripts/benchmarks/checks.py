"""Whether a contender's result is right. PyTorch does the comparing, on the device that holds the result."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Bounds on the RMS error. They are there to catch a wrong result; the tests hold the library's own bounds.
FLOAT32 = 5e-3  # admits TF32
SIXTEEN_BITS = 2e-2
EIGHT_BITS = 0.15
EIGHT_BIT_INPUT_GRADIENT = 0.5  # an array of zeros scores 1


class WrongResult(Exception):
    pass


def as_tensor(array: Any) -> Any:
    import torch

    import cupyops

    return torch.as_tensor(cupyops.to_torch(array) if hasattr(array, "__dlpack__") else array).detach()


@contextmanager
def exactly() -> Iterator[None]:
    """PyTorch without rounded operands, and without touching the algorithms that cuDNN has picked."""
    import torch

    with torch.backends.cudnn.flags(enabled=False), torch.autocast("cuda", enabled=False):
        yield


def _rms(tensor: Any) -> float:
    return float(tensor.double().norm()) / math.sqrt(tensor.numel())


def compare(actual: Any, expected: Any, bound: float, *, centred: bool = False) -> None:
    """Raise unless the RMS error is at most `bound` of the expected RMS; NaN never passes.

    `centred` takes each channel's mean off the scale: an adder's outputs lie close around a large mean.
    """
    import torch

    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            compare(*pair, bound, centred=centred)
        return
    actual = as_tensor(actual).to(expected.device).reshape(expected.shape)
    scale = _rms(expected)
    if centred:
        means = expected.mean([0, *range(2, expected.ndim)], keepdim=True)
        scale = max(_rms(expected - means), scale / 100)  # a few pixels may have no spread
    error = _rms(actual - expected) / max(scale, torch.finfo(actual.dtype).tiny)
    if not error <= bound:
        raise WrongResult(f"the relative RMS error is {error:.2g}, over the bound of {bound}")
