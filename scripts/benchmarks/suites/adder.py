"""Adder convolution and L1 distance."""

from collections.abc import Iterator
from itertools import product

from ..cases import Call
from ..data import Operand
from ..operators import DIRECTIONS, Layer, cdist, dims

HEADLINE = {
    "A": Layer((256, 16, 32, 32), 16),
    "B": Layer((256, 64, 8, 8), 64),
    "C": Layer((32, 64, 56, 56), 64),
    "D": Layer((32, 256, 14, 14), 256),
    "E": Layer((32, 256, 56, 56), 64, kernel=1),
}
FORMATS = {
    "f32": ("float32", "row-major"),
    "channels-last": ("float32", "channels-last"),
    "f16": ("float16", "row-major"),
    "bf16": ("bfloat16", "row-major"),
}
DEPTHWISE = [  # from MobileNet
    Layer((64, 32, 112, 112), 32, groups=32),
    Layer((64, 144, 56, 56), 144, groups=144),
    Layer((64, 144, 56, 56), 144, stride=2, groups=144),
    Layer((128, 240, 28, 28), 240, kernel=5, groups=240),
    Layer((128, 576, 14, 14), 576, groups=576),
]
DISTANCES = [  # rows of a, rows of b, K
    (8192, 8192, 256),
    (8192, 8192, 3),
    (4096, 4096, 16),
    (1, 262144, 128),
    (262144, 8, 64),
    (64, 64, 65536),
]
MIN_TERMS = 2e8  # below this a launch weighs as much as the arithmetic


def resnet_layers(depth: int) -> list[Layer]:
    """The distinct layers between the stem and the classifier: CIFAR's ResNet-20, or ImageNet's 18 or 50."""
    batch, channels, side, stages = (256, 16, 32, 3) if depth == 20 else (32, 64, 56, 4)
    layers = []
    for stage, width in enumerate([channels * 2**stage for stage in range(stages)]):
        for stride in (2 if stage else 1, 1):  # a stage's later blocks repeat its second
            before, side = (side, side), side // stride
            x, inner = (batch, channels, *before), (batch, width, side, side)
            if depth == 50:
                middle = Layer((batch, width, *before), width, stride=stride)
                block = [Layer(x, width, kernel=1), middle, Layer(inner, 4 * width, kernel=1)]
            else:
                block = [Layer(x, width, stride=stride), Layer(inner, width)]
            if channels != block[-1].filters:
                block.append(Layer(x, block[-1].filters, kernel=1, stride=stride))
            channels = block[-1].filters
            layers += block
    return list(dict.fromkeys(layers))


def cases() -> Iterator[Call]:
    peers = ("eager", "compile", "xla", "cudnn")
    for (key, layer), direction in product(HEADLINE.items(), DIRECTIONS):
        yield Call(f"adder/{key}/{direction}", layer.work(direction), peers, limit=False)

    for (key, layer), direction, form in product(HEADLINE.items(), DIRECTIONS, FORMATS):
        yield Call(
            f"adder-formats/{key}/{direction}/{form}", layer.work(direction, *FORMATS[form]), limit=False
        )

    stem = Layer((32, 3, 224, 224), 64, kernel=7, stride=2)
    layers = dict.fromkeys([*resnet_layers(20), stem, *resnet_layers(18), *resnet_layers(50)])
    for layer, direction in product(layers, DIRECTIONS):
        if layer.terms >= MIN_TERMS:
            yield Call(f"adder-resnet/{layer}/{direction}", layer.work(direction), limit=False)

    for layer, direction in product(DEPTHWISE, DIRECTIONS):
        yield Call(f"adder-depthwise/{layer}/{direction}", layer.work(direction))

    for (p, r, k), operator in product(DISTANCES, ("l1_cdist", "l1_cdist_grad")):
        yield Call(f"cdist/{dims((p, r, k))}/{operator}", cdist(operator, Operand((p, k)), r), ("eager",))
