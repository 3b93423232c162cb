"""Layers with no parameters: lrn, logsigmoid and the losses."""

from typing import Any, ClassVar

from torch import Tensor, nn
from torch.fx import Proxy

from cupyops._bridges.torch.fx import keep_whole
from cupyops._ops.logsigmoid import logsigmoid
from cupyops._ops.losses import huber_loss, huber_settings, smooth_l1_loss, smooth_l1_settings
from cupyops._ops.lrn import lrn, lrn_settings


class Layer(nn.Module):
    _shown: ClassVar[tuple[str, ...]] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x := args[0] if args else kwargs.get("x"), Proxy):
            keep_whole(x.tracer, self)
        return super().__call__(*args, **kwargs)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)


class LocalResponseNorm(Layer):
    """`cupyops.lrn` as a layer, with its arguments; a replacement for `torch.nn.LocalResponseNorm`.

    >>> import torch
    >>> LocalResponseNorm(3, alpha=1.0, beta=1.0)(torch.tensor([[-3.0, 0.0, 3.0]]))
    tensor([[-0.7500,  0.0000,  0.7500]])
    """

    _shown = ("size", "alpha", "beta", "k", "axis", "convention")

    def __init__(
        self,
        size: int,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        *,
        axis: int = 1,
        convention: str = "torch",
    ) -> None:
        super().__init__()
        lrn_settings(size, alpha, beta, k, axis, convention)
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k
        self.axis, self.convention = axis, convention

    def forward(self, x: Tensor) -> Tensor:
        return lrn(x, self.size, self.alpha, self.beta, self.k, axis=self.axis, convention=self.convention)


class LogSigmoid(Layer):
    """`cupyops.logsigmoid` as a layer.

    >>> import torch
    >>> LogSigmoid()(torch.tensor([-3.0, 0.0]))
    tensor([-3.0486, -0.6931])
    """

    def forward(self, x: Tensor) -> Tensor:
        return logsigmoid(x)


class SmoothL1Loss(Layer):
    """`cupyops.smooth_l1_loss` as a layer. A call takes `x`, `target` and, optionally, `weight`.

    The arguments are those of `torch.nn.SmoothL1Loss`, where the first two are an older way to choose
    `reduction`, and override it.

    >>> import torch
    >>> SmoothL1Loss(reduction="none", beta=0.5)(torch.tensor([0.25, 2.0]), torch.zeros(2))
    tensor([0.0625, 1.7500])
    """

    _shown = ("reduction", "beta")

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        beta: float = 1.0,
    ) -> None:
        super().__init__()
        for name, flag in (("size_average", size_average), ("reduce", reduce)):
            if not isinstance(flag, bool | None):
                raise TypeError(
                    f"{name} must be a bool or None, not {flag!r}; pass reduction and beta by name"
                )
        if size_average is not None or reduce is not None:
            reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
        smooth_l1_settings(beta, reduction)
        self.reduction, self.beta = reduction, beta

    def forward(self, x: Tensor, target: Tensor | float, weight: Tensor | float | None = None) -> Tensor:
        return smooth_l1_loss(x, target, beta=self.beta, reduction=self.reduction, weight=weight)


class HuberLoss(Layer):
    """`cupyops.huber_loss` as a layer. A call takes `x`, `target` and, optionally, `weight`.

    >>> import torch
    >>> HuberLoss(delta=0.5)(torch.tensor([0.5, 2.0]), torch.zeros(2))
    tensor(0.5000)
    """

    _shown = ("reduction", "delta")

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__()
        huber_settings(delta, reduction)
        self.reduction, self.delta = reduction, delta

    def forward(self, x: Tensor, target: Tensor | float, weight: Tensor | float | None = None) -> Tensor:
        return huber_loss(x, target, delta=self.delta, reduction=self.reduction, weight=weight)
