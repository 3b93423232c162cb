"""The forward pass at 2 to 8 bits: the grid's formula on every element."""

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.ops.precision import check_grid, layer
from tests.oracles import assert_close, channels_last, normal, run


@pytest.fixture(params=[True, False], ids=["bytes", "floats"])
def either_kernel(request, backend, force):
    if backend.name == "numpy" and not request.param:
        pytest.skip("the host has one way")
    force(lambda choice: request.param)


def test_a_case_by_hand(backend):
    """The grid is 0, 2, 4, 6. x becomes 0, 2, 6 and the weight 0, 6, 4, having lost 3 + 3 + 0.5."""
    x, weight = np.array([[[0.0, 2.5, 7.0]]], "f"), np.array([[[-3.0, 9.0, 4.5]]], "f")
    y = run(backend, cupyops.adder_conv1d, x, weight, np.ones(1, "f"), bits=2, x_range=(1, 6))
    assert_close(y, [[[1 - (0 + 4 + 2) - 6.5]]])


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("bits", [2, 3, 5, 8])
@pytest.mark.parametrize("x_range", [None, (-1, 1), (0.5, 2.0), (-3.0, -1.0), (0, 0)], ids=str)
def test_bits_and_ranges(backend, bits, x_range):
    x, weight = normal((2, 20, 5, 6)) + 1, normal((7, 20, 3, 3), seed=1, scale=3)
    check_grid(backend, x, weight, normal(7, seed=2), bits=bits, x_range=x_range, padding=1)


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("scale", [0, 1e-20, -1, 1e20])
def test_any_size_of_x(backend, scale):
    _, x, weight = layer((2, 20, 5, 6), (7, 20, 3, 3))
    check_grid(backend, x * np.float32(scale), weight * np.float32(scale or 1), padding=1)


@pytest.mark.usefixtures("either_kernel")
def test_it_is_exact_where_x_is_0(backend):
    x, weight = np.zeros((2, 20, 5, 6), "f"), normal((7, 20, 3, 3), scale=30)
    x[1] = normal(x.shape[1:])
    y = check_grid(backend, x, weight, bits=3, padding=1)
    assert_close(y[:1], oracles.adder_conv2d(x[:1], weight, padding=1))


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize(
    ("x_type", "weight_type"), [("bfloat16", "float16"), ("float64", "float32"), ("uint8", "float32")]
)
def test_types(backend, x_type, weight_type):
    x, weight = (
        np.abs(normal((2, 8, 5, 6), scale=20)).astype(x_type),
        normal((4, 8, 3, 3), weight_type, scale=20),
    )
    y = check_grid(backend, channels_last(x), weight)
    assert y.dtype == ("float64" if x_type == "float64" else "float32")


@pytest.mark.usefixtures("either_kernel")
def test_the_range_is_that_of_a_view(backend):
    whole = normal((2, 20, 9, 6))
    whole[:, :, 1::2] = 1000
    check_grid(backend, whole[:, ::-1, ::2], normal((14, 20, 3, 3), seed=1)[::2], normal(14)[::2], padding=1)


@pytest.mark.parametrize(
    ("x", "weight", "geometry"),
    [
        ((2, 9, 6, 7), (9, 1, 3, 3), {"groups": 9, "padding": 1}),
        ((1, 2, 3, 3), (2, 2, 1, 1), {"padding": 40}),
        ((0, 4, 5, 5), (3, 4, 3, 3), {}),
        ((2, 0, 5, 5), (3, 0, 3, 3), {}),
        ((2, 3, 0, 5), (3, 3, 1, 1), {"padding": 1}),
    ],
    ids=str,
)
def test_layers_that_gain_nothing(backend, x, weight, geometry):
    check_grid(backend, normal(x), normal(weight, seed=1), normal(weight[0], seed=2), **geometry)


def test_a_long_sum_of_levels_is_exact(backend):
    """float32 would stop counting ones at 2**24."""
    x = np.ones((1, 2**17, 1), "f")
    x[:, : 2**16 + 2**10] = 255
    y = run(backend, cupyops.adder_conv1d, x, np.zeros_like(x), bits=8)
    assert y.item() == -x.sum(dtype=np.float64)


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("x_range", [None, (0, 4)], ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", ["x", "weight"])
def test_nothing_that_is_not_finite_is_lost(backend, where, value, x_range):
    arrays = {"x": normal((2, 20, 5, 6)), "weight": normal((7, 20, 3, 3), seed=1)}
    arrays[where][1, 17, 2, 1] = value
    y = run(backend, cupyops.adder_conv2d, **arrays, padding=1, bits=8, x_range=x_range)
    exact = oracles.adder_conv2d(**arrays, padding=1).value
    assert np.isnan(y[np.isnan(exact)]).all()
    assert not np.isfinite(y[~np.isfinite(exact)]).any()


@pytest.mark.parametrize(
    "suffix", ["1d", "1d_grad_input", "1d_grad_weight", "2d", "2d_grad_input", "2d_grad_weight"]
)
@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"bits": bits}, "bits must") for bits in (0, 1, 9, 32, -8, 8.0, True, "8")),
        *(({"bits": bits, "x_range": (0, 1)}, "x_range.*2 to 8") for bits in (None, 16)),
        *(
            ({"bits": 8, "x_range": x_range}, "x_range must")
            for x_range in (3.0, (1,), (0, 1, 2), (2, 1), (0, np.nan), (0, np.inf), (0, 1e39), ("0", "1"))
        ),
    ],
    ids=str,
)
def test_bad_settings(suffix, options, words):
    name = f"adder_conv{suffix}"
    with pytest.raises((TypeError, ValueError), match=words):
        getattr(cupyops, name)(**oracles.example(name), **options)
