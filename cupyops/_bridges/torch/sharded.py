"""`DTensor` arguments. Importing this takes a second, so it waits for the first of them.

This lies below autograd: a backward pass comes here too, with the gradient's own operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from cupyops._arrays import Array
from cupyops._bridges.torch import library, private, step
from cupyops._bridges.torch.autograd import Torch
from cupyops._operator import OPERATORS, Operator, Part


class _Ranks(Torch):
    """The batch is split as the first axis of `lead` is. Any other sharding is gathered."""

    def __init__(self, lead: DTensor) -> None:
        self._mesh = lead.device_mesh
        self._splits = [placement == Shard(0) for placement in lead.placements]
        self.is_split = any(self._splits)

    def _placements(self, where_split: Any) -> list[Any]:
        return [where_split if splits else Replicate() for splits in self._splits]

    def _local(self, array: Any, where_split: Any) -> Any:
        if not isinstance(array, DTensor):
            return array
        detached: Any = array.detach()
        return private.arrived(detached.redistribute(placements=self._placements(where_split)).to_local())

    def part(self, array: Any) -> Any:
        return self._local(array, Shard(0) if getattr(array, "ndim", 0) else Replicate())

    def whole(self, array: Any) -> Any:
        return self._local(array, Replicate())

    def reduce(self, array: Tensor, reduction: str) -> Tensor:
        return self.whole(DTensor.from_local(array, self._mesh, self._placements(Partial(reduction))))

    def join(self, result: Any, layout: Array) -> DTensor:
        local, placement = (result.rows, Shard(0)) if isinstance(result, Part) else (result, Replicate())
        # A view of a DTensor trusts its local memory to be in the order of its own strides.
        order = layout.order
        local = self.cast(local, layout.dtype).permute(order).contiguous()
        local = local.permute([order.index(axis) for axis in range(layout.ndim)])
        shape = torch.Size(layout.shape)
        return DTensor.from_local(
            local, self._mesh, self._placements(placement), shape=shape, stride=layout.strides
        )


def _check(operator: Operator, arrays: Sequence[Any], lead: DTensor) -> None:
    for name, array in zip(operator.arrays, arrays, strict=True):
        if isinstance(array, DTensor):
            if array.device_mesh != lead.device_mesh:
                raise ValueError(f"{name} is on another device mesh than the rest of the call")
        elif isinstance(array, Tensor) and array.ndim:
            raise TypeError(
                f"{name} must be a DTensor, as in the rest of the call; use distribute_tensor or "
                "distribute_module"
            )


def _dispatch(kind: type, op: Any, types: Any, arguments: Sequence[Any], keywords: Any) -> Any:
    operator = OPERATORS[op.name().removeprefix("cupyops::")]
    arrays, settings = library.unpack(operator, arguments)
    named = {name: a for name, a in zip(operator.arrays, arrays, strict=True) if isinstance(a, DTensor)}
    lead: Any = next((a for name, a in named.items() if name != "grad_output"), named.get("grad_output"))
    _check(operator, arrays, lead)
    layouts = operator.resolve([library.describe(array) for array in arrays], settings)

    ranks = _Ranks(lead)
    results: Sequence[Any] | None = None
    if operator.sharded and ranks.is_split:
        results = operator.sharded(ranks, *arrays, settings)
    if results is None:
        results = operator.each(ranks.call(operator, [ranks.whole(array) for array in arrays], settings))
    if operator.rescaled and operator.gradient is None:
        step.note(operator.rescaled_array(arrays), settings.eta)
    return library.pack([ranks.join(*pair) for pair in zip(results, layouts, strict=True)])


for _name in OPERATORS:
    torch.library.register_torch_dispatch(f"cupyops::{_name}", DTensor, _dispatch)
