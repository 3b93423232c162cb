"""Whole AdderNets beside the same networks with nn.Conv2d: a training step, and inference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from .. import checks
from ..cases import Case
from ..libraries import Thunk
from ..operators import Layer
from ..timing import Builder, Contender
from .adder import resnet_layers

INPUTS = {20: (256, 3, 32, 32), 18: (64, 3, 224, 224), 50: (32, 3, 224, 224)}


class Variant(NamedTuple):
    kind: str  # of `resnets.LAYERS`
    bound: float  # on each layer's error
    bfloat16: bool = False
    bits: int | None = None

    def autocast(self, device: str) -> Any:
        import torch

        return torch.autocast(device, torch.bfloat16, enabled=self.bfloat16)


VARIANTS = {
    "ours": Variant("adder", checks.FLOAT32),
    "autocast": Variant("adder", checks.SIXTEEN_BITS, bfloat16=True),
    "bits=8": Variant("adder", checks.EIGHT_BITS, bits=8),
    "cudnn tf32": Variant("conv", checks.FLOAT32),
    "cudnn bf16": Variant("conv", checks.SIXTEEN_BITS, bfloat16=True),
}


def random_images(shape: tuple[int, ...], device: str) -> Any:
    import torch

    return torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)


@dataclass(frozen=True)
class _LayerPass:
    layer: Layer
    variant: Variant

    def __call__(self) -> None:
        import resnets
        import torch

        layer, make = self.layer, resnets.layer_maker("adder", self.variant.bits)
        module = make(layer.shape[1], layer.filters, layer.kernel, layer.stride)
        module.to("cuda").to(memory_format=torch.channels_last)
        with self.variant.autocast("cuda"):
            y = module(random_images(layer.shape, "cuda").requires_grad_())
        y.backward(torch.randn_like(y))


def checked_pass(model: Any, forward: Thunk, variant: Variant) -> Any:
    """Run `forward`, holding each inner layer's output for the first image to its formula.

    The logits cannot be compared instead, as an untrained network magnifies every rounding.
    """
    import resnets
    import torch

    from ..peers import eager

    def check(layer: Any, inputs: tuple[Any, ...], y: Any) -> None:
        x, weight = inputs[0][:1].float(), layer.weight.float()
        geometry = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
        with checks.exactly():
            if variant.kind == "adder":
                expected = eager.adder_conv2d(x, weight, **geometry)
            else:
                expected = torch.conv2d(
                    x, weight, layer.bias if layer.bias is None else layer.bias.float(), **geometry
                )
        checks.compare(y[:1], expected, variant.bound, centred=variant.kind == "adder")

    hooks = [layer.register_forward_hook(check) for layer in resnets.inner_layers(model)]
    with torch.no_grad():
        logits = forward()
    for hook in hooks:
        hook.remove()
    return logits


@dataclass(frozen=True)
class Network(Case):
    depth: int
    shape: tuple[int, ...]
    training: bool
    graph: bool
    device: str = "cuda"

    def contenders(self) -> dict[str, Builder]:
        build = self._training_step if self.training else self._inference
        return {name: partial(build, variant) for name, variant in VARIANTS.items()}

    def pieces(self) -> list[Thunk]:
        adders = [variant for variant in VARIANTS.values() if variant.kind == "adder"]
        return [_LayerPass(*pair) for pair in product(resnet_layers(self.depth), adders)]

    def _model(self, variant: Variant) -> tuple[Any, Any]:
        import resnets
        import torch

        torch.manual_seed(0)
        with torch.device(self.device):
            model = getattr(resnets, f"resnet{self.depth}")(variant.kind, bits=variant.bits)
        return model.to(memory_format=torch.channels_last), random_images(self.shape, self.device)

    def _training_step(self, variant: Variant) -> Contender:
        import resnets
        import torch

        model, images = self._model(variant)
        labels = torch.randint(10, self.shape[:1], device=self.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)

        def loss() -> Any:
            with variant.autocast(self.device):
                return torch.nn.functional.cross_entropy(model(images), labels)

        def step() -> Any:
            value = loss()
            value.backward()
            optimizer.step()
            optimizer.zero_grad()  # last, so that the gradients count towards the step's memory
            return value.detach()

        first = float(checked_pass(model, loss, variant))

        def check(last: Any) -> None:
            # It need not fall: over its first steps, a deep network's loss goes either way.
            if not 0 < abs(float(last) - first) < math.inf:
                raise checks.WrongResult(f"the steps took the loss from {first} to {float(last)}")
            loss().backward()
            largest = torch.stack([layer.weight.grad.abs().max() for layer in resnets.inner_layers(model)])
            optimizer.zero_grad()
            if not (largest.isfinite() & (largest > 0)).all():
                raise checks.WrongResult("a gradient is zero or not finite")

        return Contender(step, library="torch", wall_clock=not self.graph, check=check)

    def _inference(self, variant: Variant, batch: int | None = None) -> Contender:
        import resnets
        import torch

        model, images = self._model(variant)
        # With a fresh BatchNorm's statistics, every ReLU after an adder would give zeros.
        with variant.autocast(self.device):
            torch.optim.swa_utils.update_bn([images], model)
        resnets.fold_batch_norms(model.eval()).to(memory_format=torch.channels_last)
        if variant.kind == "conv" and variant.bfloat16:  # cast once, where autocast would on every call
            model, images, variant = model.bfloat16(), images.bfloat16(), variant._replace(bfloat16=False)
        predict = self._predictor(model, images[:batch], variant)
        return self._timed(predict, checked_pass(model, predict, variant))

    def _predictor(self, model: Any, images: Any, variant: Variant) -> Thunk:
        import torch

        @torch.no_grad()
        def predict() -> Any:
            with variant.autocast(self.device):
                return model(images)

        return predict

    def _timed(self, predict: Thunk, checked_logits: Any) -> Contender:
        check = partial(checks.compare, expected=checked_logits.float(), bound=checks.SIXTEEN_BITS)
        return Contender(predict, library="torch", wall_clock=not self.graph, check=check)


def cases() -> Iterator[Network]:
    for graph, training, (depth, shape) in product((True, False), (True, False), INPUTS.items()):
        name = f"{'training' if training else 'inference'}/resnet{depth}/{'graph' if graph else 'eager'}"
        # An eager sample has several steps, so that the host runs ahead of the device as it does in use.
        budget = 0.05 if graph else 0.4 if training else 0.15
        yield Network(
            name,
            depth,
            shape,
            training,
            graph,
            library="torch",
            budget=budget,
            keeps_memory=graph and training,
        )
