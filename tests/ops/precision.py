"""The bounds of `bits`, and a way to force the packed kernels on layers too small to gain from them."""

import sys

import numpy as np
import pytest

import cupyops
from cupyops._kernels.l1 import costs
from cupyops._kernels.l1.packed.sums import PackedSum
from cupyops._kernels.l1.packed.weight_gradient import RoundedProducts
from cupyops._plan.tuning import HOPPER
from tests import oracles
from tests.oracles import Exact, assert_close, f64, normal, run

QUICKEST = costs.quickest


@pytest.fixture
def force(monkeypatch):
    """Makes planners take the quickest packed choice that a function wants, or else the exact kernels.

    It returns the list of the packed choices taken.
    """

    def forget_plans():
        for name in ("cupy", "torch.eager"):
            if bridge := sys.modules.get(f"cupyops._bridges.{name}"):
                bridge._prepare.cache_clear()

    def force(wanted=lambda choice: True):
        taken = []

        def quickest(estimates):
            estimates = list(estimates)
            packed = [e for e in estimates if isinstance(e[1], PackedSum | RoundedProducts) and wanted(e[1])]
            taken.extend([QUICKEST(packed)] if packed else [])
            return QUICKEST(packed or [e for e in estimates if e[1] is None] or estimates)

        monkeypatch.setattr(costs, "quickest", quickest)
        forget_plans()
        return taken

    yield force
    forget_plans()


@pytest.fixture
def every_format(backend):
    if backend.name == "gpu":
        from cupyops._runtime import compiler

        if compiler.describe_gpu(0).tuning.packed != HOPPER.packed:
            pytest.skip("this GPU uses only some of the formats")


def in_format(name):
    return lambda choice: isinstance(choice, PackedSum) and choice.packing.format.field == name


def function(weight, suffix=""):
    return getattr(cupyops, f"adder_conv{weight.ndim - 2}d{suffix}")


def rms(values, axis=None):
    return np.sqrt(np.mean(np.square(f64(values)), axis))


def grid_of(x, bits, x_range=None):
    """The step, and the function that rounds to the grid."""
    values = f64(x_range or x)
    finite = np.append(values[np.isfinite(values)], 0.0)
    levels = 2**bits - 1
    step = (finite.max() - finite.min()) / levels
    if step == 0:
        return step, lambda v: np.zeros(v.shape)
    first = np.round(finite.min() / step)
    return step, lambda v: step * np.clip(np.round(f64(v) / step), first, first + levels)


def off_ties(array, step, keep=()):
    """A value on a tie may round either way, so those near one become 0, apart from the ones to keep."""
    with np.errstate(all="ignore"):
        near = np.abs(f64(array) / step % 1 - 0.5) < 1e-3
    array[near & ~np.isin(array, keep)] = 0


def check_grid(backend, x, weight, bias=None, *, bits=8, x_range=None, **geometry):
    step, rounded = grid_of(x, bits, x_range)
    off_ties(x, step, () if x_range or not x.size else (x.min(), x.max())), off_ties(weight, step)
    y = run(backend, function(weight), x, weight, bias, bits=bits, x_range=x_range, **geometry)
    axes = tuple(range(1, weight.ndim))
    constant = (0 if bias is None else f64(bias)) - (np.abs(f64(weight)) - np.abs(rounded(weight))).sum(axes)
    value, magnitude, _ = oracles.adder_conv2d(rounded(x), rounded(weight), constant, **geometry)
    assert_close(y, Exact(value, magnitude + np.abs(f64(weight)).sum(axes).reshape(-1, *[1] * len(axes[1:]))))
    return y


def forward_error(backend, x, weight, bias=None, **geometry):
    """Of the worst filter at 16 bits, as a share of what is allowed."""
    y = run(backend, function(weight), x, weight, bias, bits=16, **geometry)
    value, magnitude, terms = oracles.adder_conv2d(x, weight, bias, **geometry)
    assert y.shape == value.shape
    others = tuple(axis for axis in range(y.ndim) if axis != y.ndim - weight.ndim + 1)
    allowed = np.maximum(0.005 * value.std(others), max(1e-5, terms * 2.0**-24) * rms(magnitude, others))
    return (rms(y - value, others) / allowed).max()


def gradient_error(backend, which, g, x, weight, bits=16, where=..., **options):
    """The RMS error over the gradient's RMS."""
    found = run(backend, function(weight, f"_grad_{which}"), g, x, weight, bits=bits, **options)
    exact = getattr(oracles, f"adder_conv2d_grad_{which}")(g, x, weight, **options).value
    assert found.shape == exact.shape and np.isfinite(f64(found)).all()
    error, size = (f64(found) - exact)[where], rms(exact[where])
    assert (
        np.abs(error).max() <= 50 * rms(error) or np.abs(error).max() <= 0.01 * np.abs(exact).max()
    )  # no stray element
    return rms(error) / size


def layer(x, weight, layout=np.asarray, dtype="float32", **geometry):
    """g, x and weight, from two shapes: x as after a ReLU, and weights as wide as trained ones."""
    x, weight = np.maximum(normal(x, dtype), 0).astype(dtype), normal(weight, dtype, seed=1, scale=5)
    g = normal(function(weight)(x, weight, **geometry).shape, seed=2)
    return layout(g), layout(x), layout(weight)


def check_pass(backend, name, g, x, weight, **geometry):
    """One pass against its bound, by the name of its field in PackedTuning."""
    bias = normal(len(weight), weight.dtype, seed=3)
    if name == "byte_grid":
        check_grid(backend, x, weight, bias, **geometry)
    elif name == "word_grid":
        assert forward_error(backend, x, weight, bias, **geometry) <= 1
    elif name == "knots":
        assert gradient_error(backend, "input", g, x, weight, 8, x != 0, **geometry) <= 0.08
    else:
        assert (
            gradient_error(backend, "weight" if name == "products" else "input", g, x, weight, **geometry)
            <= 0.01
        )
