"""Fixing each adder's grid from sample batches."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cupyops._arguments import integer
from cupyops._bridges.torch import private
from cupyops._ops.adder.settings import GRID_BITS, precision
from cupyops.torch.adders import Adder
from cupyops.torch.modules import check_model


def calibrate(model: nn.Module, batches: Iterable[Any], bits: int = 8) -> nn.Module:
    """Fix each adder layer's `bits` and `x_range`, in place, so that no result depends on its batch.

    A layer's range is that of the finite values it receives while the model runs in evaluation mode and
    unrounded, so neither the batches' sizes nor an earlier calibration changes it. Later values outside it
    are clipped. BatchNorm statistics and training flags stay as they were, and after an error so does all
    else. A layer that no batch reaches is left alone, with a warning.

    Parameters
    ----------
    model : torch.nn.Module
    batches : iterable
        Inputs, or `(input, label)` pairs as a `DataLoader` gives them. Tensors are moved to the device of
        the model's first parameter.
    bits : int
        From 2 to 8.

    Returns
    -------
    torch.nn.Module
        `model`. Its state dict now holds both settings, and restores them into a freshly built model.

    Examples
    --------
    >>> from cupyops.torch import AdderLinear
    >>> layer = calibrate(AdderLinear(2, 3), [torch.tensor([[0.5, 4.0]]), torch.tensor([[-1.0, 2.0]])])
    >>> layer.bits, layer.x_range
    (8, (-1.0, 4.0))
    """
    check_model(model)
    bits = integer("bits", bits, GRID_BITS[0], GRID_BITS[-1])
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, Adder)}
    if not names:
        raise ValueError("the model has no adder layer to calibrate; calibrate after convert and before fuse")
    device = next((parameter.device for parameter in model.parameters()), None)
    with _evaluating(model), _observing(names) as extremes, torch.no_grad():
        for batch in batches:
            x = batch[0] if isinstance(batch, tuple | list) and batch else batch
            if not isinstance(x, Tensor):
                model(x)
            elif x.numel():
                model(x.to(device))

    grids = {layer: precision(bits, (min(seen), max(seen))) for layer, seen in extremes.items() if seen}
    if not grids:
        raise ValueError("no finite value reached an adder layer; batches is empty, or already used up")
    if missed := [name for layer, name in names.items() if layer not in grids]:
        warnings.warn(f"no finite value reached {', '.join(missed)}: left uncalibrated", stacklevel=2)
    for layer, grid in grids.items():
        layer.bits, layer.x_range = grid
    return model


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    flags = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        model.train(flags[model])
        for module, flag in flags.items():
            module.training = flag


@contextmanager
def _observing(layers: Iterable[Adder]) -> Iterator[dict[Adder, list[float]]]:
    """A hook would see the wrong input where a subclass prepares it, and none where `forward` is called."""
    grids = {layer: (layer.bits, layer.x_range) for layer in layers}
    extremes: dict[Adder, list[float]] = {layer: [] for layer in grids}
    try:
        for layer, seen in extremes.items():
            layer.bits, layer.x_range, layer._observer = None, None, partial(_note_extremes, seen)
        yield extremes
    finally:
        for layer, grid in grids.items():
            layer.bits, layer.x_range = grid
            vars(layer).pop("_observer", None)


@private.never_compiled
def _note_extremes(seen: list[float], x: Tensor) -> None:
    """It only appends, since DataParallel's threads share the list."""
    finite = x.isfinite()
    if finite.any():
        seen.extend(float(value) for value in x.where(finite, 0).aminmax())  # every grid holds 0 anyway
