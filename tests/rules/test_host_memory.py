"""How much memory the NumPy implementations take."""

import numpy as np
import pytest

import cupyops
from tests.oracles import (
    assert_close,
    example,
    normal,
    place,
)
from tests.rules.common import MEMORY_BOUND, functions, peak_bytes


@functions(MEMORY_BOUND)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_numpy_path_stays_within_4x_its_input(function, dtype):
    x = np.ones((1, 64, 256, 256), dtype)
    arguments = place(lambda array: x if array.ndim else array, example(function.__name__, dtype))
    assert peak_bytes(function, **arguments) <= 4 * x.nbytes


@functions(["lrn", "lrn_grad"])
@pytest.mark.parametrize(
    ("shape", "size"), [((1, 2**22), 5), ((2**21, 2), 5), ((2**10, 2**12), 1001)], ids=str
)
def test_numpy_lrn_stays_within_4x_at_any_shape(function, shape, size):
    x = np.ones(shape, np.float16)
    assert peak_bytes(function, **place(lambda _: x, example(function.__name__)), size=size) <= 4 * x.nbytes


def test_numpy_adder_never_stores_the_padding():
    x, weight, far = np.ones((1, 1, 1, 1)), np.zeros((1, 1, 1, 1)), 2**31 - 1
    y = cupyops.adder_conv2d(x, weight, stride=far, padding=far)
    assert_close(y, [[[[0, 0, 0], [0, -1, 0], [0, 0, 0]]]])


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("l1_cdist", [(6, 10**6), (7, 10**6)]),
        ("adder_conv1d", [(1, 1, 22_000), (1, 1, 2000)]),
        ("adder_conv2d", [(1, 64, 34, 34), (64, 64, 3, 3)]),
        ("adder_conv2d_grad_input", [(1, 64, 32, 32), (1, 64, 34, 34), (64, 64, 3, 3)]),
        ("adder_conv2d_grad_weight", [(1, 64, 32, 32), (1, 64, 34, 34), (64, 64, 3, 3)]),
        ("l1_cdist", [(400, 256), (400, 256)]),
        ("l1_cdist_grad", [(400, 400), (400, 256), (400, 256)]),
    ],
    ids=str,
)
def test_numpy_path_never_holds_all_differences(name, shapes):
    """They would take 150 MB."""
    assert peak_bytes(getattr(cupyops, name), *map(normal, shapes)) <= 32 * 2**20
