"""ResNets whose inner layers are adders, and their twins with ordinary convolutions.

As in the AdderNet paper, the first layer and the classifier stay ordinary convolutions and a BatchNorm
follows every layer. The parameters have the names of the published checkpoints.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from cupyops.torch import AdderConv2d

LAYERS: dict[str, type[nn.Module]] = {"adder": AdderConv2d, "conv": nn.Conv2d}


MakeLayer = Callable[..., nn.Module]  # of inputs, outputs, kernel size and, optionally, stride


def layer_maker(kind: str, bits: int | None) -> MakeLayer:
    options = {} if bits is None else {"bits": bits}

    def make(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
        return LAYERS[kind](inputs, outputs, kernel, stride, padding=kernel // 2, bias=False, **options)

    return make


def _shortcut(layer: MakeLayer, inputs: int, outputs: int, stride: int) -> nn.Module:
    if inputs == outputs and stride == 1:
        return nn.Identity()
    return nn.Sequential(layer(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, layer: MakeLayer, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = layer(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = layer(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(layer, inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        return torch.relu_(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    def __init__(self, layer: MakeLayer, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // 4
        self.conv1, self.bn1 = layer(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = layer(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = layer(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(layer, inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        return torch.relu_(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(nn.Sequential):
    """`stem`, a stage for each (output channels, blocks) pair, and a classifier."""

    def __init__(
        self,
        layer: MakeLayer,
        block: type[nn.Module],
        stem: nn.Conv2d,
        pool: nn.Module,
        stages: Sequence[tuple[int, int]],
        classes: int,
    ) -> None:
        super().__init__()
        channels = stem.out_channels
        self.conv1, self.bn1, self.relu, self.pool = (
            stem,
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            pool,
        )
        for index, (outputs, blocks) in enumerate(stages):
            first = block(layer, channels, outputs, 2 if index else 1)
            rest = [block(layer, outputs, outputs, 1) for _ in range(blocks - 1)]
            self.add_module(f"layer{index + 1}", nn.Sequential(first, *rest))
            channels = outputs
        self.average = nn.AdaptiveAvgPool2d(1)
        self.fc, self.bn2 = nn.Conv2d(channels, classes, 1, bias=False), nn.BatchNorm2d(classes)
        self.flatten = nn.Flatten()


def resnet20(kind: str = "adder", channels: int = 3, classes: int = 10, bits: int | None = None) -> ResNet:
    """For 32x32 images."""
    stem, stages = nn.Conv2d(channels, 16, 3, padding=1, bias=False), [(16, 3), (32, 3), (64, 3)]
    return ResNet(layer_maker(kind, bits), BasicBlock, stem, nn.Identity(), stages, classes)


def _imagenet_stem(channels: int) -> tuple[nn.Conv2d, nn.Module]:
    return nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False), nn.MaxPool2d(3, 2, padding=1)


def resnet18(kind: str = "adder", channels: int = 3, classes: int = 1000, bits: int | None = None) -> ResNet:
    """For 224x224 images."""
    stages = [(64, 2), (128, 2), (256, 2), (512, 2)]
    return ResNet(layer_maker(kind, bits), BasicBlock, *_imagenet_stem(channels), stages, classes)


def resnet50(kind: str = "adder", channels: int = 3, classes: int = 1000, bits: int | None = None) -> ResNet:
    """For 224x224 images."""
    stages = [(256, 3), (512, 4), (1024, 6), (2048, 3)]
    return ResNet(layer_maker(kind, bits), Bottleneck, *_imagenet_stem(channels), stages, classes)


def inner_layers(model: ResNet) -> list[Any]:
    """The adders, or the convolutions that stand in their places."""
    kinds = tuple(LAYERS.values())
    return [m for name, m in model.named_modules() if name.startswith("layer") and isinstance(m, kinds)]


def fold_batch_norms(model: ResNet) -> ResNet:
    """Fold each BatchNorm into the ordinary convolution before it, in place. An adder cannot take one."""
    for parent in list(model.modules()):
        for (name, layer), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(layer, norm))
                setattr(parent, norm_name, nn.Identity().eval())
    return model
