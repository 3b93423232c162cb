"""The packed kernels on every geometry and tile, forced on layers far too small to choose them."""

import numpy as np
import pytest

from cupyops._plan.tuning import HOPPER
from tests.ops.precision import check_pass, in_format, layer
from tests.oracles import channels_last, shifted

PASSES = ["byte_grid", "word_grid", "float16_terms", "knots", "products"]

pytestmark = [
    pytest.mark.parametrize(
        "backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
    ),
    pytest.mark.usefixtures("every_format"),
]


def check_forced(backend, force, name, wanted, x, weight, layout=np.asarray, dtype="float32", **geometry):
    in_pass = (lambda choice: True) if name == "products" else in_format(name)
    taken = force(lambda choice: in_pass(choice) and wanted(choice))
    check_pass(backend, name, *layer(x, weight, layout, dtype, **geometry), **geometry)
    assert taken or (name == "word_grid" and geometry.get("groups", 1) > 1)


def first_tile(name):
    """Keeping to one tile leaves few kernels to compile."""
    return lambda choice: choice.tile == getattr(HOPPER.packed, name).tiles[0]


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize(
    ("x", "weight", "geometry"),
    [
        ((3, 19, 7, 9), (21, 19, 3, 3), {"padding": 1}),
        ((2, 40, 9, 8), (9, 40, 1, 1), {}),
        ((2, 9, 9, 8), (40, 9, 1, 1), {"stride": 2}),
        ((2, 9, 11, 12), (17, 9, 3, 3), {"stride": 2, "padding": 1}),
        ((2, 3, 15, 14), (12, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((2, 8, 12, 17), (8, 8, 2, 2), {"stride": (5, 3), "padding": 3}),
        ((2, 8, 11, 21), (8, 8, 3, 3), {"dilation": (2, 4), "stride": (3, 2), "padding": 2}),
        ((2, 8, 9, 11), (8, 8, 2, 4), {"dilation": (3, 1), "padding": "same"}),
        ((2, 18, 6, 7), (30, 6, 3, 3), {"groups": 3, "padding": 1}),
        ((12, 9, 7), (10, 12, 3, 3), {"padding": 2}),
        ((3, 10, 70), (11, 10, 5), {"padding": "same"}),
        ((150, 33, 1), (20, 33, 1), {}),
    ],
    ids=str,
)
def test_geometries(backend, force, name, x, weight, geometry):
    check_forced(backend, force, name, first_tile(name), x, weight, **geometry)


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("seed", range(6))
def test_random_geometries(backend, force, name, seed):
    rng = np.random.default_rng(seed)
    batch, channels, filters = rng.integers([2, 5, 5], [4, 40, 40]).tolist()
    kernel, stride, dilation = rng.integers(1, [[5], [4], [3]], (3, 2))
    padding = rng.integers(0, 3, 2)
    size = dilation * (kernel - 1) + rng.integers(8, 16, 2)
    pairs = {"stride": stride, "padding": padding, "dilation": dilation}
    geometry = {key: tuple(pair.tolist()) for key, pair in pairs.items()}
    shapes = (batch, channels, *size.tolist()), (filters, channels, *kernel.tolist())
    check_forced(backend, force, name, first_tile(name), *shapes, **geometry)


@pytest.mark.parametrize(
    ("name", "tile"),
    [(name, tile) for name in PASSES for tile in getattr(HOPPER.packed, name).tiles],
    ids=str,
)
def test_every_tile(backend, force, name, tile):
    """Past the tile's edge on every axis."""
    if name == "products":
        channels, filters, kernel = tile.channels + 4, tile.filters + 4, 3 if tile.m * tile.n <= 4 else 1
    else:
        channels, filters = (36, tile.outputs + 4)[:: 1 if "grid" in name else -1]
        kernel = 3
    shapes = (3, channels, 9, 10), (filters, channels, kernel, kernel)
    check_forced(
        backend, force, name, lambda choice: choice.tile == tile, *shapes, channels_last, padding=kernel // 2
    )


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("stride", [1, 2])
def test_split_sums(backend, force, name, stride):
    def wanted(choice):
        return choice.splits > 2 and first_tile(name)(choice)

    check_forced(backend, force, name, wanted, (3, 70, 13, 12), (66, 70, 3, 3), stride=stride, padding=1)


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [(channels_last, "float16"), (lambda a: shifted(a)[:, ::-1], "float32"), (np.asfortranarray, "float32")],
    ids=["float16", "misaligned_and_reversed", "batch_innermost"],
)
def test_layouts_and_types(backend, force, name, layout, dtype):
    check_forced(
        backend, force, name, first_tile(name), (3, 16, 7, 6), (12, 16, 3, 3), layout, dtype, padding=1
    )


@pytest.mark.parametrize("name", PASSES)
def test_64_bit_offsets(backend, force, name, monkeypatch):
    monkeypatch.setattr("cupyops._kernels.l1.problem.NARROW_OFFSET", 0)
    check_forced(backend, force, name, first_tile(name), (3, 16, 7, 6), (12, 16, 3, 3), stride=2, padding=1)
