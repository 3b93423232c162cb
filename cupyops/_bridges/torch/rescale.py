"""Gives many gradients each its own root mean square, in ten launches and with no wait for the GPU."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cupyops._bridges.torch import private


class Gradient(NamedTuple):
    parts: list[Tensor]  # rescaled as one; each may be a shard of `fully_shard`
    rms: float  # wanted


@torch.no_grad()
def rescale(gradients: Sequence[Gradient], least_norm: float = 0.0) -> None:
    """In place. Zeros stay zeros, and a NaN or an infinity leaves a NaN."""
    for alike in _batches(gradients, lambda gradient: (gradient.parts[0].device, gradient.parts[0].dtype)):
        norms = _joint_norms(alike)
        if least_norm:
            norms = list(torch.stack(norms).clamp_(min=least_norm).unbind())
        # Numbers ride in a launch's arguments; a graph could not capture their copy from the host.
        wanted = [rms * math.sqrt(sum(part.numel() for part in parts)) for parts, rms in alike]
        private.foreach_div_(norms, [max(norm, sys.float_info.min) for norm in wanted])
        divisors = torch.stack([norm for norm, each in zip(norms, alike, strict=True) for _ in each.parts])
        parts = [_local(part) for gradient in alike for part in gradient.parts]
        dtype = torch.promote_types(parts[0].dtype, torch.float32)  # a factor can overflow float16
        factors = torch.reciprocal(divisors, out=torch.empty_like(divisors, dtype=dtype))
        _multiply(parts, factors.clamp_(max=torch.finfo(dtype).max))


@torch.no_grad()
def divide(grads: Iterable[Tensor], divisor: Tensor, but: Sequence[Gradient]) -> None:
    spared = {id(part) for gradient in but for part in gradient.parts}
    rest = [_local(grad) for grad in grads if id(grad) not in spared]
    for alike in _batches(rest, lambda grad: (grad.device, grad.dtype)):
        private.foreach_div_(alike, divisor.to(alike[0].device).reshape(()))


def _batches(items: Iterable[Any], key: Callable[[Any], Hashable]) -> Iterable[list[Any]]:
    batches = defaultdict(list)
    for item in items:
        batches[key(item)].append(item)
    return batches.values()


def _is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor takes a second


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if _is_distributed(tensor) else tensor


def _joint_norms(gradients: Sequence[Gradient]) -> list[Tensor]:
    norms = _norms([part for gradient in gradients for part in gradient.parts])
    width = max(len(gradient.parts) for gradient in gradients)
    if width == 1:
        return norms
    rest, zeros = iter(norms), [torch.zeros_like(norms[0])] * width
    table = [norm for parts, _ in gradients for norm in [*islice(rest, len(parts)), *zeros[len(parts) :]]]
    return list(torch.linalg.vector_norm(torch.stack(table).view(-1, width), dim=1).unbind())


def _norms(tensors: Sequence[Any]) -> list[Tensor]:
    """In float64, where no float32's square overflows or vanishes, and over all ranks."""
    norms = list(private.foreach_norm([_local(tensor) for tensor in tensors], 2, dtype=torch.float64))
    sharded = [index for index, tensor in enumerate(tensors) if _is_distributed(tensor)]
    for indices in _batches(sharded, lambda index: (tensors[index].device_mesh, tensors[index].placements)):
        first = tensors[indices[0]]
        squares = torch.stack([norms[index] for index in indices]).square_().to(first.device_mesh.device_type)
        for axis, placement in enumerate(first.placements):
            if not placement.is_replicate():
                torch.distributed.all_reduce(squares, group=first.device_mesh.get_group(axis))
        for index, norm in zip(indices, squares.sqrt_().to(norms[0].device).unbind(), strict=True):
            norms[index] = norm
    return norms


def _multiply(tensors: list[Tensor], factors: Tensor) -> None:
    """Each by its own factor. A foreach op is one launch only if its lists agree in dtype and layout."""
    sizes = [tensor.numel() for tensor in tensors]
    spread = torch.cat([factor.expand(size) for factor, size in zip(factors.unbind(), sizes, strict=True)])
    products = [_laid_out(piece, tensor) for piece, tensor in zip(spread.split(sizes), tensors, strict=True)]
    if factors.dtype == tensors[0].dtype:
        private.foreach_mul_(tensors, products)
    else:
        wide = [torch.empty_like(product) for product in products]
        private.foreach_copy_(wide, tensors)
        private.foreach_mul_(wide, products)
        private.foreach_copy_(tensors, wide)


def _laid_out(flat: Tensor, like: Tensor) -> Tensor:
    dense = like.is_contiguous() or like.is_contiguous(memory_format=torch.channels_last)
    return flat.as_strided(like.shape, like.stride()) if dense else flat.view(like.shape)
