"""Kernels for a device: compiled on first use, then read from CuPy's disk cache."""

import functools
from typing import Any

from cupyops._plan.gpu import Gpu
from cupyops._plan.launches import Kernel
from cupyops._runtime.libraries import import_cupy
from cupyops._runtime.source import OPTIONS, source

cupy = import_cupy()
OLDEST_ARCHITECTURE = 75


@functools.cache
def describe_gpu(device: int) -> Gpu:
    runtime = cupy.cuda.runtime

    def attribute(name: str) -> int:
        return runtime.deviceGetAttribute(getattr(runtime, f"cudaDevAttr{name}"), device)

    architecture = int(cupy.cuda.Device(device).compute_capability)
    if architecture < OLDEST_ARCHITECTURE:
        raise RuntimeError(
            f"GPU {device} is sm_{architecture}; cupyops needs sm_{OLDEST_ARCHITECTURE} or later"
        )
    return Gpu(
        architecture,
        attribute("MultiProcessorCount"),
        attribute("MaxSharedMemoryPerBlockOptin"),
        attribute("MaxSharedMemoryPerMultiprocessor"),
    )


# Never evicted: a captured graph may point at any kernel that has run.
_loaded: dict[tuple[Kernel, int], Any] = {}


def load(kernel: Kernel, device: int) -> Any:
    """The kernel as a callable of (grid, block, arguments, shared bytes, stream)."""
    if (kernel, device) not in _loaded:
        gpu = describe_gpu(device)
        with cupy.cuda.Device(device):
            code = source(kernel, gpu.architecture)
            module = cupy.RawModule(code=code, options=OPTIONS, name_expressions=[kernel.name])
            function = module.get_function(kernel.name)
            function.max_dynamic_shared_size_bytes = gpu.shared_per_block
            _loaded.setdefault((kernel, device), function.kernel)  # of racing threads, the first wins
    return _loaded[kernel, device]
