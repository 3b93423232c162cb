"""What is particular to the weight gradient: eta, and float32's digits and range on tensor cores."""

import numpy as np
import pytest

from cupyops import adder_conv2d, adder_conv2d_grad_weight
from tests import oracles
from tests.oracles import check, normal


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float32", 0), ("float32", 1e-16), ("float32", 1e12), ("float16", 1e4)],
    ids=["zero", "below_the_floor", "large", "beyond_float16"],
)
def test_eta(backend, dtype, scale):
    arguments = oracles.example("adder_conv2d_grad_weight", dtype)
    arguments["grad_output"] *= scale
    check(backend, adder_conv2d_grad_weight, **arguments)


def test_eta_rescales_all_groups_together(backend):
    x, w, g = normal((2, 6, 5, 8)), normal((15, 2, 3, 3), seed=1), normal((2, 15, 5, 8), seed=2)
    g[:, :5] *= 100
    check(backend, adder_conv2d_grad_weight, g, x, w, padding=1, groups=3, eta=0.1)


def test_eta_leaves_the_output_alone(backend):
    check(backend, adder_conv2d, **oracles.example("adder_conv2d"), eta=0.2)


@pytest.mark.parametrize(("g_scale", "x_scale"), [(1, 1), (2.0**-70, 2.0**60), (2.0**60, 2.0**-70)])
def test_weight_gradient_keeps_all_of_float32(backend, g_scale, x_scale):
    value = 1 + 2.0**-12 + 2.0**-15  # narrower formats round this the same way in every term
    x = np.full((1, 32, 8, 16), value * x_scale, np.float32)
    g = np.full((1, 32, 8, 16), value * g_scale, np.float32)
    check(backend, adder_conv2d_grad_weight, g, x, np.zeros((32, 32, 3, 3), np.float32), padding=1)


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_weight_gradient_with_the_batch_innermost(backend, dtype):
    x = np.asfortranarray(normal((3, 4, 5, 6), dtype, scale=9))
    g, weight = np.asfortranarray(normal((3, 2, 3, 4), seed=1)), normal((2, 4, 3, 3), seed=2)
    check(backend, adder_conv2d_grad_weight, g, x, weight)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("operand", ["grad_output", "x", "weight"])
def test_weight_gradient_of_the_largest_floats(backend, operand, sign):
    shapes = {"grad_output": (2, 20, 5, 8), "x": (2, 12, 5, 8), "weight": (20, 12, 3, 3)}
    arrays = {name: normal(shape, seed=len(name), scale=1e-3) for name, shape in shapes.items()}
    # The largest, and the least that rounds to infinity in TF32.
    arrays[operand][1, 2:4, 1, 1] = sign * np.uint32([0x7F7FFFFF, 0x7F7FF000]).view(np.float32)
    assert np.isfinite(check(backend, adder_conv2d_grad_weight, **arrays, padding=1)).all()
