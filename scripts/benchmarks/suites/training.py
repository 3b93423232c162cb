"""A whole training step of an AdderNet, beside the same network with nn.Conv2d at PyTorch's defaults."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product

from ..cases import Record, record
from ..libraries import Thunk
from ..operators import DIRECTIONS
from ..timing import Contender, measure
from .adder import resnet_layers

INPUTS = {20: (256, 3, 32, 32), 50: (32, 3, 224, 224)}


def _training_step(depth: int, layer: str) -> Thunk:
    import resnets
    import torch

    model = {20: resnets.resnet20, 50: resnets.resnet50}[depth](layer).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
    images = torch.randn(INPUTS[depth], device="cuda")
    labels = torch.randint(10, images.shape[:1], device="cuda")

    def step() -> None:
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()  # last, so that the gradients count towards the step's memory

    return step


@dataclass(frozen=True)
class TrainingStep:
    name: str
    depth: int
    graph: bool
    library = "torch"

    def warm_ups(self, chosen_peers: Collection[str]) -> list[Thunk]:
        works = [layer.work(direction) for layer, direction in product(resnet_layers(self.depth), DIRECTIONS)]
        rescaled = [
            replace(w, options={**w.options, "eta": 0.2}) if "weight" in w.operator else w for w in works
        ]
        return [work.run_once for work in rescaled]

    def run(self, chosen_peers: Collection[str]) -> Record:
        contenders = {
            name: Contender(_training_step(self.depth, layer), library="torch", wall_clock=not self.graph)
            for name, layer in (("ours", "adder"), ("baseline", "conv"))
        }
        # Several steps to a sample, so that the host runs ahead of the device as it does in training.
        return record(measure(contenders, budget=0.1 if self.graph else 0.5))


def cases() -> Iterator[TrainingStep]:
    yield TrainingStep("training/resnet20/eager", 20, graph=False)
    yield TrainingStep("training/resnet20/graph", 20, graph=True)
    yield TrainingStep("training/resnet50/eager", 50, graph=False)
