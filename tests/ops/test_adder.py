import numpy as np
import pytest

import cupyops
from cupyops import adder_conv2d, adder_conv2d_grad_input, adder_conv2d_grad_weight
from tests import oracles
from tests.oracles import accumulator, assert_close, channels_last, check, normal, run


def check_layer(backend, x, weight, dtype="float32", layout=np.asarray, **geometry):
    """The output and both gradients of a 1-D or 2-D layer, given its shapes."""
    name = f"adder_conv{len(weight) - 2}d"
    x, weight = layout(normal(x, dtype)), layout(normal(weight, dtype, seed=1))
    y = check(backend, getattr(cupyops, name), x, weight, normal(len(weight), dtype, seed=2), **geometry)
    assert y.dtype == accumulator(dtype)
    g = layout(normal(y.shape, y.dtype, seed=3))
    for gradient in ("grad_input", "grad_weight"):
        assert check(backend, getattr(cupyops, f"{name}_{gradient}"), g, x, weight, **geometry).dtype == dtype


def image(rows):
    return np.array([[rows]], np.float32)


def test_gradients_are_the_papers_surrogates(backend):
    g, x, w = image([[1]]), image([[1, 2], [3, 4]]), image([[0.5, 2], [5, 1]])
    assert_close(run(backend, adder_conv2d, x, w), image([[-5.5]]))
    assert_close(run(backend, adder_conv2d_grad_input, g, x, w), image([[-0.5, 0], [1, -1]]))
    assert_close(run(backend, adder_conv2d_grad_weight, g, x, w), image([[0.5, 0], [-2, 3]]))
    rescaled = image([[0.0549442256, 0], [-0.2197769023, 0.3296653535]])
    assert_close(run(backend, adder_conv2d_grad_weight, g, x, w, eta=0.2), rescaled)


def test_strided_gradient_reaches_every_corner(backend):
    g, x = image(np.ones((2, 2))), image(np.zeros((3, 3)))
    corners = image([[0.5, 0, 0.5], [0, 0, 0], [0.5, 0, 0.5]])
    assert_close(run(backend, adder_conv2d_grad_input, g, x, image([[0.5]]), 2), corners)


def test_padded_taps_count(backend):
    g, x, w = image([[1]]), image([[1]]), image(np.full((3, 3), 2))
    assert_close(run(backend, adder_conv2d, x, w, None, 1, 1), image([[-17]]))
    assert_close(run(backend, adder_conv2d_grad_input, g, x, w, 1, 1), image([[1]]))
    expected = image([[-2, -2, -2], [-2, -1, -2], [-2, -2, -2]])
    assert_close(run(backend, adder_conv2d_grad_weight, g, x, w, 1, 1), expected)


def test_kernels_need_not_be_square(backend):
    assert_close(run(backend, adder_conv2d, image([[1, 2, 4]]), image([[1, 3]])), image([[-1, -2]]))


def test_integers_do_not_wrap(backend):
    x, w = np.full((1, 1, 1, 1), 127, np.int8), np.full((1, 1, 1, 1), -128, np.int8)
    assert_close(run(backend, adder_conv2d, x, w), image([[-255]]), np.float64)


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        # Rows and filter counts on both sides of the tile edges.
        ((2, 3, 5, 16), (16, 3, 3, 3), {"padding": 1}),
        ((1, 17, 4, 14), (33, 17, 3, 3), {"padding": 1}),
        ((3, 2, 6, 10), (1, 2, 3, 3), {"padding": 1}),
        ((1, 5, 2, 67), (70, 5, 3, 3), {"padding": (2, 0)}),
        ((2, 65, 3, 7), (3, 65, 1, 1), {}),
        ((3, 6, 7), (5, 3, 3, 3), {"padding": "valid"}),
        ((3, 4, 2, 3), (5, 4, 2, 3), {}),
        # Strides: pixels left over at the end, and pixels that no tap reaches.
        ((2, 5, 10, 16), (9, 5, 3, 3), {"stride": 2, "padding": 1}),
        ((2, 9, 7, 9), (5, 9, 1, 1), {"stride": 2}),
        ((1, 3, 13, 14), (4, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((2, 2, 12, 17), (3, 2, 2, 2), {"stride": (5, 3), "padding": 3}),
        # A stride of 2 puts both phases in one strip: in packs or not, padded or not, with one tap or more.
        ((2, 17, 5, 32), (33, 17, 3, 3), {"stride": 2, "padding": 1}),
        ((1, 4, 6, 16), (20, 4, 4, 4), {"stride": 2, "padding": 1}),
        ((1, 8, 5, 23), (8, 8, 2, 5), {"stride": (1, 2), "padding": 2}),
        ((2, 33, 7, 14), (70, 33, 1, 1), {"stride": 2}),
        ((1, 20, 8, 24), (9, 20, 1, 1), {"stride": (3, 2)}),
        ((2, 9, 6, 16), (12, 9, 1, 1), {"stride": 2, "padding": 1}),
        # Few channels, whose y taps fill the weight gradient's tile; seven are too many for that.
        ((2, 6, 9, 8), (17, 6, 5, 3), {"dilation": (2, 1), "padding": (3, 1)}),
        ((2, 7, 9, 8), (17, 7, 5, 3), {"dilation": (2, 1), "padding": (3, 1)}),
        ((2, 8, 4, 9), (34, 4, 2, 3), {"groups": 2, "padding": 1}),
        # Dilation, alone and with a stride that shares a factor with it.
        ((2, 3, 9, 11), (4, 3, 2, 4), {"dilation": (3, 1), "padding": "same"}),
        ((1, 3, 11, 21), (4, 3, 3, 3), {"dilation": (2, 4), "stride": (3, 2), "padding": 2}),
        # Groups, and depthwise with and without a multiplier.
        ((2, 6, 5, 8), (15, 2, 3, 3), {"groups": 3, "padding": 1}),
        ((2, 9, 6, 14), (9, 1, 3, 3), {"groups": 9, "padding": 1}),
        ((2, 4, 9, 9), (12, 1, 5, 5), {"groups": 4, "stride": 2, "padding": 2}),
        # Sums that are long beside their few outputs.
        ((1, 300, 3, 3), (2, 300, 3, 3), {}),
        ((1, 2, 3, 3), (300, 2, 3, 3), {"padding": 1}),
        ((9, 2, 31, 32), (3, 2, 3, 3), {"padding": 1}),
        # A filter that covers whole axes, whose taps count as channels where the strides allow.
        ((9, 6, 3, 5), (20, 3, 3, 5), {"groups": 2}),
        ((3, 1, 4, 9), (5, 1, 4, 3), {}),
        ((3, 1, 9, 4), (5, 1, 3, 4), {"stride": 2}),
        # One dimension.
        ((2, 3, 300), (5, 3, 3), {"padding": "same"}),
        ((4, 29), (6, 2, 2), {"stride": (3,), "padding": (3,), "groups": 2}),
        ((3, 1, 333), (20, 1, 19), {"stride": 5, "dilation": 2}),
        ((1, 2, 90), (3, 2, 33), {"dilation": 2}),
    ],
    ids=str,
)
def test_geometries(backend, x, weight, options):
    check_layer(backend, x, weight, **options)


@pytest.mark.parametrize(
    ("weight", "groups", "dtype"),
    [
        ((17, 8, 3, 3), 1, "float16"),
        ((18, 4, 3, 3), 2, "float32"),
        ((8, 1, 3, 3), 8, "bfloat16"),
        ((6, 4, 3, 3), 2, "float32"),
    ],
    ids=str,
)
def test_channels_last(backend, weight, groups, dtype):
    check_layer(backend, (2, 8, 5, 7), weight, dtype, channels_last, padding=1, groups=groups)


@pytest.mark.parametrize("weight", [(9, 8, 5, 7), (9, 8, 2, 7), (9, 8, 5, 2)], ids=str)
def test_a_channels_last_filter_that_covers_an_axis(backend, weight):
    check_layer(backend, (6, 8, 5, 7), weight, layout=channels_last)


@pytest.mark.parametrize("seed", range(4))
def test_random_geometries(backend, seed):
    rng = np.random.default_rng(seed)
    for _ in range(25 if backend.name == "numpy" else 1):  # on the others each draw compiles three kernels
        batch, groups, channels, filters = rng.integers(1, [4, 4, 8, 12]).tolist()
        kernel, stride, dilation = rng.integers(1, [[6], [4], [4]], (3, 2))
        padding = rng.integers(0, 4, 2)
        size = np.maximum(1, dilation * (kernel - 1) + 1 - 2 * padding) + rng.integers(0, 14, 2)
        pairs = {"stride": stride, "padding": padding, "dilation": dilation}
        check_layer(
            backend,
            (batch, groups * channels, *size),
            (groups * filters, channels, *kernel),
            layout=channels_last if rng.integers(2) else np.asarray,
            groups=groups,
            **{key: tuple(pair.tolist()) for key, pair in pairs.items()},
        )


def test_small_differences_of_large_values(backend):
    x, w, g = 1000 + normal((2, 4, 7, 8)), 1000 + normal((3, 4, 3, 3), seed=1), normal((2, 3, 5, 6), seed=2)
    check(backend, adder_conv2d, x, w)
    check(backend, adder_conv2d_grad_input, g, x, w)


def test_infinity_reaches_only_its_patches(backend):
    arguments = oracles.example("adder_conv2d")
    arguments["x"][0, 3, 4, 5] = arguments["weight"][1, 0, 0, 0] = -np.inf
    check(backend, adder_conv2d, **arguments)


def test_nan_between_strides_is_never_read(backend):
    x = normal((2, 9, 7, 9))
    x[:, :, 1::2] = x[:, :, :, 1::2] = np.nan
    check(backend, adder_conv2d, x, normal((5, 9, 1, 1), seed=1), stride=2)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("layout", [np.asarray, channels_last], ids=["channels_first", "channels_last"])
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((19, 16, 32, 32), (16, 16, 3, 3), {"padding": 1}),
        ((11, 32, 16, 16), (64, 32, 3, 3), {"stride": 2, "padding": 1}),
        ((1, 3, 224, 224), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((1, 64, 56, 56), (64, 64, 3, 3), {"padding": 1, "dtype": "bfloat16"}),
        ((1, 256, 28, 28), (512, 256, 1, 1), {"stride": 2, "dtype": "float16"}),
        ((1, 512, 7, 7), (256, 512, 3, 3), {"padding": 1}),
        ((2, 96, 56, 56), (96, 1, 3, 3), {"padding": 1, "groups": 96}),
        ((70_001, 2, 3), (3, 2, 3), {"padding": 1}),
    ],
    ids=str,
)
def test_real_networks(backend, layout, x, weight, options):
    check_layer(backend, x, weight, layout=layout, **options)
