"""What the tables and the chart share: the contenders' titles, and sums on figures that may be missing."""

from .cases import Record
from .peers import kind
from .results import seconds

PEERS = {"eager": "torch eager", "compile": "torch.compile", "xla": "XLA", "cudnn": "cuDNN"}
NETWORKS = {
    "cudnn tf32": "CNN, TF32",
    "cudnn bf16": "CNN, bfloat16",
    "ours": "adders, float32",
    "autocast": "adders, autocast",
    "bits=8": "adders, bits=8",
}
DEPLOYED = {
    "cudnn tf32": "CNN, TF32",
    "cudnn bf16": "CNN, folded, bfloat16",
    "ours": "adders, fused",
    "autocast": "adders, fused, autocast",
}


def ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a is not None and b else None


def digits(value: float | None) -> str | None:
    """Three digits, or a whole number."""
    return None if value is None else f"{value:.{(value < 99.95) + (value < 9.995)}f}"


def best(record: Record, *kinds: str) -> tuple[float, str] | tuple[None, None]:
    """The time and the name of the fastest form of these peers."""
    times = [
        (time, name) for name in record["timings"] if kind(name) in kinds and (time := seconds(record, name))
    ]
    return min(times) if times else (None, None)
