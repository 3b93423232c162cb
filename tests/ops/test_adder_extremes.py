"""Adder layers with nothing to sum, and with far more padding than pixels."""

import itertools

import numpy as np
import pytest

import cupyops
from cupyops import adder_conv2d_grad_input, adder_conv2d_grad_weight
from tests.oracles import assert_close, check, normal, run


@pytest.mark.parametrize("rank", [1, 2])
def test_empty_axes(backend, rank):
    name = f"adder_conv{rank}d"
    forward, *gradients = (getattr(cupyops, name + end) for end in ("", "_grad_input", "_grad_weight"))
    for batch, channels, filters, length in itertools.product((0, 2), repeat=4):
        x = normal((batch, 2 * channels, length, 3)[: rank + 2])
        weight, options = (
            normal((2 * filters, channels, 2, 2)[: rank + 2], seed=1),
            {"padding": 1, "groups": 2},
        )
        if x.size and weight.size:
            continue
        y = run(backend, forward, x, weight, **options)
        padded_taps = -np.abs(weight).sum(tuple(range(1, rank + 2))).reshape(-1, *(1,) * rank)
        np.testing.assert_allclose(y, np.broadcast_to(padded_taps, y.shape), 1e-6)
        assert y.shape == (batch, 2 * filters, length + 1, 4)[: rank + 2]
        for g in (np.full_like(y, 2), 2.0):
            by_x, by_weight = (run(backend, gradient, g, x, weight, **options) for gradient in gradients)
            np.testing.assert_array_equal(by_x, np.zeros_like(x), strict=True)
            np.testing.assert_allclose(by_weight, -2 * batch * np.prod(y.shape[2:]) * weight, 1e-6)


@pytest.mark.parametrize("eta", [None, 0.2])
def test_an_empty_batch_has_no_weight_gradient(backend, eta):
    x, weight = normal((0, 2, 4, 4)), normal((3, 2, 3, 3))
    assert_close(run(backend, adder_conv2d_grad_weight, 1.0, x, weight, eta=eta), np.zeros_like(weight))


@pytest.mark.parametrize("gradient", [adder_conv2d_grad_input, adder_conv2d_grad_weight])
def test_outputs_that_read_only_padding(backend, gradient):
    x, weight, options = (
        normal((2, 2, 3, 4)),
        normal((3, 2, 3, 2), seed=1),
        {"padding": 14, "dilation": (6, 9)},
    )
    check(backend, gradient, normal((2, 3, 19, 23), seed=2), x, weight, **options)


@pytest.mark.parametrize(("padding", "dilation"), [(10**5, 1), (10**9, 1), (10**7, 10**6)])
def test_input_gradient_with_huge_padding(backend, padding, dilation):
    x, weight = normal((1, 2, 4, 4)), normal((3, 2, 3, 3), seed=1)
    every_tap = np.clip(weight[..., None, None] - x[0, :, None, None], -1, 1).sum((0, 2, 3))[None]
    found = run(backend, adder_conv2d_grad_input, 0.5, x, weight, padding=padding, dilation=dilation)
    np.testing.assert_allclose(found, 0.5 * every_tap, atol=1e-5)


@pytest.mark.parametrize(
    ("padding", "dilation", "scalar"),
    [(10**5, 1, False), (10**5, 1, True), (2**31 - 1, 1, True), (10**7, 10**6, False)],
)
def test_weight_gradient_with_huge_padding(backend, padding, dilation, scalar):
    x, weight = normal((1, 2, 4, 4), "float64"), normal((3, 2, 3, 3), "float64", seed=1)
    weight[0] = 0  # where the padding's terms do not drown those of the pixels
    outputs = 4 + 2 * padding - 2 * dilation
    if backend.name != "numpy":
        with pytest.raises(ValueError, match=r"too large|below 2\*\*31"):
            run(backend, adder_conv2d_grad_weight, 0.5, x, weight, padding=padding, dilation=dilation)
        return
    g = 0.5 if scalar else np.broadcast_to(0.5, (1, 3, outputs, outputs))
    found = adder_conv2d_grad_weight(g, x, weight, padding=padding, dilation=dilation)
    np.testing.assert_allclose(
        found, 0.5 * (x.sum((2, 3), keepdims=True) - float(outputs**2) * weight), 1e-12
    )
