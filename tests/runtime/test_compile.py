"""NVRTC compiles the kernels of real workloads for each supported generation, and on an H100 none spills."""

import itertools
import re

import pytest

import cupyops
from cupyops._plan.launches import Kernel
from cupyops._runtime import source
from tests.emulator import H100, T4
from tests.oracles import FLOATS
from tests.runtime.planning import array, launches, layer_launches

GPUS = [
    T4,
    H100._replace(
        architecture=80,
        multiprocessors=108,
        shared_per_block=163 * 1024,
        shared_per_multiprocessor=164 * 1024,
    ),
    H100,
    H100._replace(
        architecture=120,
        multiprocessors=170,
        shared_per_block=99 * 1024,
        shared_per_multiprocessor=100 * 1024,
    ),
]
LAYERS = [
    {"shape": (256, 16, 32, 32), "filters": 16},
    {"shape": (32, 256, 14, 14), "filters": 256},
    {"shape": (32, 128, 28, 28), "filters": 256, "stride": 2},
    {"shape": (64, 240, 28, 28), "filters": 240, "kernel": 5, "groups": 240},
]
MORE_LAYERS = [
    {"shape": (32, 64, 56, 56), "filters": 64},
    {"shape": (32, 256, 56, 56), "filters": 64, "kernel": 1},
    {"shape": (32, 256, 14, 14), "filters": 512, "kernel": 1, "stride": 2},
    {"shape": (256, 16, 32, 32), "filters": 32, "stride": 2},
    {"shape": (16, 3, 224, 224), "filters": 64},
    {"shape": (32, 3, 224, 224), "filters": 64, "kernel": 7, "stride": 2},
    {"shape": (32, 64, 56, 56), "filters": 64, "last": True},
]


def pointwise(gpu, dtype):
    x, huge = array(32, 64, 55, 55, dtype=dtype), array(2**31, 2, dtype=dtype)
    yield from launches(cupyops.logsigmoid, x, gpu=gpu)
    yield from launches(cupyops.logsigmoid_grad, huge, huge, gpu=gpu)
    yield from launches(cupyops.smooth_l1_loss_and_grad, x, x, weight=array(64, 1, 1, dtype=dtype), gpu=gpu)


def lrn(gpu, dtype):
    layouts = [(55, False), (13, False), (55, True)] if gpu == H100 else [(55, False), (55, True)]
    for side, last in layouts:
        x = array(128, 96, side, side, dtype=dtype, last=last)
        for size in (5, 11, 31) if gpu == H100 else (31 if last else 11, 5):
            yield from launches(cupyops.lrn, x, size, gpu=gpu)
            yield from launches(cupyops.lrn_grad, x, x, size, gpu=gpu)
    x = array(32, 2048, 28, 28, dtype=dtype)
    yield from launches(cupyops.lrn, x, 2560, gpu=gpu)
    yield from launches(cupyops.lrn_grad, x, x, 2560, gpu=gpu)


def adder(gpu, dtype):
    for layer in LAYERS + MORE_LAYERS if gpu == H100 else LAYERS:
        yield from layer_launches(**layer, dtype=dtype, gpu=gpu)
    a = array(8192, 256, dtype=dtype)
    yield from launches(cupyops.l1_cdist, a, a, gpu=gpu)
    yield from launches(cupyops.l1_cdist_grad, array(8192, 8192), a, a, gpu=gpu)


def fewer_bits(gpu, dtype):
    layers = LAYERS if gpu == H100 and dtype == "float32" else LAYERS[1:2]
    for layer, bits in itertools.product(layers, (8, 16)):
        planned = layer_launches(**layer, dtype=dtype, last=True, bits=bits, gpu=gpu)
        yield from (launch for launch in planned if "packed" in launch.kernel.file)


def search(gpu, dtype):
    dtype = {"float16": "uint8", "bfloat16": "int8"}.get(dtype, dtype)  # which have arithmetic of their own
    data = array(10**6, 128, dtype=dtype)
    for count, k in ((1000, 10), (1, 10), (100, 10**5)):
        yield from launches(cupyops.l1_knn, array(count, 128, dtype=dtype), data, k, gpu=gpu)
    yield from launches(cupyops.l1_cdist, array(1000, 128, dtype=dtype), data, gpu=gpu)


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("family", [pointwise, lrn, adder, fewer_bits, search])
def test_kernels_compile_and_fit(family, dtype, gpu):
    pytest.importorskip("cupy")
    from tests.runtime.nvrtc import compile_kernel

    planned = {launch.kernel: launch for launch in family(gpu, dtype)}
    assert all(launch.shared <= gpu.shared_per_block for launch in planned.values())
    if gpu not in (H100, T4) and dtype != "float32":
        planned = dict(list(planned.items())[::4])  # the code differs from the H100's in a few instructions
    spilling = []
    for kernel in planned:
        cubin, log = compile_kernel(kernel, gpu.architecture)
        assert cubin.startswith(b"\x7fELF")
        if int(re.search(r"(\d+) bytes spill stores", log)[1]):
            spilling.append(kernel.name)
    if gpu == H100:
        assert spilling == []


def test_an_edited_header_changes_the_text_that_is_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "CUDA", tmp_path)
    (tmp_path / "kernel.cu").write_text('#include "a.cuh"\n#include "b.cuh"\n')
    (tmp_path / "a.cuh").write_text('#pragma once\n#include "b.cuh"\n')
    for body in ("int before;", "int after;"):
        (tmp_path / "b.cuh").write_text(f"#pragma once\n{body}\n")
        text = source.source(Kernel("kernel.cu", "kernel"), 90)
        assert text.count(body) == 1
        assert "#include" not in text
