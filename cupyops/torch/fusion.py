"""Finding, in a model's graph, each adder with the BatchNorm, addition and ReLU after it."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from cupyops.torch.adders import AdderConv1d, AdderConv2d, AdderLinear
from cupyops.torch.folding import FoldedAdder
from cupyops.torch.modules import check_model, computes_as, describe
from cupyops.torch.tracing import NORMS, has_hooks, in_place, traced_copy, unwrapped

_ADDERS = AdderConv1d, AdderConv2d, AdderLinear
_IDLE = nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d  # in evaluation, they return their input
# A node's target is a function, or the name of a method.
_RELUS = torch.relu, torch.relu_, nn.functional.relu, "relu", "relu_"
_ADDITIONS = operator.add, torch.add, "add", "add_"


def fuse(model: nn.Module) -> nn.Module:
    """A copy for inference, in which each adder, with the BatchNorm, addition and ReLU after it, is one call.

    Any of the three may be missing. A value with a second reader is kept, and all that cannot be fused runs
    as before: so does a module with hooks or a subclass's own `forward`. Under autocast, results after a
    BatchNorm keep their input's 16 bits.

    Parameters
    ----------
    model : torch.nn.Module
        In evaluation mode; it is not changed. `DataParallel`, `DistributedDataParallel` and `torch.compile`
        are taken off. An argument of its `forward` that defaults to None, True or False is fixed at that.

    Returns
    -------
    torch.fx.GraphModule
        It shares no tensor with `model`, and has no gradients.

    Raises
    ------
    ValueError
        If a module is in training mode, or `torch.fx` cannot trace the model. The message says where.

    Examples
    --------
    >>> model = nn.Sequential(AdderConv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    >>> [type(module).__name__ for module in fuse(model).children()]
    ['FoldedAdder']
    """
    check_model(model)
    model = unwrapped(model)
    for name, module in model.named_modules():
        if module.training:
            raise ValueError(f"{describe(name, module)} is in training mode; call model.eval() before fuse")
    traced = traced_copy(model)
    for node in list(traced.graph.nodes):
        if _plain_module(node, *_IDLE) is not None and node.args:
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
    for node in list(traced.graph.nodes):
        if _plain_module(node, *_ADDERS) is not None:
            _fuse_from(traced, node)
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced.eval()


def _fuse_from(traced: fx.GraphModule, start: fx.Node) -> None:
    adder, x = _plain_module(start, *_ADDERS), _input(start)
    chain, place, norm, operands = [start], start, None, [x]
    if (node := _sole_reader(start)) and (norm := _norm_of(adder, node)) is not None:
        chain.append(node)
    other = (node := _sole_reader(chain[-1])) and _addend(node, chain[-1])
    # The call has to wait for the residual, so it reads x later than the adder did.
    if other and not any(_may_write(between) for between in _between(start, node) if between not in chain):
        chain, place, operands = [*chain, node], node, [x, other]
    if relu := bool((node := _sole_reader(chain[-1])) and _is_relu(node)):
        chain.append(node)

    name = f"fused_{start.name}"
    while hasattr(traced, name):
        name += "_"
    traced.add_module(name, FoldedAdder(adder, norm, relu))
    with traced.graph.inserting_before(place):
        chain[-1].replace_all_uses_with(traced.graph.call_module(name, tuple(operands)))
    for node in reversed(chain):
        traced.graph.erase_node(node)


def _module(node: fx.Node) -> Any:
    owner: Any = node.graph.owning_module
    return owner.get_submodule(node.target) if node.op == "call_module" else None


def _plain_module(node: fx.Node, *classes: type[nn.Module]) -> Any:
    """The module that the node calls, if the call does just what one of these classes does."""
    module = _module(node)
    return module if module is not None and computes_as(module, *classes) and not has_hooks(module) else None


def _calls(node: fx.Node, targets: tuple[Any, ...]) -> bool:
    return node.op in ("call_function", "call_method") and node.target in targets


def _input(node: fx.Node) -> Any:
    return next(iter((*node.args, *node.kwargs.values())))


def _sole_reader(node: fx.Node) -> Any:
    """After `y.relu_()` or `y.add_(z)`, whoever reads `y` reads that call's result."""
    first = min(node.users, default=None)
    if first and (_is_relu(first) or _addend(first, node)) and _writes(first):
        node.replace_all_uses_with(first, lambda user: user is not first)
    return first if len(node.users) == 1 else None


def _norm_of(adder: Any, node: fx.Node) -> nn.Module | None:
    norm = _plain_module(node, *NORMS)
    if norm is None or norm.running_mean is None or norm.running_mean.shape != adder.adder.shape[:1]:
        return None
    other_rank = nn.BatchNorm1d if isinstance(adder, AdderConv2d) else nn.BatchNorm2d
    return None if isinstance(norm, other_rank) else norm


def _is_relu(node: fx.Node) -> bool:
    return _calls(node, _RELUS) or _plain_module(node, nn.ReLU) is not None


def _addend(node: fx.Node, value: fx.Node) -> fx.Node | None:
    """What the node adds to `value`, if it does no more. `other += value` does: it changes `other`."""
    if node.target is in_place and node.args[0] == "iadd":
        operands = node.args[1:]
    elif _calls(node, _ADDITIONS) and len(node.args) == 2 and not node.kwargs:
        operands = node.args
    else:
        return None
    first, second = operands if operands[0] is value or _writes(node) else operands[::-1]
    return second if first is value and isinstance(second, fx.Node) and second is not value else None


def _between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while (first := first.next) is not last:
        yield first


def _writes(node: fx.Node) -> bool:
    """Whether it says that it works in place, in any of PyTorch's ways."""
    if node.op not in ("call_function", "call_method"):
        return getattr(_module(node), "inplace", False)
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    flagged = node.kwargs.get("inplace") or node.kwargs.get("out")
    return node.target is in_place or name.endswith("_") or bool(flagged)


def _may_write(node: fx.Node) -> bool:
    """Code that the trace did not enter may do so too."""
    if (module := _module(node)) is None:
        return _writes(node) or node.meta.get("is_wrapped", False)
    known = type(module).__module__.startswith(("torch.nn.modules.", "cupyops.")) or _plain_module(
        node, *NORMS, *_ADDERS
    )
    return _writes(node) or not known or has_hooks(module)
