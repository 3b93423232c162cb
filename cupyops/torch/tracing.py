"""A copy of a model as a `torch.fx` graph that keeps its hooks and in-place operators."""

import copy
import inspect
import operator
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from cupyops.torch.layers import Layer
from cupyops.torch.modules import describe

NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm
_WEIGHT_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm  # they only compute a weight
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def in_place(name: str, target: Any, other: Any) -> Any:
    """`target += other` and its kin. fx's own code for them would also rebind a number's other names."""
    return getattr(operator, name)(target, other)


def _recorder(name: str) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy("call_function", in_place, (name, self, other), {})


class _Proxy(fx.Proxy):
    """fx's own records `a += b` as `a = a + b`, and so hides the change from other readers of `a`."""

    __iadd__, __isub__, __imul__, __itruediv__ = map(_recorder, ("iadd", "isub", "imul", "itruediv"))
    __ifloordiv__, __imod__, __ipow__ = map(_recorder, ("ifloordiv", "imod", "ipow"))
    __iand__, __ior__, __ixor__ = map(_recorder, ("iand", "ior", "ixor"))


class Tracer(fx.Tracer):
    """A pickled graph names this class, and is traced by it again."""

    def __init__(self) -> None:
        super().__init__()
        self.entered: list[nn.Module] = []  # after an error, the way to it

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return _is_layer(m) or has_hooks(m)  # traced through, a hook would run once and never again

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.entered.append(m)
        result = super().call_module(m, forward, args, kwargs)
        self.entered.pop()
        return result


def _is_layer(module: nn.Module) -> bool:
    torchs_own = type(module).__module__.startswith(("torch.nn", "torch.ao.nn"))
    return isinstance(module, (Layer, nn.Conv1d, nn.Conv2d, *NORMS)) or (
        torchs_own and not isinstance(module, nn.Sequential)
    )


def has_hooks(module: nn.Module) -> bool:
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return not all(isinstance(hook, _WEIGHT_HOOKS) for hook in hooks)


def unwrapped(model: nn.Module) -> nn.Module:
    """Without what `DataParallel`, `DistributedDataParallel` and `torch.compile` put around it."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model.get_submodule("_orig_mod")) if hasattr(model, "_orig_mod") else model


def _frozen_copy(model: nn.Module) -> nn.Module:
    # deepcopy refuses computed tensors, such as a pruned weight.
    held = (value for module in model.modules() for value in (*vars(module).values(), *module.buffers(False)))
    memo = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    model = copy.deepcopy(model, memo).requires_grad_(False)
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, _WEIGHT_HOOKS):  # its weight dates from the last call, not the last step
                hook(module, ())
    return model


def traced_copy(model: nn.Module) -> fx.GraphModule:
    root, tracer = _frozen_copy(model), Tracer()
    if _is_layer(root):
        root = nn.Sequential(root).eval()
    # `if mask is None` would be decided silently. This way, the graph refuses any value but the default.
    parameters = inspect.signature(root.forward).parameters.values()
    switches = {p.name: p.default for p in parameters if isinstance(p.default, bool | None)}
    try:
        graph = tracer.trace(root, switches or None)
    except Exception as error:
        raise ValueError(
            f"fuse cannot trace {_place(root, tracer.entered, error)}: {error}\n"
            "Move that code into a function under torch.fx.wrap, or fuse the model's parts one by one."
        ) from error
    for node in graph.find_nodes(op="call_function", target=in_place):
        node.meta["is_wrapped"] = True
    traced = fx.GraphModule(root, graph, type(model).__name__)
    for table in _HOOK_TABLES:
        getattr(traced, table).update(getattr(root, table))
    return traced


def _place(root: nn.Module, entered: list[nn.Module], error: Exception) -> str:
    names = {module: name for name, module in root.named_modules()}
    module = next((module for module in reversed(entered) if module in names), root)
    libraries = Path(torch.__file__).parent, Path(__file__).parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    users = [f for f in frames if not any(map(Path(f.filename).is_relative_to, libraries))]
    line = f" at {users[-1].filename}:{users[-1].lineno}, `{users[-1].line}`" if users else ""
    return describe(names[module], module) + line
