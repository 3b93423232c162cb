"""AdderNet's layers."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy

import cupyops._bridges.torch as bridge
from cupyops._arguments import choice, integer, real
from cupyops._bridges.torch import step
from cupyops._bridges.torch.rescale import rescale
from cupyops._ops.adder.operators import ADDER
from cupyops._ops.adder.settings import AdderSettings, PerAxis, Range, adder_settings, per_axis, precision
from cupyops.torch.layers import Layer

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class Adder(Layer):
    """The parameters have the names and initial values of the published AdderNet code."""

    b: nn.Parameter | None
    # Layers that 0.1.0 pickled have neither of their own.
    bits: int | None = None
    x_range: Range | None = None
    _observer: Callable[[Tensor], None] | None = None  # shown each input while `calibrate` runs

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Copies and unpickled layers skip `__init__`, but not this."""
        layer = super().__new__(cls)
        step.follow(layer)
        return layer

    def __init__(
        self,
        shape: tuple[int, ...],
        bias: bool,
        eta: float | None,
        bits: int | None,
        x_range: Sequence[float] | None,
        device: Any,
        dtype: Any,
    ) -> None:
        super().__init__()
        if not isinstance(bias, bool):
            raise TypeError(f"bias must be True or False, not {bias!r}; pass dilation and groups by name")
        self.eta = None if eta is None else real("eta", eta, 0.0)
        self.bits, self.x_range = precision(bits, x_range)
        self.adder = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter("b", nn.Parameter(self.adder.new_empty(shape[0])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.adder)
        if self.b is not None:
            nn.init.uniform_(self.b)

    @property
    def weight(self) -> Tensor:
        return self.adder

    @property
    def bias(self) -> Tensor | None:
        return self.b

    def _convolve(self, x: Tensor, weight: Tensor, settings: AdderSettings) -> Tensor:
        if self._observer is not None:
            self._observer(x)
        if not isinstance(weight, Proxy) and step.autocasts_to_float16(weight) and step.reaches(self):
            # The op would refuse a computed weight, not knowing its layer. It narrows nothing either way.
            with torch.autocast(weight.device.type, torch.bfloat16):
                return bridge.call(ADDER, (x, weight, self.b), settings)
        return bridge.call(ADDER, (x, weight, self.b), settings)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """The grid is no buffer: `half()` would round it, and reading it would wait for the GPU."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.x_range is not None:
            destination[f"{prefix}bits"] = torch.tensor(self.bits, device="cpu")
            destination[f"{prefix}x_range"] = torch.tensor(self.x_range, dtype=torch.float64, device="cpu")

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = f"{prefix}bits", f"{prefix}x_range"
        grid = {key: state_dict.pop(key) for key in keys if key in state_dict}  # the dict is torch's own copy
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if len(grid) == 1:
            missing_keys.extend(key for key in keys if key not in grid)
        elif grid:
            try:
                bits, x_range = (value.tolist() for value in grid.values())
                # Averaging or casting a whole state dict leaves a float.
                whole = isinstance(bits, float) and bits.is_integer()
                self.bits, self.x_range = precision(int(bits) if whole else bits, x_range)
            except (AttributeError, TypeError, ValueError) as error:
                error_msgs.append(f"{' and '.join(keys)} are not the tensors of a calibrated layer: {error}")

    def extra_repr(self) -> str:
        given = [f", {name}={getattr(self, name)}" for name in ("bits", "x_range") if getattr(self, name)]
        return f"{super().extra_repr()}, bias={self.b is not None}, eta={self.eta}{''.join(given)}"


class AdderConv(Adder):
    _rank: ClassVar[int]
    _shown = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
    padding_mode = "zeros"  # for layers that 0.1.0 pickled

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        bias: bool = False,
        *,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        eta: float | None = 0.2,
        bits: int | None = None,
        x_range: Sequence[float] | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        in_channels, out_channels = (
            integer("in_channels", in_channels, 1),
            integer("out_channels", out_channels, 1),
        )
        kernel_size = per_axis("kernel_size", kernel_size, self._rank, 1)
        settings = adder_settings(self._rank, stride, padding, dilation, groups, eta)
        groups, padding_mode = settings.groups, choice("padding_mode", padding_mode, PADDING_MODES)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups must divide in_channels ({in_channels}) and out_channels ({out_channels}); "
                f"{groups} does not"
            )
        super().__init__(
            (out_channels, in_channels // groups, *kernel_size), bias, eta, bits, x_range, device, dtype
        )
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, kernel_size
        self.stride, self.dilation, self.groups = settings.stride, settings.dilation, groups
        self.padding = padding if isinstance(padding, str) else settings.padding
        self.padding_mode = padding_mode

    def _margins(self) -> list[int]:
        """The padding as `torch.nn.functional.pad` takes it: before and after each axis, from the last."""
        settings = adder_settings(self._rank, self.stride, self.padding, self.dilation, self.groups, None)
        margins: list[int] = []
        for taps, dilation, padding in zip(
            self.kernel_size, settings.dilation, settings.padding, strict=True
        ):
            total = (taps - 1) * dilation if settings.same else 2 * padding
            margins = [total // 2, total - total // 2, *margins]
        return margins

    def forward(self, x: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            x, padding = nn.functional.pad(x, self._margins(), self.padding_mode), "valid"
        settings = adder_settings(
            self._rank,
            self.stride,
            padding,
            self.dilation,
            self.groups,
            self.eta,
            self.bits,
            self.x_range,
            x,
        )
        return self._convolve(x, self.adder, settings)

    def extra_repr(self) -> str:
        mode = "" if self.padding_mode == "zeros" else f", padding_mode={self.padding_mode!r}"
        return super().extra_repr() + mode


class AdderConv2d(AdderConv):
    """`cupyops.adder_conv2d` as a layer: `b - sum |x - adder|` over each patch, with AdderNet's gradients.

    It replaces the published `adder2d`, with the same positional arguments and state dict. Its output is
    float32 even for 16-bit input, so use autocast for mixed precision, not `model.half()`.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, padding, dilation, groups, padding_mode, device, dtype
        As for `torch.nn.Conv2d`.
    bias : bool
        Whether to learn a bias.
    eta : float or None
        The layer's learning rate: the weight gradient is rescaled to a root mean square of `eta`, by the
        backward pass and again at each `torch.optim` step. None leaves it alone.
    bits, x_range
        As for `cupyops.adder_conv2d`. Under CUDA autocast, None means 16 bits. With an `x_range`, the state
        dict holds both; one that lacks them leaves them as they are.

    Attributes
    ----------
    adder : Parameter
        Of shape (out_channels, in_channels / groups, *kernel_size); at first standard normal.
    b : Parameter or None
        Of shape (out_channels,); at first uniform on [0, 1).
    weight, bias
        Read-only aliases of the two.

    Examples
    --------
    >>> layer = AdderConv2d(3, 16, 3, stride=2, padding=1)
    >>> layer(torch.ones(8, 3, 32, 32)).shape
    torch.Size([8, 16, 16, 16])
    >>> list(layer.state_dict())
    ['adder']
    """

    _rank = 2


class AdderConv1d(AdderConv):
    """`AdderConv2d` for input of shape ([batch,] channels, length).

    >>> AdderConv1d(4, 8, 5, padding="same")(torch.ones(2, 4, 100)).shape
    torch.Size([2, 8, 100])
    """

    _rank = 1


class AdderLinear(Adder):
    """`b - sum |x - adder|` over the last axis, with AdderNet's gradients.

    It maps (..., in_features) to (..., out_features), and `adder` has shape (out_features, in_features).
    The other arguments and attributes are those of `AdderConv2d`.

    >>> AdderLinear(64, 10)(torch.ones(2, 7, 64)).shape
    torch.Size([2, 7, 10])
    """

    _shown = ("in_features", "out_features")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        eta: float | None = 0.2,
        bits: int | None = None,
        x_range: Sequence[float] | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = integer("out_features", out_features, 1), integer("in_features", in_features, 1)
        super().__init__(shape, bias, eta, bits, x_range, device, dtype)
        self.out_features, self.in_features = shape

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Proxy) and (x.ndim == 0 or x.shape[-1] != self.in_features):
            raise ValueError(f"x must have shape (..., {self.in_features}), not {tuple(x.shape)}")
        # Each row is a signal of length 1.
        settings = adder_settings(1, 1, 0, 1, 1, self.eta, self.bits, self.x_range, x)
        y = self._convolve(x.reshape(-1, self.in_features, 1), self.adder.unsqueeze(2), settings)
        return y.reshape(x.shape[:-1] + (self.out_features,))  # noqa: RUF005  (a proxy cannot be unpacked)


def scale_adder_gradients(module: nn.Module, eta: float = 0.2) -> None:
    """Rescale the weight gradient G of each adder layer to `eta * sqrt(G.size) * G / max(norm(G), 1e-12)`.

    This is what a layer's own `eta` does at each `torch.optim` step. Use it for layers built with `eta=None`,
    or before an update that is no such step, and after `GradScaler.unscale_`.

    Parameters
    ----------
    module : torch.nn.Module
        A model or a single layer. A parameter of it that went straight to an adder function counts as a
        weight too. Biases, other parameters and weights with no gradient are left alone.
    eta : float
        The root mean square of each gradient afterwards.

    Raises
    ------
    ValueError
        If the parameters behind a layer's weight cannot be found. No gradient has then changed.

    Examples
    --------
    >>> layer = AdderLinear(4, 3, eta=None)
    >>> layer(torch.ones(4)).sum().backward()
    >>> scale_adder_gradients(layer, eta=0.2)
    >>> layer.adder.grad.square().mean().sqrt()
    tensor(0.2000)
    """
    eta = real("eta", eta, 0.0)
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    weights = []
    for name, layer in module.named_modules(prefix="module"):
        if isinstance(layer, Adder):
            if (parameters := step.parameters_behind(layer)) is None:
                raise ValueError(
                    f"the parameters behind {name}.adder cannot be found; compute a weight with "
                    "torch.nn.utils.parametrize, and shard with fully_shard, not FullyShardedDataParallel"
                )
            weights.append((parameters, eta))
    weights += [([parameter], eta) for parameter in module.parameters() if step.is_noted(parameter)]
    rescale(step.gradients(weights, module.parameters()), least_norm=1e-12)
