"""The results file: a record for each case, gathered over any number of runs."""

import importlib.metadata
import json
import platform
from pathlib import Path

from .cases import Record

Results = dict[str, Record]

PACKAGES = {"NumPy": "numpy", "PyTorch": "torch", "JAX": "jax"}


def machine(gpu: bool) -> str:
    """The card (or processor) and the versions, as a table's caption gives them."""
    parts = [f"{platform.machine()} CPU"]
    if gpu:
        import cupy

        card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
        major, minor = divmod(cupy.cuda.runtime.runtimeGetVersion() // 10, 100)
        parts = [card, f"CUDA {major}.{minor}", f"CuPy {cupy.__version__}"]
    for name, package in PACKAGES.items():
        parts += [f"{name} {found.version}" for found in importlib.metadata.distributions(name=package)][:1]
    return ", ".join(parts)


def merge(results: Results, name: str, new: Record) -> None:
    """Peers are slow to run, so a case keeps those that the new run left out, if the machine is the same."""
    old = results.get(name)
    kept = old["timings"] if old and old["machine"] == new["machine"] else {}
    results[name] = {**new, "timings": {**kept, **new["timings"]}}


def load(*paths: Path) -> Results:
    results: Results = {}
    for path in paths:
        for name, record in json.loads(path.read_text()).items():
            merge(results, name, record)
    return results


def save(results: Results, path: Path) -> None:
    """A line for each case, so that diffs stay short."""
    lines = [f"{json.dumps(name)}: {json.dumps(record)}" for name, record in results.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def seconds(record: Record, contender: str = "ours") -> float | None:
    value: float | None = record["timings"].get(contender, {}).get("seconds")
    return value
