"""Other ways to compute the operators. Each module offers them under cupyops' names and keywords."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

# The kinds of peer, which a run may leave out, and whose arrays each takes.
LIBRARY = {"eager": "torch", "compile": "torch", "xla": "jax", "cudnn": "torch"}
XLA_FORMS = ("xla", "xla untuned")  # with autotuning, some broadcast sums do not compile in time


def kind(name: str) -> str:
    """A peer with several forms has a name for each, such as "cudnn tf32"."""
    return name.split()[0]


def together(find: Callable[[str], Function], operators: str) -> Function:
    """One function for operators that are joined by "+"."""
    functions = [find(operator) for operator in operators.split("+")]
    if len(functions) == 1:
        return functions[0]
    return lambda **arguments: tuple(function(**arguments) for function in functions)


def _find(module: str, operator: str) -> Function:
    function: Function = getattr(importlib.import_module(f"{__name__}.{module}"), operator)
    return function


def expression(library: str, operator: str) -> Function:
    return functools.partial(_find("expressions", operator), importlib.import_module(library))


def _compiled(function: Function) -> Function:
    import torch
    import torch._dynamo

    torch._dynamo.config.recompile_limit = 256  # every case counts towards it
    # Inductor times its candidates afresh, or it would keep what it chose while the GPU was shared.
    options: dict[str, Any] = {"max_autotune_pointwise": True, "autotune_local_cache": False}
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def _implementation(peer: str, operator: str) -> Function:
    match peer.split():
        case ["xla", *_]:
            return _find("xla", operator) if "adder" in operator else expression("jax.numpy", operator)
        case ["compile"]:
            return _compiled(_find("eager", operator))
        case ["compile", "expression"]:
            return _compiled(expression("torch", operator))
        case ["cudnn", arithmetic]:
            return functools.partial(_find("cudnn", operator), arithmetic)
    return _find(peer, operator)


def implementation(peer: str, operator: str) -> Function:
    return together(functools.partial(_implementation, peer), operator)


def with_backward(function: Function, library: str) -> Function:
    """The function, and then its gradient in `x` by the library's autodiff."""

    def by_torch(grad_output: Any, x: Any, **rest: Any) -> Any:
        import torch

        x = x.detach().requires_grad_()
        y = function(x=x, **rest)
        return y.detach(), *torch.autograd.grad(y, x, grad_output)

    def by_jax(grad_output: Any, x: Any, **rest: Any) -> Any:
        import jax

        y, pullback = jax.vjp(lambda x: function(x=x, **rest), x)
        return y, *pullback(grad_output.astype(y.dtype))

    return {"torch": by_torch, "jax": by_jax}[library]
