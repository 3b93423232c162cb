"""Other ways to compute the operators. Each module offers them under cupyops' names and keywords."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

# The peers that a run may leave out, and whose arrays each takes.
LIBRARY = {"cupy": "cupy", "eager": "torch", "compile": "torch", "xla": "jax", "cudnn": "torch"}


def _find(module: str, operator: str) -> Function:
    function: Function = getattr(importlib.import_module(f"{__name__}.{module}"), operator)
    return function


def expression(library: str, operator: str) -> Function:
    return functools.partial(_find("expressions", operator), importlib.import_module(library))


def implementation(peer: str, operator: str) -> Function:
    match peer:
        case "cupy":
            return expression("cupy", operator)
        case "xla":
            return _find("xla", operator) if "adder" in operator else expression("jax.numpy", operator)
        case "compile":
            import torch

            torch.compiler.reset()  # or the limit on recompiles would count every earlier case
            return torch.compile(_find("eager", operator), fullgraph=True, dynamic=False)
    return _find(peer, operator)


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
