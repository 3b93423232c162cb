"""The emulator catches what it is there to catch, and runs the forms that small arrays never reach."""

import numpy as np
import pytest

import cupyops
from cupyops._plan.launches import Kernel, Launch
from cupyops._runtime.source import source
from tests import emulator
from tests.oracles import EXAMPLES, check, example, normal


def run(body):
    """64 threads on 64 floats."""
    code = f"""{source(Kernel("common/reduce.cuh", ""), 0)}
        __global__ void kernel(const int64, float* out, const float* x) {{
            float* shared = shared_memory<float>();
            const int i = threadIdx.x;
            {body}
        }}"""
    x, out = np.arange(64, dtype=np.float32), np.zeros(64, np.float32)
    launch = Launch(Kernel("", "kernel"), 1, 64, 256, bytes(8), (1, 0))
    emulator.run(emulator.compile_kernel(code, "kernel"), launch, [x], [out])
    return out


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("out[i] = x[i + 1];", "read 4 bytes out of bounds"),
        ("out[i - 1] = 0;", "wrote 4 bytes out of bounds"),
        ("const_cast<float*>(x)[i] = 0;", "wrote 4 bytes out of bounds"),
        ("shared[i + 1] = 0;", "wrote 4 bytes out of bounds"),
        ("out[i] = Pack<float, 4>::load(x + 1)[0];", "misaligned"),
        ("if (i % 2) out[i] = warp_sum(x[i]);", "part of a warp"),
    ],
)
def test_bad_accesses_are_reported(body, fault):
    with pytest.raises(AssertionError, match=fault):
        run(body)


def test_a_missing_barrier_or_wait_reads_nan():
    exchange = "copy_async<1>(shared + i, x + i, true); {}; out[i] = shared[63 - i];"
    assert run(exchange.format("finish_copies()")).tolist() == list(range(63, -1, -1))
    assert np.isnan(run(exchange.format("__syncthreads()"))).all()
    assert np.isnan(run(exchange.format("emulator::finish_copies()"))).any()


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
@pytest.mark.parametrize("name", EXAMPLES)
def test_64_bit_offsets(backend, monkeypatch, name):
    for module in ("pointwise", "lrn.problem", "l1.problem"):
        monkeypatch.setattr(f"cupyops._kernels.{module}.NARROW_OFFSET", 0)
    arguments = example(name)
    if "x" in arguments:
        arguments["x"] = arguments["x"][::-1]
    check(backend, getattr(cupyops, name), **arguments)


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
@pytest.mark.parametrize("gpu", [emulator.T4, emulator.H100], ids=["T4", "H100"])
def test_plans_of_real_gpus(backend, monkeypatch, gpu):
    monkeypatch.setattr(emulator, "GPU", gpu)
    g, x, weight = normal((3, 40, 9, 12)), normal((3, 24, 9, 12), seed=1), normal((40, 24, 3, 3), seed=2)
    check(backend, cupyops.adder_conv2d, x, weight, padding=1)
    check(backend, cupyops.adder_conv2d_grad_input, g, x, weight, padding=1)
    check(backend, cupyops.adder_conv2d_grad_weight, g, x, weight, padding=1, eta=0.2)
