"""Small arrays choose other tiles than real layers, so each legal tile is forced, over a ragged problem."""

from itertools import product
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from benchmarks.operators import Layer
from benchmarks.suites.adder import resnet_layers
from benchmarks.suites.geometries import NETWORKS

import cupyops
from cupyops._kernels.l1 import costs
from cupyops._kernels.l1.direct import Direct
from cupyops._kernels.l1.strips import MAX_TAPS
from cupyops._kernels.l1.tiled import Tiled
from tests import emulator, oracles
from tests.oracles import channels_last, check, normal
from tests.runtime.planning import array, plans

FUNCTIONS = (cupyops.adder_conv2d, cupyops.adder_conv2d_grad_input, cupyops.adder_conv2d_grad_weight)
# Each count falls short of a whole tile. Rows of 16 and 12 move in packs; 12 and 7 end in a partial strip.
RAGGED_LAYERS = [
    Layer((2, channels, 3, width * stride), filters, kernel, stride)
    for channels, filters in ((12, 12), (12, 28), (28, 28), (28, 60), (60, 60), (60, 124))
    for kernel, stride, width in product((1, 3), (1, 2), (12, 7, 16, 14))
] + [Layer((1, 3, 5, 24), 60, 7, 2)]
RESNET_LAYERS = [
    Layer((32, 3, 224, 224), 64, 7, 2),
    *resnet_layers(20),
    *resnet_layers(18),
    *resnet_layers(50),
]


class Call(NamedTuple):
    function: object
    layer: Layer
    last: bool

    def shapes(self):
        shapes = self.layer.output_shape, self.layer.shape, self.layer.weight_shape
        return shapes[1:] if self.function is cupyops.adder_conv2d else shapes

    def options(self):
        return {"stride": self.layer.stride, "padding": self.layer.padding}

    def estimates(self):
        """Of every choice that an H100's planner has."""
        *images, weight = self.shapes()
        arrays = [*(array(*shape, last=self.last) for shape in images), array(*weight)]
        found = []

        def record(estimates):
            found.extend(estimates)
            return found[0][1]

        with mock.patch.object(costs, "quickest", record):
            plans(self.function, *arrays, **self.options())
        return found


def calls(layers):
    return [
        Call(function, layer, last) for layer, function, last in product(layers, FUNCTIONS, (False, True))
    ]


def tile_of(call, choice):
    policy = choice.policy._replace(full=False) if "full" in choice.policy._fields else choice.policy
    return f"{call.function.__name__}-{'last' if call.last else 'first'}-{policy.name}".replace(" ", "")


# Each tile, with the smallest call that can take it.
TILES = {
    tile_of(call, choice): call
    for call in reversed(calls(RAGGED_LAYERS))
    for _, choice in call.estimates()
    if "Tile" in choice.policy.name
}


def test_the_resnets_choose_only_tiles_that_are_tested():
    chosen = {tile_of(call, costs.quickest(call.estimates())) for call in calls(RESNET_LAYERS)}
    assert chosen - TILES.keys() == set()


on_kernels = pytest.mark.parametrize(
    "backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def check_forced(backend, monkeypatch, wanted, *args, **kwargs):
    """`check`, with the first choice that is `wanted`, split in two if that is listed."""
    forced = []

    def force(estimates):
        choices = [choice for _, choice in estimates if wanted(choice)]
        forced.append(next((c for c in choices if c.splits == 2), choices[0]))  # a split starts midway
        return forced[0]

    monkeypatch.setattr(costs, "quickest", force)
    monkeypatch.setattr(emulator, "GPU", emulator.H100)
    if backend.name == "gpu":
        from cupyops._bridges.cupy import _prepare
        from cupyops._runtime import compiler

        if compiler.describe_gpu(0).tuning != emulator.H100.tuning:
            pytest.skip("these are an H100's tiles")
        monkeypatch.setattr("cupyops._bridges.cupy._prepare", _prepare.__wrapped__)  # no cached plans
    check(backend, *args, **kwargs)
    assert forced


@on_kernels
@pytest.mark.parametrize("tile", TILES)
def test_forced_tile(backend, monkeypatch, tile):
    call = TILES[tile]
    *images, weight = (normal(shape, seed=seed) for seed, shape in enumerate(call.shapes()))
    arguments = call.function, *map(channels_last if call.last else np.asarray, images), weight
    check_forced(backend, monkeypatch, lambda c: tile_of(call, c) == tile, *arguments, **call.options())


@on_kernels
@pytest.mark.parametrize("kind", [Tiled, Direct])
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((37, 12, 9, 11), (19, 12, 7, 9), {}),  # tiles within one place, and across places and rows
        ((3, 6, 13, 40), (4, 3, 11, 33), {"groups": 2, "padding": (0, 1)}),
        ((33, 9, 15, 21), (5, 9, 4, 6), {"stride": (2, 3), "dilation": (4, 3)}),
        ((2, 9, 1, 900), (3, 9, 1, 850), {"stride": 2}),
    ],
    ids=str,
)
def test_taps_that_reach_no_pixel_are_skipped(backend, monkeypatch, kind, x, weight, options):
    x, weight = normal(x), normal(weight, seed=1)
    g = normal(oracles.adder_conv2d(x, weight, **options).value.shape, seed=2)
    arguments = cupyops.adder_conv2d_grad_input, g, x, weight
    check_forced(backend, monkeypatch, lambda c: type(c) is kind and c.problem.trimmed, *arguments, **options)


@on_kernels
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (cupyops.adder_conv2d, [(1, 1, 50, 90), (1, 1, 5, 32)]),
        (cupyops.adder_conv1d, [(2, 2, 1500), (2, 2, 71)]),
        (cupyops.adder_conv2d_grad_input, [(2, 5, 30, 40), (2, 2, 33, 60), (5, 2, 4, 21)]),
    ],
)
def test_long_chunks_of_taps(backend, monkeypatch, function, shapes):
    arguments = function, *(normal(shape, seed=seed) for seed, shape in enumerate(shapes))
    check_forced(backend, monkeypatch, lambda c: c.policy.strip.taps > MAX_TAPS, *arguments)


@on_kernels
@pytest.mark.parametrize("threads", [8, 32])
def test_threads_that_divide_the_channels_of_a_window(backend, monkeypatch, threads):
    x, weight = channels_last(normal((2, 37, 5, 11))), normal((2, 37, 3, 3), seed=1)
    arguments = cupyops.adder_conv2d, x, weight, None, 1, 1
    check_forced(
        backend, monkeypatch, lambda c: type(c) is Direct and c.policy.task_threads == threads, *arguments
    )


@pytest.mark.parametrize("layer", NETWORKS["large-filters"], ids=str)
def test_the_input_gradient_of_a_large_filter_skips_idle_taps(layer):
    function = getattr(cupyops, f"adder_conv{len(layer.shape) - 2}d_grad_input")
    problem = costs.quickest(Call(function, layer, False).estimates()).problem
    assert problem.trimmed or problem.one_tap
