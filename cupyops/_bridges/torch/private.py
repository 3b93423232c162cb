"""Every name that PyTorch does not promise, looked up on import so that a missing one is a clear error.

A name belongs here only if some supported version has no public counterpart, or one a microsecond slower.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

OLDEST = "2.8"

if torch.__version__ < f"{OLDEST}.0.dev0":  # it compares as a version, not as a string
    raise ImportError(f"cupyops needs PyTorch {OLDEST} or later, not {torch.__version__}; upgrade torch")

# Any other key marks a tensor that is more than its memory: sparse, lazily negated, batched, meta...
_PLAIN_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
_PLAIN_TYPES = (Tensor, nn.Parameter)

try:
    from torch._functorch.utils import enable_single_level_autograd_function
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.autograd.forward_ad import _set_fwd_grad_enabled as set_forward_grad_enabled
    from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction

    _C = torch._C
    dispatch_mode_count = _C._len_torch_dispatch_stack
    transforms_active = _C._are_functorch_transforms_active
    is_forward_grad_enabled = _C._is_fwd_grad_enabled
    below_autograd, KEYS_BELOW_AUTOGRAD = _C._AutoDispatchBelowAutograd, _C._after_autograd_keyset
    has_storage = _C._has_storage
    view_base = vars(_C.TensorBase)["_base"].__get__
    never_compiled = torch._disable_dynamo  # torch.compiler.disable imports the compiler, which takes seconds
    _frames: Any = vars(_C)["_dynamo"].eval_frame
    _set_strategy, _SKIP = _frames.set_code_exec_strategy, _frames._FrameAction.SKIP
    _SKIP_WITH_CALLEES = _frames._FrameExecStrategy(_SKIP, _SKIP)
    foreach_norm, foreach_copy_ = torch._foreach_norm, torch._foreach_copy_
    foreach_mul_, foreach_div_ = torch._foreach_mul_, torch._foreach_div_
    _get_tracing_state, _set_tracing_state = _C._get_tracing_state, vars(_C)["_set_tracing_state"]
    vars(forward_ad)["_current_level"]
    _dispatch_keys = _C._dispatch_keys
    _SPECIAL = ~reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, k)).raw_repr() for k in _PLAIN_KEYS))
except (ImportError, AttributeError, KeyError) as error:
    raise ImportError(
        f"cupyops does not work with PyTorch {torch.__version__} ({error}); upgrade cupyops, or go back to "
        "an earlier torch"
    ) from error

__all__ = [
    "FakeTensor",
    "FunctionalTensor",
    "SingleLevelFunction",
    "enable_single_level_autograd_function",
    "set_forward_grad_enabled",
]


def is_plain(array: Any) -> bool:
    """Whether it is a tensor, and no more than its memory."""
    return type(array) in _PLAIN_TYPES and not _dispatch_keys(array).raw_repr() & _SPECIAL


def skipped_by_compiler[Function: Callable[..., Any]](function: Function) -> Function:
    """Where `torch.compile` gives up on a caller, it would compile this and all that it calls instead.

    Unlike `never_compiled` this costs nothing in a call, but the compiler may still trace into it.
    """
    _set_strategy(function.__code__, _SKIP_WITH_CALLEES)
    return function


def in_forward_mode() -> bool:
    """Asking each of a call's tensors for its tangent takes a microsecond."""
    return forward_ad._current_level >= 0


def stream_getter() -> Callable[[int], int]:
    """From a GPU's index to the handle of its current stream. Builds without CUDA lack the quick way."""
    return getattr(_C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)


def scan(step: Callable[..., list[Tensor]], carried: list[Tensor], sequences: list[Tensor]) -> list[Tensor]:
    """A loop that `torch.export` keeps as one. Importing it takes a second."""
    from torch._higher_order_ops.scan import scan_op

    return scan_op(step, carried, sequences, ())


@contextmanager
def untraced() -> Iterator[None]:
    """Out of the sight of the TorchScript tracer."""
    state = _get_tracing_state()
    _set_tracing_state(None)
    try:
        yield
    finally:
        _set_tracing_state(state)


def arrived(tensor: Any) -> Tensor:
    """The plain tensor behind the result of a collective."""
    return tensor.wait() if hasattr(tensor, "wait") else tensor


def is_flattened(parameter: Tensor) -> bool:
    """Whether it is FullyShardedDataParallel's flat parameter, or a piece of one."""
    return getattr(parameter, "_fsdp_flattened", False)


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made it for one pass. If this name goes, float16 autocast is refused there."""
    return getattr(module, "_is_replica", False)
