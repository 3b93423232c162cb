"""Small arrays choose other tiles than real layers, so each legal tile is forced, over a ragged problem."""

from itertools import product
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from benchmarks.operators import Layer
from benchmarks.suites.adder import resnet_layers

import cupyops
from cupyops._kernels.l1 import costs
from tests import emulator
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
        return {"stride": self.layer.stride, "padding": self.layer.kernel // 2}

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


@pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("tile", TILES)
def test_forced_tile(backend, monkeypatch, tile):
    call, forced = TILES[tile], []
    *images, weight = (normal(shape, seed=seed) for seed, shape in enumerate(call.shapes()))
    images = map(channels_last if call.last else np.asarray, images)

    def force(estimates):
        choices = {choice.splits: choice for _, choice in estimates if tile_of(call, choice) == tile}
        forced.append(choices.get(2, choices[1]))  # two splits reach the code that starts midway
        return forced[0]

    monkeypatch.setattr(costs, "quickest", force)
    monkeypatch.setattr(emulator, "GPU", emulator.H100)
    if backend.name == "gpu":
        from cupyops._bridges.cupy import _prepare
        from cupyops._runtime import compiler

        if compiler.describe_gpu(0).tuning != emulator.H100.tuning:
            pytest.skip("these are an H100's tiles")
        monkeypatch.setattr("cupyops._bridges.cupy._prepare", _prepare.__wrapped__)  # no cached plans
    check(backend, call.function, *images, weight, **call.options())
    assert forced
