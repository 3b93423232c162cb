"""Arrays known only through DLPack, and the zero-copy bridges between libraries."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from cupyops._bridges import capsules, cuda_interface
from cupyops._bridges import numpy as numpy_bridge
from cupyops._bridges.programs import host_view
from cupyops._bridges.scalars import common_device, library_of, masked, of_one_library, read_only_out
from cupyops._operator import Operator, Settings, check_dtype
from cupyops._runtime.libraries import import_cupy

# DLPack's device types; pinned and managed memory go with the side that owns them.
_HOST = (1, 3)
_CUDA = (2, 13)


class _Checked(NamedTuple):
    """A producer whose capsule must pass `check`, for what consumers ignore or crash on."""

    array: Any
    check: Callable[[capsules.Header], None]

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.array.__dlpack__(**options)
        self.check(capsules.header(capsule))
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()


def call(operator: Operator, arrays: Sequence[Any], settings: Settings, out: Any = None) -> Any:
    values, names = of_one_library(operator, arrays, out, "__dlpack_device__")
    devices = [_device(names[i], value) if i in names else None for i, value in enumerate(values)]
    on_host = common_device(operator, devices) == "cpu"
    if out is not None:
        values[-1] = _Checked(out, _check_writable)

    if on_host:
        owners = {position: _export(values[position]) for position in names}
        for position, capsule in owners.items():
            values[position] = _view(names[position], capsule)
        results = numpy_bridge.call(operator, values[:-1], settings, values[-1])
    else:
        from cupyops._bridges.cupy import call as run

        cupy = import_cupy()
        for position in names:
            values[position] = cupy.from_dlpack(values[position])
        results = run(operator, values[:-1], settings, values[-1])
        # DLPack does not name the producer's stream, which may read `out` next, or reuse an input's memory.
        with values[min(names)].device:
            if not (stream := cupy.cuda.get_current_stream()).is_capturing():
                stream.synchronize()
    return results if out is None else out


def to_cupy(x: Any) -> Any:
    """A CuPy array that shares the memory of a GPU array with DLPack or the CUDA Array Interface.

    CuPy's current stream waits for the work that the producer has queued so far. Nothing orders later
    work: hand results back with `to_torch`, and keep `x` alive while another stream still reads it.

    Parameters
    ----------
    x : array on an NVIDIA GPU
        A tensor that requires a gradient is detached.

    Raises
    ------
    ValueError
        If the memory cannot be shared: it is on the host, or is a lazily negated tensor.

    Examples
    --------
    >>> import torch
    >>> tensor = torch.zeros(3, device="cuda")
    >>> to_cupy(tensor).data.ptr == tensor.data_ptr()
    True
    """
    if _has_only_cuda_interface(x):
        return cuda_interface.to_cupy(x)
    if _device("x", x) == "cpu":
        raise ValueError(
            "x is in host memory, which CuPy cannot share; copy it with cupy.asarray(numpy.from_dlpack(x))"
        )
    cupy = import_cupy()
    if isinstance(x, cupy.ndarray):
        return x
    if hasattr(x, "is_neg"):
        if x.is_neg():  # PyTorch would export it with the wrong sign
            raise ValueError(
                "x is a lazily negated view, which cannot be shared; copy it with x.resolve_neg()"
            )
        x = x.detach()
    return cupy.from_dlpack(x)


def to_torch(x: Any) -> Any:
    """A tensor that shares the memory of a CuPy or NumPy array, or of any that `to_cupy` takes.

    On a GPU, PyTorch's current stream waits for the work that the producer has queued so far. PyTorch has no
    read-only tensors, so do not write to one made from a read-only array.

    Parameters
    ----------
    x : array on an NVIDIA GPU or the host

    Raises
    ------
    ValueError
        If a tensor cannot describe the memory, as with negative strides.

    Examples
    --------
    >>> x = np.zeros(3, np.float32)
    >>> tensor = to_torch(x)
    >>> x[0] = 1
    >>> tensor
    tensor([1., 0., 0.])
    """
    import torch

    if isinstance(x, torch.Tensor):
        return x
    if isinstance(x, np.ma.MaskedArray):
        raise masked("x")
    if _has_only_cuda_interface(x):
        x = cuda_interface.to_cupy(x)
    _device("x", x)
    if isinstance(x, np.ndarray) and x.dtype == ml_dtypes.bfloat16:  # which NumPy does not export
        return to_torch(x.view(np.int16)).view(torch.bfloat16)
    # CuPy orders the stream of the current device, whichever holds the array.
    with x.device if library_of(x) == "cupy" else contextlib.nullcontext():
        try:
            return torch.from_dlpack(_Checked(x, _check_strides))
        except BufferError as error:
            raise ValueError(
                f"x cannot be shared ({error}); copy it to a plain dtype with x.astype"
            ) from error


def _has_only_cuda_interface(array: Any) -> bool:
    return not hasattr(array, "__dlpack_device__") and hasattr(array, cuda_interface.PROTOCOL)


def _device(name: str, array: Any) -> str:
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(
            f"{name} must be an array with DLPack or the CUDA Array Interface, not {type(array).__name__}"
        )
    kind, index = array.__dlpack_device__()
    if kind not in _HOST + _CUDA:
        raise ValueError(
            f"{name} is on a device of DLPack type {int(kind)}; move it to an NVIDIA GPU or the host"
        )
    return "cpu" if kind in _HOST else f"cuda:{index}"


def _export(array: Any) -> Any:
    try:
        return array.__dlpack__(max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__()


def _view(name: str, capsule: Any) -> np.ndarray:
    """`numpy.from_dlpack` refuses bfloat16, and makes whatever an older producer gives read-only."""
    layout = capsules.header(capsule).layout
    check_dtype(name, layout.dtype)
    return host_view(layout, capsules.address(capsule))


def _check_writable(header: capsules.Header) -> None:
    if header.read_only:
        raise read_only_out()


def _check_strides(header: capsules.Header) -> None:
    if any(stride < 0 for stride in header.layout.strides):  # PyTorch would abort the process
        raise ValueError(
            f"x has negative strides {header.layout.strides}, which a tensor cannot; pass x.copy()"
        )
