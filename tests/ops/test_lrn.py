import numpy as np
import pytest

from cupyops import lrn, lrn_grad
from tests import oracles
from tests.oracles import assert_close, channels_last, check, normal, run, shifted


def check_both(backend, x, size=5, alpha=2.0, *args, layout=np.asarray, **options):
    """The default alpha is large, because at 1e-4 a wrong window hides in the tolerance."""
    x, g = layout(x), layout(normal(x.shape, x.dtype, seed=1))
    assert check(backend, lrn, x, size, alpha, *args, **options).dtype == x.dtype
    assert check(backend, lrn_grad, g, x, size, alpha, *args, **options).dtype == x.dtype


@pytest.mark.parametrize(
    ("size", "convention", "expected"),
    [
        (2, "torch", [2 / 3, 4 / 7, 0.4, 8 / 27]),
        (2, "onnx", [2 / 7, 4 / 15, 2 / 9, 4 / 9]),
        (2, "alexnet", [1 / 6, 2 / 14, 3 / 26, 4 / 17]),
        (3, "torch", [3 / 8, 6 / 17, 9 / 32, 3 / 7]),
        (3, "alexnet", [1 / 6, 2 / 15, 0.1, 2 / 13]),
        (9, "torch", [3 / 13, 6 / 13, 9 / 13, 12 / 13]),
    ],
)
def test_known_values(backend, size, convention, expected):
    x = np.array([[1, 2, 3, 4]], np.float32)
    assert_close(run(backend, lrn, x, size, 1, 1, 1, convention=convention), [expected])


@pytest.mark.parametrize(
    ("convention", "expected"),
    [
        ("torch", [0.0589569161, -0.1474829932, -0.0925102881, -0.0137174211]),
        ("onnx", [0.2040816327, -0.1010430839, -0.0819753086, -0.1522633745]),
    ],
)
def test_gradient_mirrors_an_even_window(backend, convention, expected):
    x = np.array([[1, 2, 3, 4]], np.float32)
    assert_close(run(backend, lrn_grad, np.ones_like(x), x, 2, 1, 1, 1, convention=convention), [expected])


def test_sign_is_kept(backend):
    assert_close(run(backend, lrn, np.array([[-3, 0, 3]], np.float32), 3, 1, 1, 1), [[-0.75, 0, 0.75]])


def test_small_channels_survive_a_large_one(backend):
    y = run(backend, lrn, np.array([[1e4, 2, 0, 0, 0, 1]], np.float32), 3, 1, 0.75, 1)
    assert_close(y, [[2.2795069373e-2, 4.5590138746e-6, 0, 0, 0, 0.80592744887]])


@pytest.mark.parametrize("size", [5, 31, 131])
@pytest.mark.parametrize("axis", [0, 1])
def test_every_window_is_summed_afresh(backend, size, axis):
    x = normal((170, 172))
    np.fill_diagonal(x, 1e5)
    check_both(backend, x, size, axis=axis)


def test_float16_squares_do_not_overflow(backend):
    y = run(backend, lrn, np.full((1, 3), 300, np.float16), 3)
    assert_close(y, [[69.7104, 53.3484, 69.7104]], np.float16)


@pytest.mark.parametrize("beta", [0.75, 1.0])
def test_a_square_that_overflows_gives_zero(backend, beta):
    x = np.array([[-2e38, 1, 1e38, 1]], np.float32)
    assert (np.abs(run(backend, lrn, x, 5, 1, beta)) < 1e-17).all()
    assert (np.abs(run(backend, lrn_grad, np.ones_like(x), x, 5, 1, beta)) < 1e-17).all()


@pytest.mark.parametrize("size", [5, 31, 131])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_and_infinity_stay_in_their_windows(backend, size, axis, poison):
    x = normal((170, 172))
    expected = oracles.lrn(x, size, 2.0, axis=axis).value
    windows = oracles.lrn_window(x.shape[axis], size)
    for line, channel in enumerate([0, 15, 16, 31, 32, 63, 64, x.shape[axis] - 1]):
        np.moveaxis(x, axis, -1)[2 * line, channel] = poison
        reached = np.moveaxis(expected, axis, -1)[2 * line]
        reached[windows[:, channel]] = 1 / poison
        reached[channel] = np.nan
    assert_close(run(backend, lrn, x, size, 2.0, axis=axis), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("alpha", "beta", "k", "scale"),
    [(0, 0.5, 4, 0.5), (1e-40, 0.5, 4, 0.5), (1e-50, -1, 2, 2), (1, 0, 4, 1), (1, 0, 0, 1), (1, 1e-50, 0, 1)],
)
def test_nan_and_infinity_stay_put_where_the_window_has_no_say(backend, alpha, beta, k, scale, dtype):
    x = np.array([[1, np.inf, 2, np.nan, 3, 0, -np.inf, 5]], dtype)
    g = x[:, ::-1].copy()
    assert_close(run(backend, lrn, x, 3, alpha, beta, k), scale * x, dtype, equal_nan=True)
    assert_close(run(backend, lrn_grad, g, x, 3, alpha, beta, k), scale * g, dtype, equal_nan=True)
    assert_close(run(backend, lrn_grad, 2.0, x, 3, alpha, beta, k), np.full(x.shape, 2 * scale), dtype)


@pytest.mark.parametrize("rank", range(1, 6))
def test_every_axis_of_every_rank(backend, rank):
    for axis in range(-rank, rank):
        check_both(backend, normal((6, 7, 3, 4, 5)[:rank]), axis=axis)


@pytest.mark.parametrize(
    ("shape", "size", "convention", "dtype"),
    [
        # The axis is innermost: rows that are whole packs, and rows that are not.
        ((37, 64), 5, "torch", "float16"),
        ((37, 67), 5, "torch", "bfloat16"),
        ((301, 8), 4, "onnx", "float32"),
        ((301, 3), 11, "torch", "float32"),
        ((2, 9001), 6, "torch", "float64"),
        ((9, 1), 5, "torch", "float32"),
        # Short rows behind the axis.
        ((3, 33, 2), 1, "torch", "float32"),
        ((3, 65, 7), 4, "torch", "float32"),
        ((2, 130, 13, 13), 5, "onnx", "float16"),
        ((5, 31, 16), 7, "alexnet", "bfloat16"),
        # Long rows, odd and aligned.
        ((2, 35, 257), 5, "torch", "float32"),
        ((2, 67, 27, 27), 11, "torch", "float16"),
        ((1, 64, 512), 2, "alexnet", "float32"),
        ((2, 3, 1031), 3, "torch", "float64"),
        ((3, 1, 300), 5, "torch", "float32"),
        # Wide windows, some wider than the axis.
        ((2, 40, 9), 12, "torch", "float32"),
        ((2, 40, 263), 12, "onnx", "float32"),
        ((5, 300), 101, "alexnet", "float32"),
        ((2, 150, 5), 101, "torch", "float16"),
        ((1, 700, 3), 600, "onnx", "float64"),
        # Tiles of channels that overlap.
        ((2, 400, 33), 34, "torch", "float32"),
        ((1, 1300, 9), 100, "onnx", "float32"),
        ((1, 5000), 16, "onnx", "float32"),
        ((1, 900, 33), 129, "torch", "float64"),
        ((2, 20, 3), 2**31 - 1, "alexnet", "float32"),
        # Windows that go by the sums of runs, and by the sums of those.
        ((3, 200, 35), 130, "torch", "float32"),
        ((2, 301), 162, "onnx", "bfloat16"),
        ((1, 1900, 8), 1300, "torch", "float32"),
        ((2, 1400), 2**31 - 1, "alexnet", "float32"),
    ],
    ids=str,
)
def test_shapes_and_windows(backend, shape, size, convention, dtype):
    check_both(backend, normal(shape, dtype), size, convention=convention)


def test_windows_end_at_every_place_in_a_run(backend):
    for size in (89, 90, 91, *range(130, 148)):
        check_both(backend, normal((2, 230, 3)), size)


@pytest.mark.parametrize("shape", [(37, 64), (2, 130, 13, 13)], ids=str)
def test_16_bit_rows_off_a_pack_boundary(backend, shape):
    check_both(backend, normal(shape, "float16"), layout=shifted)


def test_random_shapes(backend):
    rng = np.random.default_rng(0)
    for _ in range(25):
        shape = rng.integers(1, [4, 100, rng.choice([2, 12, 400])])
        check_both(backend, normal(shape))


@pytest.mark.parametrize(
    ("alpha", "beta", "k"),
    [
        (1e-4, 0.75, 2),
        (0, 0.75, 2),
        (2, 0, 1),
        (2, 0.75, 0),
        (3, 0.5, 1e-3),
        (1, 1, 1),
        (1, 2.5, 7),
        (1, -1, 1),
    ],
)
def test_coefficients(backend, alpha, beta, k):
    check_both(backend, normal((2, 9, 7), scale=3), 5, alpha, beta, k)


def test_defaults(backend):
    x = normal((2, 9, 7), scale=100)
    check(backend, lrn, x)
    check(backend, lrn_grad, x[::-1].copy(), x)


@pytest.mark.parametrize(("decades", "beta", "k"), [(7, 0.75, 0), (7, 1, 1), (4, 2.5, 0), (14, 0.25, 1e-30)])
def test_extreme_magnitudes(backend, decades, beta, k):
    x = normal((2, 35, 257)) * np.logspace(-decades, decades, 257, dtype=np.float32)
    check_both(backend, x, 5, 1.0, beta, k)


@pytest.mark.parametrize("size", [1, 2, 5, 6, 13])
def test_against_pytorch(size):
    torch = pytest.importorskip("torch")
    x, g = normal((2, 9, 3, 4), "float64"), normal((2, 9, 3, 4), "float64", seed=1)
    tensor = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.local_response_norm(tensor, size, 2.0, 0.6, 1.5)
    y.backward(torch.tensor(g))
    assert_close(lrn(x, size, 2.0, 0.6, 1.5), y.detach().numpy())
    exact = oracles.lrn_grad(g, x, size, 2.0, 0.6, 1.5)
    assert_close(lrn_grad(g, x, size, 2.0, 0.6, 1.5), exact._replace(value=tensor.grad.numpy()))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("layout", [np.asarray, channels_last], ids=["channels_first", "channels_last"])
@pytest.mark.parametrize(
    ("shape", "size", "dtype"),
    [
        ((5, 96, 55, 55), 5, "float32"),
        ((3, 96, 55, 55), 3, "bfloat16"),
        ((7, 256, 27, 27), 5, "float16"),
        ((19, 384, 13, 13), 11, "bfloat16"),
        ((2, 192, 56, 56), 9, "float16"),
        ((70_001, 7, 3), 5, "float32"),
    ],
    ids=str,
)
def test_real_networks(backend, layout, shape, size, dtype):
    check_both(backend, normal(shape, dtype, scale=10), size, layout=layout)


@pytest.mark.parametrize("size", [1, 5, 17])
@pytest.mark.parametrize("beta", [0.5, 0.7, 0.75, 1.0, 1.9, 7.3, -0.3])
def test_bases_over_the_whole_range_of_float32(backend, beta, size):
    reach = 55 / max(abs(beta), 1)  # the base, its power and the result all stay normal
    levels = np.exp2(np.random.default_rng(0).uniform(-reach, reach, (4000, 1)))
    x = (levels * np.random.default_rng(1).uniform(1, 1.4, (4000, 20))).astype(np.float32)
    check(backend, lrn, x, size, 1.0, beta, 0.0)
