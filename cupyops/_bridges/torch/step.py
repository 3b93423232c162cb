"""`eta` as a rule for the step: the weight gradient that a `torch.optim` optimizer uses has that RMS.

The backward pass has rescaled it already, but scalers, accumulation, sharing and averaging over ranks come
later. So a hook on every optimizer rescales once more. It finds weights in two ways, and holds neither alive:

- Layers are followed from birth, and asked for their parameters at each step, since wrappers swap those.
- A function's weight is noted by its memory, which is all that views and compiled graphs keep of it.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from cupyops._bridges.torch import private
from cupyops._bridges.torch.rescale import Gradient, divide, rescale

Weight = tuple[Sequence[Tensor], float]  # the parameters behind it, and its eta

# What `prune`, `spectral_norm` and `weight_norm` put in the place of `adder`.
_STAND_INS = ("adder_orig", "adder_g", "adder_v")


class _Note(NamedTuple):
    eta: float | None
    lasting: bool  # a CUDA graph repeats the call without us; any other note is spent by a step


_layers: WeakKeyDictionary[nn.Module, None] = WeakKeyDictionary()  # a set in an order that all ranks share
_notes: WeakKeyDictionary[Any, dict[tuple[Any, int], _Note]] = WeakKeyDictionary()  # by storage, then place
_loss_scales: WeakKeyDictionary[Optimizer, Tensor] = WeakKeyDictionary()  # set aside during a step


def follow(layer: nn.Module) -> None:
    """Apply the layer's `eta` to its `adder` at every step from now on."""
    _layers[layer] = None


def parameters_behind(layer: nn.Module) -> list[Tensor] | None:
    """Those that make up the layer's `adder`, or None if they are out of reach."""
    own = dict(layer.named_parameters(remove_duplicate=False))
    if "adder" in own:
        found = [own["adder"]] if own["adder"].ndim > 1 else []
    else:
        found = [
            p for name, p in own.items() if name in _STAND_INS or name.startswith("parametrizations.adder.")
        ]
    if not found:
        return [] if "adder" in dict(layer.named_buffers()) else None
    # FullyShardedDataParallel leaves plain tensors here during a pass, and flat pieces of them in between.
    whole = all(isinstance(p, nn.Parameter) and not private.is_flattened(p) for p in found)
    return list(found) if whole else None


def reaches(layer: nn.Module) -> bool:
    """Whether a step will find what this layer's backward pass leaves."""
    return private.is_replica(layer) or parameters_behind(layer) is not None


def autocasts_to_float16(tensor: Tensor) -> bool:
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16


def check_reachable(weight: Any) -> None:
    """Float16 autocast means a loss scale, which only the step can make up for."""
    if not isinstance(weight, Tensor) or weight.is_leaf or not autocasts_to_float16(weight):
        return
    if isinstance(
        weight, private.FunctionalTensor
    ):  # the compiler's second trace, in which nothing is a leaf
        return
    base = private.view_base(weight)
    if base is None or not base.is_leaf or base.numel() != weight.numel() or private.is_flattened(base):
        raise ValueError(
            "eta cancels the loss scale of float16 autocast, and no step can make up for that, since the "
            "parameter behind this weight is out of reach: a GradScaler would freeze it. Pass the parameter "
            "itself, or use torch.nn.utils.parametrize on an adder layer; or pass eta=None; or autocast to "
            "bfloat16 and remove the scaler."
        )


def note(weight: Tensor, eta: float | None) -> None:
    """The weight gets a gradient with this `eta`. The latest call counts."""
    notes, place = _notes.setdefault(weight.untyped_storage(), {}), _place(weight)
    captured = weight.is_cuda and torch.cuda.is_current_stream_capturing()
    notes[place] = _Note(eta, captured or (place in notes and notes[place].lasting))


def is_noted(parameter: Tensor) -> bool:
    return _place(parameter) in _notes_near(parameter)


def gradients(weights: Iterable[Weight], among: Iterable[Tensor]) -> list[Gradient]:
    """The gradient of each weight, as far as it lies among these parameters. A shared one is taken once."""
    unclaimed = {id(parameter): parameter.grad for parameter in among}
    found = []
    for parameters, eta in weights:
        parts = [
            grad for p in parameters if (grad := unclaimed.pop(id(p), None)) is not None and grad.numel()
        ]
        if parts:
            found.append(Gradient(parts, eta))
    return found


def _place(tensor: Tensor) -> tuple[Any, int]:
    return tensor.storage_offset(), tensor.numel()


def _notes_near(parameter: Tensor) -> dict[tuple[Any, int], _Note]:
    return _notes.get(parameter.untyped_storage(), {}) if private.has_storage(parameter) else {}


def _weights(parameters: Sequence[Tensor]) -> Iterable[Weight]:
    for reference in _layers.keyrefs():  # a copy, as other threads may be making layers
        layer: Any = reference()
        if getattr(layer, "eta", None) is not None:
            yield parameters_behind(layer) or (), layer.eta
    for parameter in parameters:
        if (notes := _notes_near(parameter)) and (found := notes.get(_place(parameter))):
            if not found.lasting:
                notes[_place(parameter)] = _Note(None, False)
            if found.eta is not None:
                yield [parameter], found.eta


@private.never_compiled
def _apply_rule(optimizer: Any) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    found = gradients(_weights(parameters), parameters)
    scale = getattr(optimizer, "grad_scale", None)
    if found and isinstance(scale, Tensor):
        # A GradScaler leaves unscaling to a fused optimizer. eta times the scale can overflow, and after the
        # scaler's check at that, so we unscale in the optimizer's stead.
        divide([parameter.grad for parameter in parameters], scale, but=found)
        _loss_scales.setdefault(optimizer, scale)
        optimizer.grad_scale = torch.ones_like(scale)
    rescale(found)


def _then_apply_rule(closure: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    loss = closure(*args, **kwargs)
    _apply_rule(optimizer)
    return loss


def _takes_closure_first(optimizer: Optimizer) -> bool:
    """Other people's optimizers may take a model there."""
    names = list(inspect.signature(type(optimizer).step).parameters)
    return "closure" in names[:2] or "args" in names[:2]


@private.never_compiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`args` starts with the optimizer. A closure makes the gradients later, inside the step."""
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": partial(_then_apply_rule, kwargs["closure"], optimizer)}
    if len(args) > 1 and callable(args[1]) and _takes_closure_first(optimizer):
        return (args[0], partial(_then_apply_rule, args[1], optimizer), *args[2:]), kwargs
    return _apply_rule(optimizer)


@private.never_compiled
def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if _loss_scales and optimizer in _loss_scales:
        optimizer.grad_scale = _loss_scales.pop(optimizer)


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
