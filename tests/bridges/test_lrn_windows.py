"""LRN's second and forward-mode derivatives with wide windows, in PyTorch and JAX."""

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.bridges.test_forward_mode import device, framework  # noqa: F401
from tests.oracles import normal


def derivatives(framework, h, g, x, *settings):  # noqa: F811
    """Of sum(h * lrn_grad(g, x)) by g and by x, and lrn's tangent along h."""
    h, g, x = map(framework.put, (h, g, x))
    _, pull = framework.func.vjp(lambda g, x: cupyops.lrn_grad(g, x, *settings), g, x)
    _, tangent = framework.func.jvp(lambda x: cupyops.lrn(x, *settings), (x,), (h,))
    return [framework.get(array) for array in (*pull(h), tangent)]


@pytest.mark.parametrize("size", [1, 2, 31, 64, 1000])
def test_against_differences(framework, size):  # noqa: F811
    h, g, x = (normal((2, 40, 3), "float64", seed=seed) for seed in range(3))

    def along_h(oracle, *first):
        ahead, behind = (oracle(*first, x + step * h, size, 2.0).value for step in (1e-6, -1e-6))
        return (ahead - behind) / 2e-6

    expected = along_h(oracles.lrn), along_h(oracles.lrn_grad, g), along_h(oracles.lrn)
    np.testing.assert_allclose(derivatives(framework, h, g, x, size, 2.0), expected, 0, 1e-7, equal_nan=False)


@pytest.mark.parametrize("outlier", [1e30, np.nan])
def test_an_outlier_leaves_no_trace_beyond_its_windows(framework, outlier):  # noqa: F811
    h, g, x = (normal((2, 40, 3), "float64", seed=seed) for seed in range(3))
    clean = np.array(derivatives(framework, h, g, x, 31, 2.0))
    x[:, 0] = outlier
    found = np.array(derivatives(framework, h, g, x, 31, 2.0))
    np.testing.assert_allclose(found[:, :, 31:], clean[:, :, 31:], 1e-13, equal_nan=False)
