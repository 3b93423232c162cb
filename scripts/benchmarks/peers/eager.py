"""PyTorch's own operators, and formulas for the adder, for which it has none."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

aten = torch.ops.aten

MAX_TEMPORARY = 2**28  # elements; broadcasts are cut into pieces, which costs them no throughput
REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


def lrn(x: Tensor, size: int, alpha: float, axis: int = 1) -> Tensor:
    moved = x.movedim(axis, 1)
    images = moved if x.ndim == 4 else moved.reshape(*moved.shape[:2], -1)
    return F.local_response_norm(images, size, alpha).reshape(moved.shape).movedim(1, axis)


def lrn_grad(grad_output: Tensor, x: Tensor, size: int, alpha: float, axis: int = 1) -> Any:
    # PyTorch composes lrn from other operators, so the gradient cannot be had without the forward pass.
    return torch.func.vjp(lambda x: lrn(x, size, alpha, axis), x)[1](grad_output)[0]


def logsigmoid(x: Tensor) -> Tensor:
    return F.logsigmoid(x)


def logsigmoid_grad(grad_output: Tensor, x: Tensor) -> Any:
    buffer = x.new_empty(0) if x.is_cuda else torch.exp(-x.abs())  # only the CPU kernel reads it
    return aten.log_sigmoid_backward(grad_output, x, buffer)


def _losses(loss: Callable[..., Tensor], backward: Callable[..., Tensor]) -> tuple[Callable[..., Any], ...]:
    def value(x: Tensor, target: Tensor, reduction: str, weight: Tensor | None = None) -> Any:
        if weight is None:
            return loss(x, target, reduction=reduction)
        terms = loss(x, target, reduction="none") * weight
        return terms if reduction == "none" else getattr(terms, reduction)()

    def grad(grad_output: Tensor, x: Tensor, target: Tensor, reduction: str, weight: Any = None) -> Tensor:
        scale = grad_output if weight is None else grad_output * weight
        return backward(scale.to(x.dtype), x, target, REDUCTIONS[reduction], 1.0)

    def both(x: Tensor, target: Tensor, reduction: str, weight: Tensor | None = None) -> Any:
        return value(x, target, reduction, weight), grad(x.new_ones(()), x, target, reduction, weight)

    return value, grad, both


smooth_l1_loss, smooth_l1_loss_grad, smooth_l1_loss_and_grad = _losses(
    F.smooth_l1_loss, aten.smooth_l1_loss_backward
)
huber_loss, huber_loss_grad, huber_loss_and_grad = _losses(F.huber_loss, aten.huber_loss_backward)


def _pieces(x: Tensor, axis: int, elements_per_index: int) -> tuple[Tensor, ...]:
    if torch.compiler.is_compiling():  # the compiler fuses the broadcast away
        return (x,)
    return torch.split(x, max(MAX_TEMPORARY // elements_per_index, 1), axis)


def _join(pieces: list[Tensor], axis: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def _patches(x: Tensor, weight: Tensor, groups: int, **window: Any) -> tuple[tuple[Tensor, ...], Tensor]:
    """Pieces of the patches, and the filters; they broadcast to (batch, group, filter, tap, pixel)."""
    filters = weight.reshape(groups, len(weight) // groups, -1, 1)
    patches = F.unfold(x, weight.shape[2:], **window).reshape(len(x), groups, 1, filters.shape[2], -1)
    return _pieces(patches, -1, len(x) * weight.numel()), filters


def _like_patches(grad_output: Tensor, weight: Tensor, groups: int) -> tuple[Tensor, ...]:
    grads = grad_output.reshape(len(grad_output), groups, len(weight) // groups, 1, -1)
    return _pieces(grads, -1, len(grads) * weight.numel())


def adder_conv2d(x: Tensor, weight: Tensor, groups: int, **window: Any) -> Tensor:
    """The result has its pixels on one axis."""
    patches, filters = _patches(x, weight, groups, **window)
    return -_join([(p - filters).abs().sum(3) for p in patches], -1).flatten(1, 2)


def adder_conv2d_fused(scale: Tensor, shift: Tensor, residual: Tensor, **layer: Any) -> Tensor:
    return (scale[:, None] * adder_conv2d(**layer) + shift[:, None] + residual.flatten(2)).relu()


def adder_by_cdist(x: Tensor, weight: Tensor, groups: int, **window: Any) -> Tensor:
    """Ungrouped. The faster form on a CPU; on a GPU, cdist spends a whole block on each distance."""
    return -torch.cdist(weight.flatten(1), F.unfold(x, weight.shape[2:], **window).mT, p=1)


def adder_conv2d_grad_input(
    grad_output: Tensor, x: Tensor, weight: Tensor, groups: int, **window: Any
) -> Any:
    patches, filters = _patches(x, weight, groups, **window)
    pairs = zip(_like_patches(grad_output.to(x.dtype), weight, groups), patches, strict=True)
    columns = _join([(g * (filters - p).clamp(-1, 1)).sum(2) for g, p in pairs], -1)
    return F.fold(columns.flatten(1, 2), x.shape[2:], weight.shape[2:], **window)


def adder_conv2d_grad_weight(
    grad_output: Tensor, x: Tensor, weight: Tensor, operands: torch.dtype | None = None, **geometry: Any
) -> Any:
    """A convolution's weight gradient, in the type `operands`, less a multiple of the weight."""
    operands = operands or x.dtype
    products = conv2d_weight(x.to(operands), weight.shape, grad_output.to(operands), **geometry)
    return products - weight * grad_output.sum((0, 2, 3))[:, None, None, None]


def _as_rows(
    function: Callable[..., Tensor], stride: int, padding: int, dilation: int, **rest: Any
) -> Tensor:
    rows = {name: value.unsqueeze(2) if torch.is_tensor(value) else value for name, value in rest.items()}
    return function(**rows, stride=(1, stride), padding=(0, padding), dilation=(1, dilation)).squeeze(2)


adder_conv1d = partial(_as_rows, adder_conv2d)
adder_conv1d_grad_input = partial(_as_rows, adder_conv2d_grad_input)
adder_conv1d_grad_weight = partial(_as_rows, adder_conv2d_grad_weight)


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))  # cdist has no 16-bit kernels


def l1_cdist(a: Tensor, b: Tensor) -> Tensor:
    return torch.cdist(_widen(a), _widen(b), p=1)


def l1_knn(queries: Tensor, data: Tensor, k: int) -> tuple[Tensor, Tensor]:
    data = _widen(data)
    found = [l1_cdist(part, data).topk(k, largest=False) for part in _pieces(queries, 0, len(data))]
    return _join([part.values for part in found], 0), _join([part.indices for part in found], 0)


def l1_cdist_grad(grad_output: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    def first(grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        # The kernel stores every term. Its last argument, the distances, is not used at p = 1.
        pairs = zip(_pieces(grad, -2, b.numel()), _pieces(a, -2, b.numel()), strict=True)
        dense = [(g.contiguous(), rows.contiguous()) for g, rows in pairs]
        return _join([aten._cdist_backward(g, rows, b.contiguous(), 1.0, g) for g, rows in dense], -2)

    a, b = _widen(a), _widen(b)
    return first(grad_output, a, b), first(grad_output.mT, b, a)
