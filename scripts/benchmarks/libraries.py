"""What timing needs from each array library. A library is imported when it is first asked for."""

import functools
import importlib.util
import os
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

Thunk = Callable[[], Any]


class Unrecoverable(Exception):
    """The library is left in a state that only a new process escapes."""


def installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


class Library:
    """NumPy's behaviour, which is also the default."""

    has_graphs = False

    def adopt(self, array: Any) -> Any:
        """One of `argument_sets`' arrays as this library's, without a copy."""
        return array

    def jit(self, function: Callable[..., Any], autotune: bool) -> Any:
        return function

    def own_stream(self) -> AbstractContextManager[Any]:
        """Leave the default stream, which cannot be captured."""
        return nullcontext()

    def run(self, call: Thunk) -> None:
        """Call, and wait for the device."""
        call()

    def peak_memory(self, call: Thunk) -> int | None:
        """The most bytes that the call holds at once, its result included."""
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def capture(self, call: Thunk) -> AbstractContextManager[Thunk]:
        """Record the call in a CUDA graph, and give the function that replays it."""
        raise NotImplementedError


class CuPy(Library):
    has_graphs = True

    def __init__(self) -> None:
        import cupy

        self.cuda = cupy.cuda
        self.stream = cupy.cuda.Stream(non_blocking=True)

    def own_stream(self) -> Any:
        self.cuda.runtime.deviceSynchronize()
        return self.stream

    def run(self, call: Thunk) -> None:
        call()
        self.cuda.runtime.deviceSynchronize()

    @contextmanager
    def _private_pool(self) -> Iterator[Any]:
        pool = self.cuda.MemoryPool()
        try:
            yield pool
        finally:
            pool.free_all_blocks()

    def peak_memory(self, call: Thunk) -> int:
        with self._private_pool() as pool, self.cuda.using_allocator(pool.malloc):
            self.run(call)
            return int(pool.total_bytes())

    @contextmanager
    def capture(self, call: Thunk) -> Iterator[Thunk]:
        # The shared pool would hand the graph's buffers to others between replays.
        with self._private_pool() as pool:
            with self.cuda.using_allocator(pool.malloc):
                self.stream.begin_capture()
                try:
                    call()
                finally:
                    graph = self.stream.end_capture()
            yield graph.launch


class Torch(Library):
    has_graphs = True

    def __init__(self) -> None:
        import torch

        self.cuda = torch.cuda
        self.stream = torch.cuda.Stream()

    def adopt(self, array: Any) -> Any:
        import cupyops

        return cupyops.to_torch(array)

    def own_stream(self) -> AbstractContextManager[Any]:
        self.cuda.synchronize()
        return self.cuda.stream(self.stream)

    def run(self, call: Thunk) -> None:
        call()
        self.cuda.synchronize()

    def peak_memory(self, call: Thunk) -> int:
        self.cuda.reset_peak_memory_stats()
        before = self.cuda.memory_allocated()
        self.run(call)
        return self.cuda.max_memory_allocated() - before

    @contextmanager
    def capture(self, call: Thunk) -> Iterator[Thunk]:
        graph = self.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            call()
        finally:
            try:
                graph.capture_end()
            except RuntimeError as error:  # its allocator and generator still believe in the capture
                raise Unrecoverable(f"the capture failed: {error}") from error
        yield graph.replay


class Jax(Library):
    def __init__(self) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the others need memory too
        import jax

        self.jax = jax

    def adopt(self, array: Any) -> Any:
        return self.jax.numpy.from_dlpack(array)

    def jit(self, function: Callable[..., Any], autotune: bool) -> Any:
        options = None if autotune else {"xla_gpu_experimental_enable_fusion_autotuner": False}
        return self.jax.jit(function, compiler_options=options)

    def run(self, call: Thunk) -> None:
        self.jax.block_until_ready(call())

    def peak_memory(self, call: Thunk) -> None:
        return None


@functools.cache
def load(name: str) -> Library:
    return {"numpy": Library, "cupy": CuPy, "torch": Torch, "jax": Jax}[name]()


def release_memory() -> None:
    """Empty the allocators' caches, which cannot borrow from each other. Raises if a kernel has faulted."""
    if (cupy := sys.modules.get("cupy")) and cupy.is_available():
        cupy.cuda.runtime.deviceSynchronize()
        cupy.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
