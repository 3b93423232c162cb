"""The NumPy implementation gives the same answers wherever its pieces are cut."""

import itertools
import math

import numpy as np
import pytest

import cupyops
from cupyops._ops.chunks import cuts, elementwise
from tests.oracles import EXAMPLES, assert_right, channels_last, example, normal, place


@pytest.fixture(params=[3, 50])
def tiny_pieces(request, monkeypatch):
    for name in ("chunks.CHUNK", "chunks._TERMS", "lrn.reference.CHUNK", "adder.reference._UNFOLDED"):
        monkeypatch.setattr(f"cupyops._ops.{name}", request.param)
    monkeypatch.setattr("cupyops._ops.chunks._STAGED", 2 * request.param)
    monkeypatch.setattr("cupyops._ops.chunks._FEW_TERMS", 0)


def check(function, *args, **kwargs):
    assert_right(function(*args, **kwargs), function, *args, **kwargs)


def check_adder(x_shape, weight_shape, **geometry):
    x, weight = normal(x_shape), normal(weight_shape, seed=1)
    name = f"adder_conv{weight.ndim - 2}d"
    g = normal(getattr(cupyops, name)(x, weight, **geometry).shape, seed=2)
    check(getattr(cupyops, name), x, weight, **geometry)
    for gradient in ("input", "weight"):
        check(getattr(cupyops, f"{name}_grad_{gradient}"), g, x, weight, **geometry)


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
    check_adder((2, 4, 7, 6), (6, 2, 3, 2), stride=(2, 3), padding=(3, 1), dilation=(2, 1), groups=2)


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_either_byte_order(name, dtype):
    swapped = place(lambda array: array.astype(array.dtype.newbyteorder()), example(name, dtype))
    check(getattr(cupyops, name), **swapped)


@pytest.mark.parametrize(
    ("x", "weight", "geometry"),
    [
        ((2, 2, 300), (3, 2, 295), {}),
        ((2, 2, 90), (2, 1, 40), {"stride": 7, "dilation": 2, "padding": 11, "groups": 2}),
        ((1, 2, 9, 8), (2, 2, 8, 7), {"padding": 1}),
        ((2, 1, 20, 9), (2, 1, 18, 2), {"stride": (2, 1), "dilation": (1, 3), "padding": (2, 4)}),
        ((2, 1, 9, 20), (2, 1, 2, 9), {"stride": (1, 3), "dilation": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("unfolded", [70, 2**19])
def test_adders_with_more_taps_than_outputs(monkeypatch, x, weight, geometry, unfolded):
    monkeypatch.setattr("cupyops._ops.adder.reference._UNFOLDED", unfolded)
    check_adder(x, weight, **geometry)


@pytest.mark.parametrize("worth_skipping", [0, 2**15])
def test_adder_taps_that_straddle_the_image(monkeypatch, worth_skipping):
    monkeypatch.setattr("cupyops._ops.adder.reference._WORTH_SKIPPING", worth_skipping)
    for pixels, stride, dilation, padding in itertools.product((1, 3), (1, 2, 11), (1, 4, 9), (13, 16, 40)):
        check_adder((2, 1, pixels), (2, 1, 3), stride=stride, dilation=dilation, padding=padding)


@pytest.mark.parametrize("long_axis", range(4))
@pytest.mark.parametrize("extent", [700, 5000])
def test_distances_with_any_axis_longest(monkeypatch, long_axis, extent):
    monkeypatch.setattr("cupyops._ops.chunks._STAGED", 2**15)
    batch, p, r, features = (extent if axis == long_axis else 2 + axis % 2 for axis in range(4))
    a, b = normal((batch, p, features)), normal((batch, r, features), seed=1)
    buffer = np.getbufsize()
    check(cupyops.l1_cdist, a, b)
    check(cupyops.l1_cdist_grad, normal((batch, p, r), seed=2), a, b)
    assert np.getbufsize() == buffer


@pytest.mark.parametrize("shape", [(1, 10**6), (1, 1, 10**6)], ids=str)
def test_a_long_sum_of_equal_terms_does_not_drift(shape):
    distance = cupyops.l1_cdist(np.full(shape, 0.1), np.zeros(shape))
    assert abs(distance.item() / 1e5 - 1) < 1e-13


@pytest.mark.parametrize("features", [1, 7, 47, 48, 301, 4097, 9000])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_distance_does_not_depend_on_the_other_rows(features, dtype):
    a, b = normal((5, features), dtype), normal((211, features), dtype, seed=1)
    distances = cupyops.l1_cdist(a, b)
    assert_right(distances, cupyops.l1_cdist, a, b)
    for i, j in itertools.product(np.s_[:, 2:3], np.s_[:, 7:8, 100:103]):
        np.testing.assert_array_equal(cupyops.l1_cdist(a[i], np.asfortranarray(b[j])), distances[i, j])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_subnormal_halves_round_as_a_cast_does(dtype):
    ties = np.arange(-2100, 2100, dtype=dtype) * 2.0**-25
    others = np.array([-0.0, -1e-30, 0.3, np.inf, np.nan], dtype)
    values = np.concatenate([ties, np.nextafter(ties, 1), np.nextafter(ties, -1), others])
    out = np.empty_like(values, np.float16)
    for result, piece in elementwise(dtype, [out], [values]):
        result[...] = piece
    assert out.tobytes() == values.astype(np.float16).tobytes()
