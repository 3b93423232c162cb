"""logsigmoid in ONNX's operators."""

from typing import Any

from cupyops._operator import Exporter, NoSettings


def logsigmoid(exporter: Exporter, x: Any, settings: NoSettings) -> Any:
    """ONNX has no log1p. The quotient undoes the rounding of 1 + tail, which would lose the upper tail."""
    xp = exporter.xp
    tail = xp.exp(-abs(x))
    rounded = 1 + tail
    log1p = xp.where(rounded == 1, tail, xp.log(rounded) * (tail / (rounded - 1)))
    return xp.where(x < 0, x, exporter.array(0.0)) - log1p
