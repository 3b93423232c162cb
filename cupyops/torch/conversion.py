"""From an ordinary CNN to an AdderNet."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from cupyops._arguments import real
from cupyops._ops.adder.settings import precision
from cupyops.torch.adders import AdderConv, AdderConv1d, AdderConv2d
from cupyops.torch.modules import check_model, computes_as, describe

_GEOMETRY = "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"


def convert(
    model: nn.Module, *, skip: Iterable[str] = (), bits: int | None = None, eta: float | None = 0.2
) -> nn.Module:
    """Replace each `nn.Conv1d` and `nn.Conv2d` with a freshly initialised adder layer, in place.

    A new layer has the old one's geometry, bias or none, device, dtype, memory format and training flag, but
    not its hooks, pruning or parametrizations. Shared modules and tied weights stay so. Make the optimizer
    afterwards.

    Parameters
    ----------
    model : torch.nn.Module
    skip : iterable of str
        Modules to leave, with all under them, by their names in `model.named_modules()`.
    bits, eta
        For every new layer, as for `AdderConv2d`.

    Returns
    -------
    torch.nn.Module
        `model`; or the new layer, if `model` is itself a convolution.

    Raises
    ------
    ValueError
        For an unknown name, and for a convolution that has a `forward` of its own, is still lazy, or is
        inside `DistributedDataParallel`. Nothing has then changed.

    Examples
    --------
    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))
    >>> [type(module).__name__ for module in convert(model, skip=["0"])]
    ['Conv2d', 'ReLU', 'AdderConv2d']
    """
    check_model(model)
    bits, eta = precision(bits, None)[0], None if eta is None else real("eta", eta, 0.0)
    named = dict(model.named_modules(remove_duplicate=False))
    skipped: set[nn.Module] = set()
    for name in [skip] if isinstance(skip, str) else skip:
        if not isinstance(name, str):
            raise TypeError(f"skip must hold names of modules, not a {type(name).__name__}")
        if name not in named:
            children = ", ".join(child for child, _ in model.named_children()) or "none"
            raise ValueError(f"skip names {name!r}, which is not in the model; its children are: {children}")
        skipped.update(named[name].modules())

    chosen = {n: m for n, m in named.items() if isinstance(m, nn.Conv1d | nn.Conv2d) and m not in skipped}
    wrappers = [m for m in named.values() if isinstance(m, nn.parallel.DistributedDataParallel)]
    distributed = {module for wrapper in wrappers for module in wrapper.modules()}
    for name, conv in chosen.items():
        if not computes_as(conv, nn.Conv1d, nn.Conv2d):
            problem = "an adder would lose its own forward; replace it yourself, or name it in skip"
        elif any(map(nn.parameter.is_lazy, conv.parameters())):
            problem = "it has no shape yet; run one batch through the model first"
        elif conv in distributed:
            problem = "DistributedDataParallel would not see the new weights; convert first, then wrap"
        else:
            continue
        raise ValueError(f"cannot convert {describe(name, conv)}: {problem}")

    adders = {conv: _adder_like(conv, bits, eta) for conv in dict.fromkeys(chosen.values())}
    _tie(adders)
    for name, conv in chosen.items():
        if name:
            parent, _, attribute = name.rpartition(".")
            setattr(named[parent], attribute, adders[conv])
    return adders[chosen[""]] if "" in chosen else model


def _adder_like(conv: Any, bits: int | None, eta: float | None) -> AdderConv:
    weight = conv.weight
    stored = next(conv.parameters(), weight)  # a pruned weight lags behind `to()` until the next call
    adder = (AdderConv1d if isinstance(conv, nn.Conv1d) else AdderConv2d)(
        **{name: getattr(conv, name) for name in _GEOMETRY},
        bias=conv.bias is not None,
        padding_mode=conv.padding_mode,
        eta=eta,
        bits=bits,
        device=stored.device,
        dtype=stored.dtype,
    )
    if weight.is_contiguous(memory_format=torch.channels_last) and weight.stride() != adder.adder.stride():
        adder.adder.data = adder.adder.data.to(memory_format=torch.channels_last)
    return adder.train(conv.training)


def _tie(adders: dict[Any, AdderConv]) -> None:
    """Give layers one parameter where their convolutions had one."""
    successors: dict[nn.Parameter, nn.Parameter] = {}
    for conv, adder in adders.items():
        for name, parameter in conv.named_parameters(recurse=False):
            if new_name := {"weight": "adder", "bias": "b"}.get(name):
                setattr(adder, new_name, successors.setdefault(parameter, getattr(adder, new_name)))
