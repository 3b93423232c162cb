"""LRN in ONNX's operators."""

import math
from typing import Any

from cupyops._kernels.lrn.problem import LrnSettings
from cupyops._operator import Exporter


def lrn(exporter: Exporter, x: Any, settings: LrnSettings) -> Any:
    before, after, factor, beta, k, axis = settings
    axis, size, number = axis % x.ndim, before + 1 + after, exporter.array
    if (constant := settings.constant_scale(exporter.compute_type)) is not None:
        return x * number(constant)
    # ONNX Runtime's LRN takes only these: float32 images, an odd window and a positive exponent. It keeps a
    # running sum, whose rounding errors need a positive k to hide behind.
    if before == after and beta > 0 and k > 0 and exporter.compute_type == "float32":
        if x.ndim == 4 and axis == 1:
            return exporter.lrn(x, size, factor * size, beta, k)
        images = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]), 1)
        return exporter.lrn(images, size, factor * size, beta, k).reshape(x.shape)
    sums = _window_sums(exporter, number(factor) * x * x, axis, before, after)
    return x * (number(k) + sums) ** number(-beta)


def _window_sums(exporter: Exporter, values: Any, axis: int, before: int, after: int) -> Any:
    """Runs double in length, so a wide window takes few nodes. Slices would fix the number of channels."""
    xp, zero = exporter.xp, exporter.array(0.0)
    channels = xp.arange(values.shape[axis], device=values.device)
    last = channels.max()

    def moved(values: Any, by: int) -> Any:
        """Channel c gets the value of channel c + by."""
        sources = channels + by
        inside = (sources >= 0) & (sources <= last)
        taken = values.index_select(axis, xp.where(inside, sources, channels))
        return xp.where(inside.reshape(-1, *[1] * (values.ndim - 1 - axis)), taken, zero)

    def run(length: int, direction: int) -> Any:
        if length == 1:
            return values
        half = run(length // 2, direction)
        both = half + moved(half, length // 2 * direction)
        return both + moved(values, (length - 1) * direction) if length % 2 else both

    sums = run(after + 1, 1)
    return sums + moved(run(before, -1), -1) if before else sums
