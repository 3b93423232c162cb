"""The results file: a record for each case, all of whose figures come from one run."""

import functools
import importlib.metadata
import json
import os
import platform
from pathlib import Path

from .cases import Record

Results = dict[str, Record]

PACKAGES = {"NumPy": "numpy", "PyTorch": "torch", "JAX": "jax"}


@functools.cache
def machine(gpu: bool) -> str:
    """The card (or processor) and the versions, as a table's caption gives them."""
    parts = [f"{os.cpu_count()} {platform.machine()} cores"]
    if gpu:
        import cupy

        card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
        major, minor = divmod(cupy.cuda.runtime.runtimeGetVersion() // 10, 100)
        parts = [card, f"CUDA {major}.{minor}", f"CuPy {cupy.__version__}"]
    for name, package in PACKAGES.items():
        parts += [f"{name} {found.version}" for found in importlib.metadata.distributions(name=package)][:1]
    return ", ".join(parts)


def load(*paths: Path) -> Results:
    """A later file replaces whole cases."""
    return {name: record for path in paths for name, record in json.loads(path.read_text()).items()}


def save(results: Results, path: Path) -> None:
    """A line for each case, so that diffs stay short. A run that is killed leaves a whole file."""
    lines = [f"\n{json.dumps(name)}: {json.dumps(record)}" for name, record in results.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text("{" + ",".join(lines) + "\n}\n")
    draft.replace(path)


def seconds(record: Record, contender: str = "ours") -> float | None:
    value: float | None = record["timings"].get(contender, {}).get("seconds")
    return value


def machines(results: Results) -> list[str]:
    return list(dict.fromkeys(record["machine"] for record in results.values() if record["machine"]))
