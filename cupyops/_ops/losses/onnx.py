"""Smooth L1 and Huber losses in ONNX's operators."""

from typing import Any

from cupyops._operator import Exporter
from cupyops._ops.losses.formula import LossSettings, slopes


def loss(exporter: Exporter, x: Any, target: Any, weight: Any, settings: LossSettings) -> Any:
    xp = exporter.xp
    threshold, inner, outer = map(
        exporter.array, slopes(settings.threshold, settings.huber, exporter.compute_type)
    )
    d = abs(x - target)
    terms = xp.where(d < threshold, inner * d * (d / 2), outer * (d - threshold / 2))
    if weight is not None:
        terms = xp.where(weight == 0, exporter.array(0.0), terms * weight)
    if settings.reduction == "none":
        return terms
    return terms.mean() if settings.reduction == "mean" else terms.sum()
