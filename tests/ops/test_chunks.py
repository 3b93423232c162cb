"""The NumPy implementation gives the same answers wherever its pieces are cut."""

import itertools
import math

import numpy as np
import pytest

import cupyops
from cupyops._ops.chunks import cuts
from tests.oracles import EXAMPLES, assert_right, channels_last, example, normal, place


@pytest.fixture(params=[3, 50])
def tiny_pieces(request, monkeypatch):
    for name in ("chunks.CHUNK", "chunks._TERMS", "lrn.reference.CHUNK", "adder.reference._UNFOLDED"):
        monkeypatch.setattr(f"cupyops._ops.{name}", request.param)


def check(function, *args, **kwargs):
    assert_right(function(*args, **kwargs), function, *args, **kwargs)


@pytest.mark.parametrize("shape", [(), (0, 3), (1000,), (7, 1, 13, 5)], ids=str)
@pytest.mark.parametrize("size", [1, 10, 10_000])
def test_cuts_cover_each_element_once(shape, size):
    visits = np.zeros(shape, int)
    for block in itertools.product(*cuts(shape, range(len(shape)), size)):
        assert math.prod(part.stop - part.start for part in block) <= size
        visits[block] += 1
    assert (visits == 1).all()


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_function(tiny_pieces, name):
    check(getattr(cupyops, name), **example(name))


@pytest.mark.parametrize("size", [2, 5, 12, 200])
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
def test_lrn_windows_cross_the_cuts(tiny_pieces, size, layout):
    x, g = layout(normal((2, 70, 3))), normal((2, 70, 3), seed=1)
    check(cupyops.lrn, x, size, 2.0)
    check(cupyops.lrn_grad, g, x, size, 2.0)


def test_adder_taps_cross_the_cuts(tiny_pieces):
    x, weight = normal((2, 4, 7, 6)), normal((6, 2, 3, 2), seed=1)
    geometry = {"stride": (2, 3), "padding": (3, 1), "dilation": (2, 1), "groups": 2}
    g = normal(cupyops.adder_conv2d(x, weight, **geometry).shape, seed=2)
    check(cupyops.adder_conv2d, x, weight, **geometry)
    check(cupyops.adder_conv2d_grad_input, g, x, weight, **geometry)
    check(cupyops.adder_conv2d_grad_weight, g, x, weight, **geometry)


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_either_byte_order(name, dtype):
    swapped = place(lambda array: array.astype(array.dtype.newbyteorder()), example(name, dtype))
    check(getattr(cupyops, name), **swapped)
