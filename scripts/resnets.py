"""ResNets whose inner layers are adders, and their twins with ordinary convolutions.

As in the AdderNet paper, the first layer and the classifier stay ordinary convolutions and a BatchNorm
follows every layer. The parameters have the names of the published checkpoints.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cupyops.torch import AdderConv2d

LAYERS: dict[str, type[nn.Module]] = {"adder": AdderConv2d, "conv": nn.Conv2d}


def _layer(kind: str, inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return LAYERS[kind](inputs, outputs, kernel, stride=stride, padding=kernel // 2, bias=False)


def _shortcut(kind: str, inputs: int, outputs: int, stride: int) -> nn.Module:
    if inputs == outputs and stride == 1:
        return nn.Identity()
    return nn.Sequential(_layer(kind, inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, kind: str, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _layer(kind, inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _layer(kind, outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(kind, inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        return torch.relu_(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    def __init__(self, kind: str, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // 4
        self.conv1, self.bn1 = _layer(kind, inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _layer(kind, width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = _layer(kind, width, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(kind, inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        return torch.relu_(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(nn.Sequential):
    """`stem`, a stage for each (output channels, blocks) pair, and a classifier."""

    def __init__(
        self,
        kind: str,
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
            first = block(kind, channels, outputs, 2 if index else 1)
            rest = [block(kind, outputs, outputs, 1) for _ in range(blocks - 1)]
            self.add_module(f"layer{index + 1}", nn.Sequential(first, *rest))
            channels = outputs
        self.average = nn.AdaptiveAvgPool2d(1)
        self.fc, self.bn2 = nn.Conv2d(channels, classes, 1, bias=False), nn.BatchNorm2d(classes)
        self.flatten = nn.Flatten()


def resnet20(kind: str = "adder", channels: int = 3, classes: int = 10) -> ResNet:
    """For 32x32 images."""
    stem = nn.Conv2d(channels, 16, 3, padding=1, bias=False)
    return ResNet(kind, BasicBlock, stem, nn.Identity(), [(16, 3), (32, 3), (64, 3)], classes)


def resnet50(kind: str = "adder", channels: int = 3, classes: int = 1000) -> ResNet:
    """For 224x224 images."""
    stem, pool = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False), nn.MaxPool2d(3, 2, padding=1)
    return ResNet(kind, Bottleneck, stem, pool, [(256, 3), (512, 4), (1024, 6), (2048, 3)], classes)
