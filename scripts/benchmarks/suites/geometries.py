"""Layers of real networks that nothing was tuned on, and corners that are easy to get slow."""

from collections.abc import Iterator
from itertools import product

from ..cases import Call
from ..data import Operand
from ..operators import DIRECTIONS, Layer, elementwise, label
from .limits import ranked

NETWORKS = {
    "vgg16": [
        Layer((16, 3, 224, 224), 64),
        Layer((16, 64, 224, 224), 64),
        Layer((16, 64, 112, 112), 128),
        Layer((16, 256, 56, 56), 256),
        Layer((16, 512, 14, 14), 512),
    ],
    "mobilenet2": [
        Layer((64, 32, 112, 112), 32, groups=32),
        Layer((64, 32, 112, 112), 16, kernel=1),
        Layer((64, 96, 112, 112), 96, stride=2, groups=96),
        Layer((64, 24, 56, 56), 144, kernel=1),
        Layer((64, 144, 56, 56), 24, kernel=1),
        Layer((64, 384, 14, 14), 384, groups=384),
        Layer((64, 576, 14, 14), 96, kernel=1),
        Layer((64, 320, 7, 7), 1280, kernel=1),
    ],
    "unet": [
        Layer((2, 1, 572, 572), 64, padded=False),
        Layer((2, 128, 282, 282), 128, padded=False),
        Layer((2, 1024, 30, 30), 1024, padded=False),
        Layer((2, 64, 388, 388), 2, kernel=1),
    ],
    "audio": [
        Layer((32, 1, 64000), 512, kernel=10, stride=5, padded=False),
        Layer((8, 512, 6399), 512, stride=2, padded=False),
        Layer((32, 1, 32000), 128, kernel=80, stride=4, padded=False),
        Layer((8, 64, 16000), 128, kernel=2, dilation=256, padded=False),
        Layer((16, 80, 3000), 384),
    ],
    "transformer": [
        Layer((4096, 768, 1), 2304, kernel=1),
        Layer((4096, 3072, 1), 768, kernel=1),
        Layer((197, 768, 1), 3072, kernel=1),
        Layer((8, 4096, 1), 4096, kernel=1),
    ],
    "large-filters": [
        Layer((128, 512, 7, 7), 1024, kernel=7, padded=False),
        Layer((64, 128, 9, 9), 256, kernel=7, padded=False),
        Layer((32, 32, 30, 30), 32, kernel=15, padded=False),
        Layer((1, 256, 22, 22), 256, kernel=21, padded=False),
        Layer((256, 16, 1024), 256, kernel=1024, padded=False),
        Layer((16, 8, 4100), 64, kernel=4000, padded=False),
        Layer((1, 1, 200000), 1, kernel=199000, padded=False),
    ],
    "few-filters": [
        Layer((1, 1, 1080, 1920), 1, kernel=32, padded=False),
        Layer((1, 3, 1080, 1920), 2, kernel=16, padded=False),
        Layer((16, 64, 256, 256), 3),
        Layer((4, 1, 1000000), 1, kernel=511),
    ],
}
WINDOWS = (11, 16, 33, 101, 511, 2560)


def cases() -> Iterator[Call]:
    for (network, layers), direction in product(NETWORKS.items(), DIRECTIONS):
        for layer in layers:
            yield ranked(f"geometries/{network}/{layer}/{direction}", layer.work(direction))

    forms = product(("lrn", "lrn_grad"), ("float32", "float16"), ("row-major", "channels-last"), WINDOWS)
    for operator, dtype, layout, size in forms:
        x = Operand((32, 2048, 28, 28), dtype, layout)
        yield Call(f"lrn-windows/{operator}/{label(x)}/{size}", elementwise(operator, x, size=size))
