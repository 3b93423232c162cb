"""Runs real plans and kernels on NumPy arrays: g++ compiles cuda/, and fibers stand in for threads."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from cupyops._bridges.numpy import describe
from cupyops._kernels.planning import Hazards, make_plan
from cupyops._plan.gpu import WARP, Gpu
from cupyops._plan.launches import NULL
from cupyops._runtime.source import source

H100 = Gpu(90, 132, 227 * 1024, 228 * 1024)
T4 = Gpu(75, 40, 64 * 1024, 64 * 1024)
GPU = H100._replace(multiprocessors=2)  # so that small arrays meet the plans of large ones

HERE = Path(__file__).parent
BUILT = HERE.parents[1] / ".pytest_cache" / "emulator"
CHECKS = (
    "-fsanitize=kernel-address,alignment",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-globals=0",
    "--param=asan-stack=0",
)


def build(code, *options):
    key = hashlib.sha256(f"{code}{options}{(HERE / 'cuda.h').read_text()}".encode()).hexdigest()
    library = BUILT / f"{key}.so"
    if not library.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        command = [
            "g++",
            "-std=c++17",
            "-shared",
            "-fPIC",
            "-fno-strict-aliasing",
            "-w",
            f"-I{HERE}",
            *options,
        ]
        done = subprocess.run(
            [*command, "-xc++", "-", "-o", partial], input=code, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        partial.replace(library)
    return str(library)


@functools.cache
def scheduler():
    library = ctypes.CDLL(build((HERE / "scheduler.cpp").read_text(), "-O2"), ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    return library


def compile_kernel(code, name):
    scheduler()
    code = f"""#include "cuda.h"
        {code}
        extern "C" int parameter_bytes() {{ return emulator::size_of({name}); }}
        extern "C" void entry(void** arguments) {{ emulator::call({name}, arguments); }}"""
    return ctypes.CDLL(build(code, "-Og", "-fno-gnu-unique", *CHECKS))


@functools.cache
def load(kernel):
    return compile_kernel(source(kernel, 0), kernel.name)


def run(library, launch, inputs, outputs, views=()):
    """Launch on buffers that are numbered through `inputs`, which are read-only, `outputs` and `views`."""
    assert library.parameter_bytes() == len(launch.parameters)
    assert launch.blocks > 0 and launch.threads % WARP == 0 and launch.shared <= GPU.shared_per_block
    parameters = np.frombuffer(launch.parameters, np.uint64).copy()
    buffers = [*inputs, *outputs]
    places = [*((index, 0) for index in range(len(buffers))), *views, (NULL, 0)]
    indices, offsets = zip(*(places[index] for index in launch.buffers), strict=True)
    used = [None if index == NULL else buffers[index] for index in indices]
    addresses = [0 if a is None else a.ctypes.data + offset for a, offset in zip(used, offsets, strict=True)]
    values = np.array([parameters.ctypes.data, *addresses], np.uint64)
    ranges = [(*byte_bounds(array), False) for array in (parameters, values)]
    for index, array in zip(indices, used, strict=True):
        if array is not None and array.size:
            ranges.append((*byte_bounds(array), index >= len(inputs)))
    allowed = np.array([*ranges, (0, 0, 0)], np.uint64)
    fault = scheduler().launch(
        library.entry, launch.blocks, launch.threads, launch.shared, values.ctypes, allowed.ctypes
    )
    assert not fault, f"{launch.kernel.name}: {fault.decode()}"


def compute(operator, results, arrays, settings):
    """Stands in for the NumPy implementation."""
    operands, layouts = [describe(array) for array in arrays], [describe(result) for result in results]
    pointers = [array.ctypes.data if isinstance(array, np.ndarray) else 0 for array in (*arrays, results[0])]
    overlaps = Hazards(operator, operands, layouts[0]).found(pointers)
    plan = make_plan(operator, operands, settings, layouts, GPU, overlaps)
    sizes = np.diff([*plan.temporaries, plan.workspace])
    temporaries = [np.full(size, 0xFF, np.uint8) for size in sizes]  # NaN until written
    for launch in plan.launches:
        run(load(launch.kernel), launch, arrays, [*results, *temporaries], plan.views)
