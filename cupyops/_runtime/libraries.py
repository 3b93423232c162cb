"""CuPy is optional, so its absence is explained."""

from typing import Any


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            "GPU arrays need CuPy. For CUDA 12: pip install cupy-cuda12x 'cuda-toolkit[nvrtc,cudart]==12.*'. "
            "For CUDA 13, which PyTorch's wheels use: "
            "pip install cupy-cuda13x 'cuda-toolkit[nvrtc,cudart]==13.*'."
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"CuPy finds no usable GPU ({error}). `nvidia-smi` must list one, with a CUDA version no older "
            "than CuPy's; on Ubuntu, `sudo ubuntu-drivers install` installs the driver."
        ) from error
    return cupy
