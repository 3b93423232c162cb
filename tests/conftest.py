"""One body of operator tests runs on three backends: NumPy, the kernels on the CPU emulator, and the GPU."""

import functools
import importlib.util
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from numpy.lib.array_utils import byte_bounds

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU with CuPy and PyTorch

settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=500
)  # --hypothesis-profile long
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--no-pool", action="store_true", help="allocate exactly, so that sanitizers see overruns"
    )
    parser.addoption("--as-sm75", action="store_true", help="give the GPU the kernels and plans of an sm_75")


def pytest_configure(config):
    if config.getoption("--no-pool"):
        importlib.import_module("cupy").cuda.set_allocator(None)
    if config.getoption("--as-sm75"):
        from cupyops._runtime import compiler
        from tests.emulator import T4

        compiler.describe_gpu = lambda device: T4


@functools.cache
def has_gpu():
    return importlib.util.find_spec("cupy") is not None and importlib.import_module("cupy").is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


class Host:
    def __init__(self, name):
        self.name = name

    def empty(self, size):
        buffer = np.empty(size + 16, np.uint8)
        return buffer[-buffer.ctypes.data % 16 :][:size]

    def put(self, array):
        """A copy with the same strides, as far from a 16-byte boundary."""
        if array.size == 0:
            return self.upload(np.empty_like(array))
        low, high = byte_bounds(array)
        memory = Host.empty(self, low % 16 + high - low)
        offset = low % 16 + array.ctypes.data - low
        memory[:] = 0xFF  # NaN in the gaps
        np.ndarray(array.shape, array.dtype, memory, offset, array.strides)[...] = array
        return self.view(self.upload(memory), array, offset)

    def upload(self, array):
        return array

    def view(self, memory, array, offset):
        return np.ndarray(array.shape, array.dtype, memory, offset, array.strides)

    def get(self, array):
        assert type(array) is np.ndarray
        return array


class Device(Host):
    def __init__(self):
        super().__init__("gpu")
        self.cupy = importlib.import_module("cupy")

    def upload(self, array):
        return self.cupy.asarray(array)

    def view(self, memory, array, offset):
        return self.cupy.ndarray(array.shape, array.dtype, memory.data + offset, array.strides)

    def get(self, array):
        """A copy in the same memory order."""
        assert type(array) is self.cupy.ndarray
        order = np.argsort([-abs(stride) for stride in array.strides], kind="stable").tolist()
        return array.transpose(order).get().transpose(np.argsort(order).tolist())


@pytest.fixture(params=["numpy", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    if request.param == "emulator":
        from tests import emulator

        monkeypatch.setattr("cupyops._bridges.numpy.compute", emulator.compute)
    return Device() if request.param == "gpu" else Host(request.param)
