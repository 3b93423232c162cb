"""The adder convolution in ONNX's operators: the patches of `x`, then a loop over a filter's weights."""

import math
from typing import Any

from cupyops._operator import Exporter
from cupyops._ops.adder.grid import Grid
from cupyops._ops.adder.settings import AdderSettings, FusedSettings


def forward(exporter: Exporter, x: Any, weight: Any, bias: Any, settings: AdderSettings) -> Any:
    if x.ndim < weight.ndim:
        return forward(exporter, x.unsqueeze(0), weight, bias, settings).squeeze(0)
    distances = _on_grid if settings.on_grid else _distances
    y = -distances(exporter, x, weight, settings)
    return y if bias is None else y + _per_filter(bias, settings)


def fused(
    exporter: Exporter,
    x: Any,
    weight: Any,
    scale: Any,
    shift: Any,
    residual: Any,
    _: Any,
    settings: FusedSettings,
) -> Any:
    """The packed levels only repeat `weight`."""
    adder = settings.adder
    y = forward(exporter, x, weight, None, adder) * _per_filter(scale, adder) + _per_filter(shift, adder)
    y = y if residual is None else y + residual
    return y.relu() if settings.relu else y


def _per_filter(values: Any, settings: AdderSettings) -> Any:
    return values.reshape(-1, *(1,) * settings.rank)


def _distances(exporter: Exporter, x: Any, weight: Any, settings: AdderSettings) -> Any:
    """The batch goes last, so that the runtime's inner loops are long however small the images are."""
    xp, groups, rank = exporter.xp, settings.groups, settings.rank
    filters, channels, *kernel = map(int, weight.shape)
    reaches = [(taps - 1) * dilation for taps, dilation in zip(kernel, settings.dilation, strict=True)]
    totals = reaches if settings.same else [2 * padding for padding in settings.padding]
    if any(totals):
        x = xp.nn.functional.pad(x, [n for total in totals[::-1] for n in (total // 2, total - total // 2)])

    patches, outputs = exporter.permute(x, *range(1, rank + 2), 0), []
    for axis, (reach, stride, dilation) in enumerate(
        zip(reaches, settings.stride, settings.dilation, strict=True)
    ):
        starts = xp.arange(0, x.shape[2 + axis] - reach, stride, device=x.device)
        offsets = xp.arange(0, reach + 1, dilation, device=x.device)
        patches = patches.index_select(1 + axis, (offsets.unsqueeze(1) + starts).flatten())
        outputs.append(starts.shape[0])

    batch, terms = x.shape[0], channels * math.prod(kernel)
    pairs = [size for pair in zip(kernel, outputs, strict=True) for size in pair]
    tap_axes, output_axes = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)
    patches = exporter.permute(
        patches.reshape(groups, channels, *pairs, batch), 1, *tap_axes, 0, *output_axes, 2 + 2 * rank
    )
    sums = exporter.l1_sums(
        patches.reshape(terms, groups, 1, math.prod(outputs) * batch),
        weight.reshape(groups, filters // groups, terms, 1).permute(2, 0, 1, 3),
    )
    return exporter.permute(sums.reshape(filters, *outputs, batch), rank + 1, *range(rank + 1))


def _on_grid(exporter: Exporter, x: Any, weight: Any, settings: AdderSettings) -> Any:
    assert settings.bits is not None
    xp, levels = exporter.xp, 2**settings.bits - 1
    if settings.x_range:
        step, first, _ = Grid.of(x, settings)
    else:  # in float64, so that `first` rounds as it does in a call
        finite = xp.where(abs(x) < math.inf, x, exporter.array(0.0))
        lowest, highest = (
            exporter.array(v, "float64") for v in (finite.min().clamp(max=0), finite.max().clamp(min=0))
        )
        step = (highest - lowest) / levels
        first = xp.round(lowest / xp.where(step > 0, step, exporter.array(1.0, "float64")))
    step, first = exporter.array(step), exporter.array(first)
    divisor = xp.where(step > 0, step, exporter.array(math.inf))

    def steps(values: Any) -> Any:
        """NaN and infinity stay."""
        nearest = xp.minimum(xp.maximum(xp.round(values / divisor), first), first + levels)
        return xp.where(abs(values) < math.inf, nearest, values)

    # Whole numbers add exactly while the float holds their sum.
    dtype = exporter.compute_type if math.prod(map(int, weight.shape[1:])) * levels < 2**24 else "float64"
    weight_steps = steps(weight)
    sums = _distances(
        exporter, exporter.array(steps(x), dtype), exporter.array(weight_steps, dtype), settings
    )
    lost = (abs(weight) - step * abs(weight_steps)).flatten(1).sum(1)
    return step * exporter.array(sums) + _per_filter(lost, settings)
