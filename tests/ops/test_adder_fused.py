"""The fused call, as an epilogue of every kernel."""

import numpy as np
import pytest

from cupyops import adder_conv2d, adder_conv2d_fused
from cupyops._bridges import call
from cupyops._ops.adder.grid import Grid, packed_levels
from cupyops._ops.adder.operators import ADDER_FUSED
from cupyops._ops.adder.settings import FusedSettings, adder_settings
from tests import oracles
from tests.ops.precision import layer
from tests.oracles import Exact, assert_close, assert_same_bits, channels_last, check, f64, normal, run


def arguments(x, weight, layout=np.asarray, **geometry):
    """With a BatchNorm's scale and shift, so that about half of the results are negative."""
    residual, x, weight = layer(x, weight, layout, **geometry)
    y = oracles.adder_conv2d(x, weight, **geometry).value
    others = (*range(y.ndim - 3), -2, -1)
    scale = (normal(len(weight), seed=5) / (1 + y.std(others))).astype("f")
    shift = (-scale * y.mean(others)).astype("f")
    return {"x": x, "weight": weight, "scale": scale, "shift": shift, "residual": residual, **geometry}


@pytest.mark.parametrize(
    ("x", "weight", "layout", "geometry"),
    [
        ((2, 17, 6, 14), (33, 17, 3, 3), np.asarray, {"padding": 1}),
        ((2, 8, 9, 7), (20, 4, 3, 3), channels_last, {"stride": 2, "groups": 2}),
        ((2, 9, 6, 14), (9, 1, 3, 3), np.asarray, {"padding": 1, "groups": 9}),
        ((5, 6, 7), (4, 5, 1, 1), np.asarray, {}),
        ((1, 300, 3, 4), (16, 300, 3, 3), np.asarray, {"padding": 1}),
        ((2, 900, 1, 1), (3, 900, 1, 1), np.asarray, {}),
    ],
    ids=["tiled", "grouped", "depthwise", "one_image", "split", "split_direct"],
)
def test_exact(backend, x, weight, layout, geometry):
    y = check(backend, adder_conv2d_fused, **arguments(x, weight, layout, **geometry))
    assert 0.1 < (y == 0).mean() < 0.9


@pytest.mark.parametrize("change", [{"relu": False}, {"residual": None}], ids=str)
def test_options(backend, change):
    check(backend, adder_conv2d_fused, **arguments((2, 17, 6, 14), (33, 17, 3, 3), padding=1) | change)


def test_the_result_has_the_type_of_x_and_is_rounded_once(backend):
    given = arguments((2, 17, 6, 14), (33, 17, 3, 3), padding=1)
    given |= {
        "x": given["x"].astype("bfloat16"),
        "residual": channels_last(given["residual"]).astype("float16"),
    }
    given["scale"] = np.repeat(given["scale"], 2)[::2]
    assert check(backend, adder_conv2d_fused, **given).dtype == "bfloat16"


@pytest.mark.parametrize("way", ["whole", "split", "exact", "gated"])
@pytest.mark.parametrize("precision", [{"bits": 16}, {"bits": 8}, {"bits": 4, "x_range": (-1, 3)}], ids=str)
@pytest.mark.parametrize("layout", [np.asarray, channels_last], ids=["first", "last"])
def test_fewer_bits_change_only_the_sums(backend, force, layout, precision, way):
    force(lambda choice: way != "exact" and (choice.splits > 1) == (way == "split"))
    given = arguments((2, 72, 7, 6), (20, 72, 3, 3), layout, padding=1)
    if way == "gated":
        given["x"][0, 0, 0, 0] = 1e4
    y = run(backend, adder_conv2d_fused, **given, **precision)
    sums = f64(run(backend, adder_conv2d, given["x"], given["weight"], padding=1, **precision))
    scale, shift = (f64(given[name])[:, None, None] for name in ("scale", "shift"))
    expected = np.maximum(scale * sums + shift + given["residual"], 0)
    assert_close(y, Exact(expected, np.abs(scale * sums) + np.abs(shift) + np.abs(given["residual"])))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_weight_that_is_packed_already(backend, force, groups):
    force()
    given = arguments((2, 40, 7, 6), (36, 40 // groups, 3, 2), padding=1, groups=groups)
    settings = adder_settings(2, 1, 1, 1, groups, None, 8, (-15.875, 16))  # steps of 1/8, so nothing is lost
    grid = Grid.of(given["x"], settings)
    steps = grid.steps(given["weight"], np.float32)
    x, scale, shift, residual = (given[name] for name in ("x", "scale", "shift", "residual"))

    def fused(*arrays):
        return call(ADDER_FUSED, arrays, FusedSettings.of(settings, True))

    weight, levels = steps / 8, packed_levels(grid, steps, groups)
    expected = run(backend, fused, x, weight, scale, shift, residual, None)
    unread = weight if backend.name == "numpy" else np.full_like(weight, np.nan)
    assert_same_bits(run(backend, fused, x, unread, scale, shift, residual, levels), expected)


def test_the_relu_keeps_nan(backend):
    given = arguments((2, 17, 6, 14), (33, 17, 3, 3), padding=1)
    given["x"][1, 2, 3, 4] = given["residual"][0, 1, 2, 3] = np.nan
    assert_close(
        run(backend, adder_conv2d_fused, **given), oracles.adder_conv2d_fused(**given), equal_nan=True
    )


@pytest.mark.parametrize(
    "change",
    [{"scale": 1.0}, {"shift": np.ones(4)}, {"scale": None}, {"residual": np.ones((3, 5, 6))}, {"relu": 1}],
    ids=lambda change: next(iter(change)),
)
def test_bad_arguments(change):
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        adder_conv2d_fused(**oracles.example("adder_conv2d_fused") | change)
