"""What `convert`, `calibrate` and `fuse` ask of any module."""

from typing import Any

from torch import nn


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def describe(name: str, module: nn.Module) -> str:
    return f"{repr(name) if name else 'the model'} ({type(module).__name__})"


def computes_as(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Whether it is one of these, and neither a subclass nor the instance has replaced its computation."""

    def inherits(cls: type, method: str) -> bool:
        return method not in vars(module) and getattr(type(module), method, None) is getattr(
            cls, method, None
        )

    methods = "forward", "_conv_forward", "_convolve"
    return any(isinstance(module, cls) and all(inherits(cls, name) for name in methods) for cls in classes)
