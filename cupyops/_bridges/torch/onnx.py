"""Under `torch.onnx.export`, a call becomes plain tensor operations that both exporters know."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cupyops import _dtypes
from cupyops._arrays import compute_type, dense
from cupyops._bridges.torch import private
from cupyops._bridges.torch.autograd import Torch
from cupyops._bridges.torch.eager import dtype_name
from cupyops._operator import Operator, Settings


def is_exporting() -> bool:
    """PyTorch's own flag is slow to read, and holds for all threads."""
    if torch.compiler.is_dynamo_compiling():  # the op is met again when the exporter decomposes the graph
        return False
    return bool(private.dispatch_mode_count() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def call(operator: Operator, arrays: Sequence[Any], settings: Settings) -> Tensor:
    if operator.exported is None:
        raise NotImplementedError(
            f"cupyops cannot export {operator.name} to ONNX; it exports the layers, and lrn, logsigmoid, the "
            "losses, the adders and l1_cdist without their gradients"
        )
    # The TorchScript tracer warns of every size that is read. Here they are only checked, or are a weight's.
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        operands = [dense(_shape(a), dtype_name(a.dtype)) if isinstance(a, Tensor) else a for a in arrays]
        (result,) = operator.resolve(operands, settings)
        device = next(array.device for array in arrays if isinstance(array, Tensor))
        exporter = _Exporter(compute_type(*operands, result), device)
        values = [None if array is None else exporter.array(array) for array in arrays]
        return exporter.cast(operator.exported(exporter, *values, settings), result.dtype)


def _shape(tensor: Tensor) -> list[Any]:
    return [int(size) if isinstance(size, Tensor) else size for size in tensor.shape]


class _Exporter(Torch):
    def __init__(self, compute_type: str, device: torch.device) -> None:
        self.compute_type, self._device = compute_type, device

    def array(self, value: Any, dtype: str | None = None) -> Tensor:
        dtype = dtype or self.compute_type
        if isinstance(value, Tensor):
            return self.cast(value.detach(), dtype)
        if dtype == "float64" and math.isfinite(value) and value != _dtypes.rounded(value, "float32"):
            # Exporters pass real numbers through float32, and `torch.tensor` fails in a captured program.
            fraction, exponent = math.frexp(value)
            digits = self.cast(self.array(int(fraction * 2**53), "int64"), dtype)
            return digits * self.array(2.0, dtype) ** self.array(exponent - 53, dtype)
        return torch.full((), value, dtype=getattr(torch, dtype), device=self._device)

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array if self.dtype(array) == dtype else super().cast(array, dtype)

    def permute(self, array: Tensor, *axes: int) -> Tensor:
        return array.permute(axes).clone(memory_format=torch.contiguous_format)

    def l1_sums(self, a: Tensor, b: Tensor) -> Tensor:
        zeros = a.new_zeros(a.shape[1:]) + b.new_zeros(b.shape[1:])
        if torch.jit.is_tracing():
            return _TracedSums.apply(zeros, a, b)
        return private.scan(_scan_step, [zeros], [a, b])[0]

    def lrn(self, images: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
        attributes: dict[str, Any] = {"size": size, "alpha": alpha, "beta": beta, "bias": bias}
        if torch.jit.is_tracing():
            return _TracedLrn.apply(images, attributes)
        y = torch.onnx.ops.symbolic("LRN", [images], attributes, dtype=images.dtype, shape=images.shape)
        return y.to(images.device)  # it is traced as a CPU tensor


def _scan_step(sums: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    """The exporter logs a warning for a scan that stacks nothing, so this one stacks zeros."""
    return [sums + (a - b).abs(), sums.new_zeros(1)]


class _TracedSums(torch.autograd.Function):
    """The TorchScript exporter traces real values, then puts `symbolic` in the place of `forward`."""

    @staticmethod
    def forward(ctx: Any, zeros: Tensor, a: Tensor, b: Tensor) -> Tensor:
        sums = zeros.clone()
        with private.untraced():
            for terms in zip(a, b, strict=True):
                sums.copy_(_scan_step(sums, *terms)[0])
        return sums

    @staticmethod
    def symbolic(graph: Any, zeros: Any, a: Any, b: Any) -> Any:
        first, always = (graph.op("Constant", value_t=torch.tensor(value)) for value in (0, True))
        result = graph.op("Loop", graph.op("Gather", graph.op("Shape", a), first), always, zeros)
        body = dataclasses.replace(graph, block=result.node().addBlock())
        term, going, sums = (body.block.addInputToBlock().setType(v.type()) for v in (first, always, zeros))
        difference = body.op("Sub", body.op("Gather", a, term), body.op("Gather", b, term))
        body.block.registerOutput(body.op("Identity", going))
        body.block.registerOutput(body.op("Add", sums, body.op("Abs", difference)))
        return result.setType(zeros.type())


class _TracedLrn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, attributes: dict[str, Any]) -> Tensor:
        return torch.nn.functional.local_response_norm(images, *attributes.values())

    @staticmethod
    def symbolic(graph: Any, images: Any, attributes: dict[str, Any]) -> Any:
        typed = {f"{name}_{type(value).__name__[0]}": value for name, value in attributes.items()}
        return graph.op("LRN", images, **typed).setType(images.type())
