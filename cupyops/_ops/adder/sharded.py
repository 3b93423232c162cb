"""The adder's operators on a batch that is split over ranks."""

import math
from typing import Any

from cupyops._operator import OPERATORS, Part, Ranks
from cupyops._ops.adder.settings import AdderSettings, FusedSettings
from cupyops._ops.rules import widened


def forward(ranks: Ranks, x: Any, weight: Any, bias: Any, settings: AdderSettings) -> Any:
    if x.ndim < weight.ndim:
        return None
    images, _ = _with_range(ranks, settings, part := ranks.part(x), None)
    y = ranks.call(OPERATORS["adder_conv"], (images, ranks.whole(weight), ranks.whole(bias)), settings)
    return (Part(y[: part.shape[0]]),)


def fused(
    ranks: Ranks,
    x: Any,
    weight: Any,
    scale: Any,
    shift: Any,
    residual: Any,
    levels: Any,
    settings: FusedSettings,
) -> Any:
    if x.ndim < weight.ndim:
        return None
    images, residual = _with_range(ranks, settings.adder, part := ranks.part(x), ranks.part(residual))
    arrays = images, *map(ranks.whole, (weight, scale, shift)), residual, ranks.whole(levels)
    return (Part(ranks.call(OPERATORS["adder_conv_fused"], arrays, settings)[: part.shape[0]]),)


def grad_input(ranks: Ranks, g: Any, x: Any, weight: Any, settings: AdderSettings) -> Any:
    if x.ndim < weight.ndim:
        return None
    arrays = ranks.part(g), ranks.part(x), ranks.whole(weight)
    return (Part(ranks.call(OPERATORS["adder_conv_grad_input"], arrays, settings)),)


def grad_weight(ranks: Ranks, g: Any, x: Any, weight: Any, settings: AdderSettings) -> Any:
    """`eta` rescales the sum over all ranks."""
    if x.ndim < weight.ndim:
        return None
    arrays = ranks.part(g), ranks.part(x), widened(ranks, ranks.whole(weight), g, x)
    total = ranks.reduce(
        ranks.call(OPERATORS["adder_conv_grad_weight"], arrays, settings._replace(eta=None)), "sum"
    )
    if settings.eta is None:
        return (total,)
    total = ranks.cast(total, "float64")
    return (total * (settings.eta * math.sqrt(total.numel()) / total.norm().clamp(min=1e-12)),)


def _with_range(ranks: Ranks, settings: AdderSettings, x: Any, residual: Any) -> tuple[Any, Any]:
    """Two more images, of the whole batch's extremes, give all ranks one grid with no wait for a GPU."""
    if not settings.on_grid or settings.x_range:
        return x, residual
    xp = ranks.xp
    finite = widened(ranks, x).nan_to_num(0, 0, 0)
    lowest, highest = xp.aminmax(finite if finite.numel() else finite.new_zeros(1))
    negated, highest = ranks.reduce(xp.stack([-lowest, highest]), "max")
    extremes = xp.stack([-negated, highest]).to(x.dtype).reshape(2, *[1] * (x.ndim - 1))
    if residual is not None:
        residual = xp.cat([residual, residual.new_zeros(2, *residual.shape[1:])])
    return xp.cat([x, extremes.expand(2, *x.shape[1:])]), residual
