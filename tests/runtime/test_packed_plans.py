"""What the plans of `bits` promise at sizes that no test could run."""

import random

import pytest

import cupyops
from tests.emulator import H100, T4
from tests.runtime.planning import array, launches, layer_launches, layer_plans


def files(planned):
    return [launch.kernel.file.removeprefix("l1/") for launch in planned]


@pytest.mark.parametrize("gpu", [H100, T4], ids=["H100", "T4"])
@pytest.mark.parametrize("bits", [8, 16])
def test_the_workspace_is_at_most_the_arrays_or_32_mb(gpu, bits):
    draw = random.Random(bits)
    for _ in range(150):
        side, channels, filters = (draw.choice([1, 3, 7, 16, 56, 100, 512]) for _ in range(3))
        batch, kernel, stride = draw.choice([1, 32]), draw.choice([1, 3, 7]), draw.randint(1, 4)
        shape, last = (batch, channels, side, side), draw.random() < 0.5
        outputs = batch * filters * (-(-side // stride)) ** 2
        arrays = 4 * (batch * channels * side**2 + filters * channels * kernel**2 + outputs)
        for plan in layer_plans(shape, filters, kernel, stride, gpu=gpu, bits=bits, last=last):
            assert all(launch.shared <= gpu.shared_per_block for launch in plan.launches)
            assert plan.workspace <= max(32 * 2**20, arrays + 2**16), (shape, filters, kernel, stride)


def test_a_wide_layer_packs_and_a_depthwise_one_does_not():
    assert files(layer_launches((32, 64, 56, 56), 64, bits=16, last=True)).count("packed/sum.cu") == 2
    depthwise = [layer_launches((32, 64, 56, 56), 64, groups=64, bits=bits) for bits in (None, 16)]
    assert depthwise[0] == depthwise[1]


def test_a_fixed_range_takes_no_survey():
    x, weight, scale = array(32, 64, 56, 56), array(64, 64, 3, 3), array(64)
    fixed, found = (
        files(launches(cupyops.adder_conv2d_fused, x, weight, scale, scale, bits=8, x_range=x_range))
        for x_range in ((0, 4), None)
    )
    assert fixed == ["packed/pack.cu", "packed/sum.cu"]
    assert found == ["packed/survey.cu", *fixed]


def test_float64_ignores_16_bits():
    plans = [layer_launches((32, 64, 56, 56), 64, bits=bits, dtype="float64") for bits in (None, 16)]
    assert plans[0] == plans[1]
