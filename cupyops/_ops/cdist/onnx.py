"""L1 distances in ONNX's operators."""

from typing import Any

from cupyops._operator import Exporter, NoSettings


def distances(exporter: Exporter, a: Any, b: Any, settings: NoSettings) -> Any:
    a, b = (exporter.permute(side, side.ndim - 1, *range(side.ndim - 1)) for side in (a, b))
    return exporter.l1_sums(a.unsqueeze(-1), b.unsqueeze(-2))
