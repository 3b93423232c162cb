"""The arguments of each public function, and the bytes and terms that a call comes to."""

import math
from dataclasses import dataclass, replace
from typing import Any

from .cases import Work
from .data import Operand

SHORT_DTYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
DIRECTIONS = {"forward": "", "grad_input": "_grad_input", "grad_weight": "_grad_weight"}


def dims(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def label(x: Operand) -> str:
    return f"{dims(x.shape)}-{SHORT_DTYPES[x.dtype]}" + ("" if x.layout == "row-major" else f"-{x.layout}")


def _summed(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def _like(x: Operand) -> Operand:
    """An array of x's shape, as another operator would have written it."""
    return x if x.layout in ("channels-last", "transposed") else replace(x, layout="row-major")


def elementwise(operator: str, x: Operand, **options: Any) -> Work:
    """lrn, logsigmoid or a gradient of theirs."""
    grad = {"grad_output": _like(x)} if operator.endswith("_grad") else {}
    if operator.startswith("lrn"):
        options["alpha"] = 1.0  # at the default, a copy of x would pass the check
    return Work(operator, {**grad, "x": x}, options, _like(x).nbytes)


def loss(operator: str, x: Operand, reduction: str = "mean", weighted: bool = False) -> Work:
    full = _like(x)
    operands = {"x": full, "target": x} if x.layout == "broadcast" else {"x": x, "target": full}
    if weighted:
        operands["weight"] = full
    value = full if reduction == "none" else Operand((), _summed(x.dtype))
    if operator.endswith("_and_grad"):
        written = value.nbytes + full.nbytes
    elif operator.endswith("_grad"):
        operands, written = {"grad_output": value, **operands}, full.nbytes
    else:
        written = value.nbytes
    return Work(operator, operands, {"reduction": reduction}, written)


def cdist(operator: str, a: Operand, rows: int) -> Work:
    b = Operand((*a.shape[:-2], rows, a.shape[-1]), a.dtype)
    distances = Operand((*a.shape[:-1], rows), _summed(a.dtype))
    terms = a.size * rows
    if operator == "l1_cdist":
        return Work(operator, {"a": a, "b": b}, {}, distances.nbytes, terms)
    return Work(operator, {"grad_output": distances, "a": a, "b": b}, {}, _like(a).nbytes + b.nbytes, terms)


def knn(queries: Operand, rows: int, k: int) -> Work:
    data, distances = (
        Operand((rows, queries.shape[1]), queries.dtype),
        Operand((queries.shape[0], k), _summed(queries.dtype)),
    )
    written = distances.nbytes + 8 * distances.size
    return Work("l1_knn", {"queries": queries, "data": data}, {"k": k}, written, queries.size * rows)


@dataclass(frozen=True)
class Layer:
    """An adder layer on an input of shape (N, C, L) or (N, C, H, W)."""

    shape: tuple[int, ...]
    filters: int
    kernel: int = 3
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    padded: bool = True  # by half the filter

    def __str__(self) -> str:
        steps = {"s": self.stride, "d": self.dilation, "g": self.groups}
        unusual = "".join(f"{letter}{value}" for letter, value in steps.items() if value != 1)
        return f"{dims(self.shape)}-to-{self.filters}-k{self.kernel}{unusual}" + "-valid" * (not self.padded)

    @property
    def padding(self) -> int:
        return self.dilation * (self.kernel // 2) * self.padded

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.filters, self.shape[1] // self.groups, *[self.kernel] * (len(self.shape) - 2))

    @property
    def output_shape(self) -> tuple[int, ...]:
        lost = self.dilation * (self.kernel - 1) - 2 * self.padding
        return (self.shape[0], self.filters, *[math.ceil((n - lost) / self.stride) for n in self.shape[2:]])

    @property
    def terms(self) -> int:
        return math.prod(self.output_shape) * math.prod(self.weight_shape[1:])

    def work(self, direction: str, dtype: str = "float32", layout: str = "row-major") -> Work:
        x, weight = Operand(self.shape, dtype, layout), Operand(self.weight_shape, dtype)
        y = _like(Operand(self.output_shape, _summed(dtype), layout))
        grad = {} if direction == "forward" else {"grad_output": y}
        result = {"forward": y, "grad_input": _like(x), "grad_weight": weight}[direction]
        options = {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "groups": self.groups,
        }
        operator = f"adder_conv{len(self.shape) - 2}d{DIRECTIONS[direction]}"
        return Work(operator, {**grad, "x": x, "weight": weight}, options, result.nbytes, self.terms)

    def fused(self, dtype: str, layout: str) -> Work:
        plain, per_filter = self.work("forward", dtype, layout), Operand((self.filters,))
        y = _like(Operand(self.output_shape, dtype, layout))
        operands = {**plain.operands, "scale": per_filter, "shift": per_filter, "residual": y}
        return Work("adder_conv2d_fused", operands, plain.options, y.nbytes, self.terms)

    def both_gradients(self) -> Work:
        a, b = self.work("grad_input"), self.work("grad_weight")
        return Work(
            f"{a.operator}+{b.operator}", a.operands, a.options, a.written + b.written, 2 * self.terms
        )
