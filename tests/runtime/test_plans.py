"""What plans promise at sizes that no test could run: few variants, bounded workspace, and quick refusals."""

import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import cupyops
from cupyops._plan.structs import divisors
from tests.emulator import H100, T4
from tests.oracles import FLOATS, accumulator
from tests.runtime.planning import array, launches, layer_launches, layer_plans, plans


@pytest.mark.parametrize("wide", [False, True])
def test_divisors_divide(wide):
    bits, draw = 64 if wide else 32, random.Random(0)
    largest = 2 ** (bits - 1) - 1
    for value in (1, 2, 3, 7, 2**16, 2**30 + 1, largest, *(draw.randint(1, largest) for _ in range(50))):
        _, (_, multiplier, shift) = divisors(value, wide=wide)
        assert multiplier < 2**bits
        for n in (0, value - 1, value, largest, largest // value * value - 1):
            assert ((n * multiplier >> bits) + n) % 2**bits >> shift == n // value


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("function", "arrays"),
    [(cupyops.lrn, 1), (cupyops.lrn_grad, 2), (cupyops.logsigmoid, 1), (cupyops.smooth_l1_loss_and_grad, 2)],
)
def test_a_new_batch_size_compiles_nothing(function, arrays, last):
    kernels = {
        tuple(launch.kernel for launch in launches(function, *[array(batch, 96, 55, 55, last=last)] * arrays))
        for batch in (1, 2, 7, 128, 1000)
    }
    assert len(kernels) == 1


@pytest.mark.parametrize(
    ("channels", "layer"),
    [
        (16, {"filters": 16}),
        (64, {"filters": 64}),
        (64, {"filters": 128, "stride": 2}),
        (256, {"filters": 64, "kernel": 1}),
        (256, {"filters": 512, "kernel": 1, "stride": 2}),
        (3, {"filters": 64, "kernel": 7, "stride": 2}),
        (96, {"filters": 96, "groups": 96}),
    ],
    ids=str,
)
def test_a_layer_compiles_at_most_10_variants_of_each_kernel(channels, layer):
    draw, kernels = random.Random(0), set()
    for _ in range(200):
        shape = draw.randint(1, 256), channels, draw.randint(4, 128), draw.randint(4, 128)
        for direction, plan in enumerate(layer_plans(shape, **layer)):
            kernels |= {(direction, launch.kernel) for launch in plan.launches}
    variants = Counter((direction, kernel.name.split("<")[0]) for direction, kernel in kernels)
    assert max(variants.values()) <= 10, variants


@pytest.mark.parametrize("gpu", [H100, T4], ids=["H100", "T4"])
def test_random_layers_fit_in_shared_memory_and_workspace(gpu):
    draw = random.Random(1)
    for _ in range(300):
        side, channels, filters = (draw.choice([1, 3, 7, 16, 56, 100, 512]) for _ in range(3))
        shape, kernel, stride = (
            (draw.choice([1, 32]), channels, side, side),
            draw.choice([1, 3, 7, 11]),
            draw.randint(1, 4),
        )
        dtype = draw.choice(FLOATS)
        forward, grad_input, grad_weight = layer_plans(shape, filters, kernel, stride, dtype=dtype, gpu=gpu)
        for plan in (forward, grad_input, grad_weight):
            assert all(launch.shared <= gpu.shared_per_block for launch in plan.launches)
        assert max(forward.workspace, grad_input.workspace) <= 32 * 2**20
        # eta needs the whole gradient first, and a sum of squares for each block.
        unscaled = filters * channels * kernel**2 * np.dtype(accumulator(dtype)).itemsize
        assert grad_weight.workspace <= max(32 * 2**20, unscaled + 2**14)


@pytest.mark.parametrize("rows", [2048, 20480, 204800])
def test_distances_need_at_most_32_mb_of_workspace(rows):
    a, b = array(rows, 256), array(4096, 256)
    for plan in (*plans(cupyops.l1_cdist, a, b), *plans(cupyops.l1_cdist_grad, array(rows, 4096), a, b)):
        assert plan.workspace <= 32 * 2**20


@pytest.mark.parametrize("dtype", FLOATS)
def test_random_lrn_needs_no_workspace_and_fits_an_sm_75(dtype):
    draw = random.Random(2)
    for _ in range(100):
        x = array(*(draw.choice([1, 3, 13, 96, 255, 2048]) for _ in range(3)), dtype=dtype)
        (plan,) = plans(cupyops.lrn_grad, x, x, draw.choice([1, 5, 15, 101]), gpu=T4)
        assert plan.workspace == 0
        assert plan.launches[0].shared <= T4.shared_per_block


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (cupyops.lrn, [array(1, 2**31)]),
        (cupyops.logsigmoid, [array(2**50)]),
        (cupyops.adder_conv1d, [array(1, 1, 2**31), array(1, 1, 3)]),
        (cupyops.adder_conv1d, [array(1, 2**31, 1), array(1, 2**31, 1)]),
        (cupyops.adder_conv1d, [array(1, 1, 3), array(1, 1, 3), None, 1, 2**30]),
        (cupyops.adder_conv1d, [array(2**25, 1, 2**25), array(1, 1, 3)]),
        (cupyops.adder_conv1d_grad_weight, [1.0, array(2**25, 1, 2**25), array(1, 1, 3)]),
        (cupyops.l1_cdist, [array(2**31, 1), array(1, 1)]),
        (cupyops.l1_cdist, [array(1, 2**31), array(1, 2**31)]),
        (cupyops.l1_cdist_grad, [1.0, array(1, 1), array(2**31, 1)]),
    ],
)
def test_sizes_past_the_limits_are_refused_in_little_memory(function, arguments):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"2\*\*31|too large|at most"):
            plans(function, *arguments)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_offsets_are_wide_only_for_huge_arrays():
    for batch, wide in ((32, False), (2**14, True)):
        kernels = [launch.kernel for launch in layer_launches((batch, 64, 56, 56), 64)]
        assert {kernel.wide for kernel in kernels if "tiled" in kernel.file} == {wide}
