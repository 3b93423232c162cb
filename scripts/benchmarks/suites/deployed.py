"""Inference of AdderNets, calibrated to 8 bits and fused, beside the CNN as trained and as deployed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from typing import Any

from .. import checks
from ..libraries import Thunk
from ..timing import Builder, Contender
from .networks import INPUTS, VARIANTS, Network, Variant, checked_pass, random_images

FUSED = {
    "ours": Variant("adder", checks.EIGHT_BITS),
    "autocast": Variant("adder", checks.EIGHT_BITS, bfloat16=True),
}


def _calibrated(model: Any, images: Any) -> Any:
    import resnets
    import torch

    from cupyops.torch import calibrate

    torch.optim.swa_utils.update_bn([images], model)
    return calibrate(resnets.fold_batch_norms(model.eval()).to(memory_format=torch.channels_last), [images])


def checked_fused_pass(model: Any, fused: Any, forward: Thunk, bound: float) -> Any:
    """Run `forward`, holding each fused call's output for the first image to the exact layers of `model`."""
    import resnets
    import torch

    from ..peers import eager

    def check(name: str, norm: Any, _: Any, inputs: tuple[Any, ...], y: Any) -> None:
        adder, (x, *residual) = model.get_submodule(name), [tensor[:1].float() for tensor in inputs]
        if bool(residual) != name.endswith(last):
            raise checks.WrongResult(f"{name} is fused with the wrong steps")
        geometry = {key: getattr(adder, key) for key in ("stride", "padding", "dilation", "groups")}
        with checks.exactly():
            sums = eager.adder_conv2d(x, adder.weight, **geometry).view(y[:1].shape)
            expected = norm(sums) + sum(residual)
        checks.compare(y[:1], expected if "downsample" in name else expected.relu(), bound)

    adders, last = resnets.inner_layers(model), "conv3" if hasattr(model.layer1[0], "conv3") else "conv2"
    hooks = [
        fused.get_submodule(f"fused_{name.replace('.', '_')}").register_forward_hook(
            partial(check, name, norm)
        )
        for (name, layer), (_, norm) in pairwise(model.named_modules())
        if layer in adders
    ]
    with torch.no_grad():
        logits = forward()
    for hook in hooks:
        hook.remove()
    return logits


@dataclass(frozen=True)
class Deployed(Network):
    """Statistics and ranges come from a batch of `shape`; `batch` of its images are timed."""

    batch: int = 1

    def contenders(self) -> dict[str, Builder]:
        return {name: partial(self._fused, variant) for name, variant in FUSED.items()} | {
            "cudnn tf32": partial(self._unfolded, VARIANTS["cudnn tf32"]),
            "cudnn bf16": partial(self._inference, VARIANTS["cudnn bf16"], self.batch),
        }

    def pieces(self) -> list[Thunk]:
        stages = range(3 if self.depth == 20 else 4)
        return [partial(self._run_stage, *pair) for pair in product(stages, FUSED.values())]

    def _run_stage(self, stage: int, variant: Variant) -> None:
        """A stage's later blocks repeat its second."""
        from cupyops.torch import fuse

        blocks = self._model(variant)[0].get_submodule(f"layer{stage + 1}")[:2]
        side = self.shape[2] // (1 if self.depth == 20 else 4) >> max(stage - 1, 0)
        x = random_images((self.shape[0], blocks[0].conv1.in_channels, side, side), self.device).relu()
        fused, x = fuse(_calibrated(blocks, x)), x[: self.batch]
        with variant.autocast(self.device):
            fused(x.bfloat16() if variant.bfloat16 else x)

    def _fused(self, variant: Variant) -> Contender:
        from cupyops.torch import fuse

        model, images = self._model(variant)
        fused = fuse(_calibrated(model, images))
        predict = self._predictor(fused, images[: self.batch], variant)
        return self._timed(predict, checked_fused_pass(model, fused, predict, variant.bound))

    def _unfolded(self, variant: Variant) -> Contender:
        import torch

        model, images = self._model(variant)
        torch.optim.swa_utils.update_bn([images], model)
        predict = self._predictor(model.eval(), images[: self.batch], variant)
        return self._timed(predict, checked_pass(model, predict, variant))


def cases() -> Iterator[Deployed]:
    for single, (depth, shape) in product((False, True), INPUTS.items()):
        batch = 1 if single else shape[0]
        name = f"deployed/resnet{depth}/batch{batch}"
        yield Deployed(name, depth, shape, training=False, graph=True, batch=batch, library="torch")
