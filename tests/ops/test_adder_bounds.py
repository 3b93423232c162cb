"""The bounds of 16 bits, which must hold on any operands, and those of the 8-bit input gradient."""

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.ops.precision import forward_error, gradient_error, in_format, layer
from tests.oracles import assert_same_bits, normal, run

X, WEIGHT, G = (4, 32, 8, 8), (16, 32, 3, 3), (4, 16, 8, 8)

pytestmark = [
    pytest.mark.parametrize(
        "backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
    ),
    pytest.mark.usefixtures("every_format"),
]


def check_16_bits(backend, g, x, weight, padding=1):
    g, x, weight = (np.asarray(array, np.float32) for array in (g, x, weight))
    assert forward_error(backend, x, weight, padding=padding) <= 1
    for which in ("input", "weight"):
        assert gradient_error(backend, which, g, x, weight, padding=padding) <= 0.01


@pytest.mark.parametrize("signs", [np.asarray, np.abs], ids=["signed", "unsigned"])
@pytest.mark.parametrize("weight_size", [1e-3, 1, 1e3])
@pytest.mark.parametrize("x_size", [1e-3, 1, 1e3])
def test_sizes_of_operands(backend, force, x_size, weight_size, signs):
    force()
    x, weight = normal(X, scale=x_size), normal(WEIGHT, seed=1, scale=weight_size)
    check_16_bits(backend, normal(G, seed=2), signs(x), signs(weight))


@pytest.mark.parametrize("size", [1e-3, 1])
@pytest.mark.parametrize("outlier", [50, -1e7])
@pytest.mark.parametrize("where", ["x", "weight", "x weight", "g"])
def test_outliers(backend, force, where, outlier, size):
    force()
    arrays = {
        "g": normal(G, seed=2),
        "x": normal(X, scale=size),
        "weight": normal(WEIGHT, seed=1, scale=size),
    }
    for name in where.split():
        arrays[name][1, 3, 2, 1] = outlier * size
    check_16_bits(backend, **arrays)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_sizes_of_grad_output(backend, force, size):
    force()
    g, x, weight = layer(X, WEIGHT, padding=1)
    check_16_bits(backend, g * size, x, weight)


def centred(g, axis):
    return g - g.mean(axis, keepdims=True)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda g, x, w: (centred(g, (0, 2, 3)), x, 20 * w), id="after_batchnorm"),
        pytest.param(lambda g, x, w: (centred(g, 1), x, w / 1000), id="after_layernorm"),
        pytest.param(lambda g, x, w: (np.full_like(g, 0.1), x / 1000, w), id="constant_g"),
        pytest.param(lambda g, x, w: (g * (normal(G, seed=4) > 2.5), x, w), id="sparse_g"),
        pytest.param(lambda g, x, w: (g, x * (normal(X, seed=4) > 2), w), id="sparse_x"),
        pytest.param(lambda g, x, w: (g, 0.37 * (x > 0), w - 5), id="two_values"),
        pytest.param(lambda g, x, w: (g, x, np.full_like(w, -0.3) + w / 1e4), id="equal_weights"),
        pytest.param(lambda g, x, w: (g, x * np.logspace(-3, 3, 32)[:, None, None], w), id="uneven_channels"),
    ],
)
def test_errors_that_would_add_up(backend, force, change):
    force()
    check_16_bits(backend, *change(*layer(X, WEIGHT, padding=1)))


@pytest.mark.parametrize(
    "offsets", [1000.0, np.linspace(-300, 300, 32)[:, None, None]], ids=["one", "by_channel"]
)
def test_small_differences_of_large_values(backend, force, offsets):
    force()
    g, x, weight = layer(X, WEIGHT)
    check_16_bits(backend, g, x + offsets, weight + offsets, padding=0)


@pytest.mark.parametrize("signs", [np.asarray, lambda x: np.maximum(x, 0)], ids=["signed", "relu"])
@pytest.mark.parametrize("weight_size", [1, 8])
def test_usual_operands_do_not_fall_back(backend, force, signs, weight_size):
    """The exact kernels would err by a hundredth of this."""
    force()
    g, x, weight = normal(G, seed=2), signs(normal(X)), normal(WEIGHT, seed=1, scale=weight_size)
    assert forward_error(backend, x, weight, padding=1) > 0.03
    assert gradient_error(backend, "input", g, x, weight, padding=1) > 1e-4


@pytest.mark.parametrize(
    ("change", "bound"),
    [
        pytest.param(lambda g, x, w: (g, x, w), 0.06, id="trained"),
        pytest.param(lambda g, x, w: (g, x, w / 5), 0.09, id="fresh"),
        pytest.param(lambda g, x, w: (g, normal(X), w), 0.13, id="signed"),
        pytest.param(lambda g, x, w: (g * 1e-12, x / 1000, w / 1000), 0.06, id="small"),
        pytest.param(lambda g, x, w: (g * 1e12, x + 1000, w + 1000), 0.5, id="offset"),
        pytest.param(lambda g, x, w: (g, np.sign(x), w), 0.06, id="binary"),
        pytest.param(lambda g, x, w: (g, np.where(normal(X, seed=4) > 2.8, 1e6, x), w), 0.09, id="outliers"),
    ],
)
def test_knots(backend, force, change, bound):
    taken = force(in_format("knots"))
    g, x, weight = (np.asarray(array, np.float32) for array in change(*layer(X, WEIGHT, padding=1)))
    assert gradient_error(backend, "input", g, x, weight, 8, (x != 0) & (x < 1e5), padding=1) <= bound
    assert taken


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["grad_output", "x", "weight"])
@pytest.mark.parametrize("name", ["word_grid", "float16_terms", "knots", "products"])
def test_nothing_that_is_not_finite_is_lost(backend, force, name, where, value):
    force((lambda choice: True) if name == "products" else in_format(name))
    arrays = dict(zip(("grad_output", "x", "weight"), layer(X, WEIGHT, padding=1), strict=True))
    arrays[where][1, 3, 2, 1] = value
    suffix = {"word_grid": "", "products": "_grad_weight"}.get(name, "_grad_input")
    if not suffix:
        del arrays["grad_output"]
    function = f"adder_conv2d{suffix}"
    found = run(backend, getattr(cupyops, function), **arrays, padding=1, bits=8 if name == "knots" else 16)
    with np.errstate(invalid="ignore"):
        exact = getattr(oracles, function)(**arrays, padding=1).value
    assert not np.isfinite(found[~np.isfinite(exact)]).any()
    assert np.isinf(value) or np.isnan(found[np.isnan(exact)]).all()


@pytest.mark.parametrize("bits", [8, 16])
def test_results_repeat(backend, force, bits):
    force()
    g, x, weight = layer(X, WEIGHT, padding=1)
    for name, arrays in (("", [x]), ("_grad_input", [g, x]), ("_grad_weight", [g, x])):
        function = getattr(cupyops, f"adder_conv2d{name}")
        assert_same_bits(*(run(backend, function, *arrays, weight, padding=1, bits=bits) for _ in range(2)))


def test_eta(backend, force):
    force()
    assert gradient_error(backend, "weight", *layer(X, WEIGHT, padding=1), padding=1, eta=0.2) <= 0.01
