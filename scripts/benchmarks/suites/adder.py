"""Single adder layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from ..cases import Call, Case
from ..operators import DIRECTIONS, Layer
from ..peers import XLA_FORMS
from ..timing import Builder
from .limits import LARGE_TERMS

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


def resnet_layers(depth: int) -> list[Layer]:
    """The distinct layers between the stem and the classifier: CIFAR's ResNet-20, or ImageNet's 18 or 50."""
    batch, channels, side, stages = {20: (256, 16, 32, 3), 18: (64, 64, 56, 4), 50: (32, 64, 56, 4)}[depth]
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


@dataclass(frozen=True)
class BothLayouts(Case):
    """The contenders of a channels-last call, and those of a channels-first one with " first" added."""

    last: Call
    first: Call

    def contenders(self) -> dict[str, Builder]:
        first = {f"{name} first": build for name, build in self.first.contenders().items()}
        return self.last.contenders() | first


def _with_fewer_bits(
    name: str, layer: Layer, direction: str, layout: str, peers: tuple[str, ...] = ()
) -> Call:
    return Call(name, layer.work(direction, layout=layout).as_trained(), peers, limit=False, bits=(16, 8))


def cases() -> Iterator[Case]:
    for direction, (key, layer) in product(DIRECTIONS, HEADLINE.items()):
        name, cudnn = f"precision/{key}/{direction}", ("cudnn bf16",) if direction == "grad_weight" else ()
        calls = (
            _with_fewer_bits(name, layer, direction, order, cudnn) for order in ("channels-last", "row-major")
        )
        yield BothLayouts(name, *calls, facts={"terms": layer.terms})

    for key, layer in HEADLINE.items():
        for title, work in (("forward", layer.work("forward")), ("both-gradients", layer.both_gradients())):
            yield Call(f"adder/{key}/{title}", work, ("eager", "compile", *XLA_FORMS), limit=False)

    for key, layer in HEADLINE.items():
        work = layer.work("grad_weight", layout="channels-last")
        yield Call(f"weight-gradient/{key}", work, ("cudnn float32", "cudnn tf32", "cudnn bf16"), limit=False)


def further_cases() -> Iterator[Call]:
    layers = dict.fromkeys(layer for depth in (20, 18, 50) for layer in resnet_layers(depth))
    for layer, direction in product(layers, DIRECTIONS):
        yield _with_fewer_bits(f"precision-resnet/{layer}/{direction}", layer, direction, "channels-last")

    for (key, layer), direction, form in product(HEADLINE.items(), DIRECTIONS, FORMATS):
        yield Call(
            f"adder-formats/{key}/{direction}/{form}", layer.work(direction, *FORMATS[form]), limit=False
        )

    stem = Layer((32, 3, 224, 224), 64, kernel=7, stride=2)
    for layer, direction in product([stem, *layers], DIRECTIONS):
        if layer.terms >= LARGE_TERMS:
            yield Call(f"adder-resnet/{layer}/{direction}", layer.work(direction), limit=False)

    for layer, direction in product(DEPTHWISE, DIRECTIONS):
        yield Call(f"adder-depthwise/{layer}/{direction}", layer.work(direction))
