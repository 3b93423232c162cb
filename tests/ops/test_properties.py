"""Any shape, type and layout agrees with the oracle. Sizes straddle the tiles and packs of the kernels."""

import math

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

import cupyops
from tests.oracles import FLOATS, check, normal, shifted

DTYPES = st.sampled_from([*FLOATS, "float32", "float32"])


def sizes(*values):
    return st.sampled_from(values)


@st.composite
def arrays(draw, shape, dtype):
    """Mostly dense and row-major, as the fast paths need; otherwise permuted, shifted, sliced or reversed."""
    values = normal(shape, dtype, seed=draw(st.integers(0, 99)))
    layout = draw(sizes("dense", "dense", "dense", "permuted", "shifted", "sliced", "reversed"))
    if layout == "permuted":
        order = draw(st.permutations(range(len(shape))))
        return values.transpose(order).copy().transpose(np.argsort(order))
    if layout == "sliced" and shape:
        return np.concatenate([values, values], -1)[..., : shape[-1]]
    if layout == "reversed" and shape:
        return np.flip(values, draw(st.integers(0, len(shape) - 1)))
    return shifted(values, 1 if layout == "shifted" else 0)


@given(st.data())
def test_lrn(backend, data):
    draw = data.draw
    columns = draw(sizes(1, 1, 2, 7, 49, 169, 255, 256, 257, 729, 1000, 4099))
    shape = draw(sizes(1, 2, 5, 300)), draw(sizes(1, 3, 8, 13, 32, 33, 48, 64, 96, 257)), columns
    assume(math.prod(shape) < 150_000)
    x = draw(arrays(shape, draw(DTYPES)))
    options = {
        "size": draw(sizes(1, 2, 5, 11, 15, 16, 40)),
        "alpha": 2.0,
        "convention": draw(sizes("torch", "onnx")),
    }
    check(backend, cupyops.lrn, x, **options)
    check(
        backend, cupyops.lrn_grad, draw(arrays(shape, draw(sizes(x.dtype, x.dtype, "float32")))), x, **options
    )


@given(st.data())
def test_losses(backend, data):
    draw = data.draw
    shape = tuple(draw(st.lists(sizes(1, 2, 3, 8, 17, 64, 1025), max_size=4)))
    assume(math.prod(shape) < 100_000)
    dtype = draw(DTYPES)
    target, weight = (draw(arrays(tuple(draw(sizes(n, n, 1)) for n in shape), dtype)) for _ in range(2))
    options = {"weight": weight, "reduction": draw(sizes("none", "sum"))}
    check(backend, cupyops.huber_loss_and_grad, draw(arrays(shape, dtype)), target, **options)


@given(st.data())
def test_adder(backend, data):
    draw = data.draw
    groups, channels, filters = (
        draw(sizes(1, 1, 1, 3)),
        draw(sizes(1, 3, 8, 16, 33)),
        draw(sizes(1, 3, 8, 20, 32, 65)),
    )
    pixels = draw(sizes(1, 2, 4, 7, 12)), draw(sizes(1, 3, 4, 7, 8, 14, 16, 20, 33))
    taps = draw(sizes(1, 1, 2, 3)), draw(sizes(1, 1, 2, 3, 3, 4, 7, 9))
    options = {
        "stride": (draw(sizes(1, 1, 2, 3)), draw(sizes(1, 1, 2, 2, 3, 5))),
        "padding": tuple(draw(sizes(n // 2, n // 2, 0, n)) for n in taps),
        "dilation": (draw(sizes(1, 1, 2)), draw(sizes(1, 1, 1, 2, 3, 9))),
        "groups": groups,
    }
    axes = zip(pixels, taps, options["stride"], options["padding"], options["dilation"], strict=True)
    outputs = [(n + 2 * pad - (k - 1) * d - 1) // step + 1 for n, k, step, pad, d in axes]
    batch, dtype = draw(sizes(1, 2, 9)), draw(DTYPES)
    y_shape, weight_shape = (batch, groups * filters, *outputs), (groups * filters, channels, *taps)
    assume(min(outputs) > 0 and math.prod(y_shape) * math.prod(weight_shape[1:]) < 1_000_000)

    x, weight = draw(arrays((batch, groups * channels, *pixels), dtype)), draw(arrays(weight_shape, dtype))
    g = draw(arrays(y_shape, draw(sizes(dtype, "float32"))))
    check(backend, cupyops.adder_conv2d, x, weight, draw(arrays(weight_shape[:1], dtype)), **options)
    check(backend, cupyops.adder_conv2d_grad_input, g, x, weight, **options)
    check(backend, cupyops.adder_conv2d_grad_weight, g, x, weight, **options, eta=draw(sizes(None, 0.2)))


@given(st.data())
def test_cdist(backend, data):
    draw = data.draw
    lead = draw(st.lists(sizes(1, 2, 3), max_size=5))
    p, r, k = (draw(sizes(1, 2, 5, 8, 31, 64, 130)) for _ in range(3))
    assume(math.prod(lead) * p * r * k < 500_000)
    dtype = draw(DTYPES)
    a, b = (draw(arrays((*(draw(sizes(n, 1)) for n in lead), rows, k), dtype)) for rows in (p, r))
    distances = check(backend, cupyops.l1_cdist, a, b)
    check(backend, cupyops.l1_cdist_grad, draw(arrays(distances.shape, "float32")), a, b)
