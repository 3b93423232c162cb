"""The one description of an operator, from which every array library is served."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from cupyops import _dtypes
from cupyops._arrays import Array, Operand

Settings = Any  # the checked arguments that are not arrays, as the operator's own NamedTuple
OPERATORS: dict[str, "Operator"] = {}


class NoSettings(NamedTuple):
    pass


NO_SETTINGS = NoSettings()


def check_dtype(name: str, dtype: str) -> None:
    if dtype not in _dtypes.ITEMSIZE:
        raise TypeError(f"{name} has dtype {dtype}; it must be one of {_dtypes.FLOATS}, an integer or bool")


def check_out(out: Array, result: Array) -> None:
    if out.shape != result.shape:
        raise ValueError(f"out must have the result's shape {result.shape}, not {out.shape}")
    if out.dtype != result.dtype:
        raise TypeError(f"out must have the result's dtype {result.dtype}, not {out.dtype}")


def check_no_overlap(out: Array) -> None:
    if out.may_overlap_itself():
        raise ValueError(f"out overlaps itself (shape {out.shape}, strides {out.strides}); pass a copy")


class Framework(Protocol):
    """What gradient and batching rules may use of PyTorch or JAX, besides arithmetic and indexing."""

    xp: Any  # torch or jax.numpy

    def call(self, operator: "Operator", arrays: Sequence[Any], settings: Settings) -> Any: ...

    def dtype(self, array: Any) -> str: ...

    def cast(self, array: Any, dtype: str) -> Any: ...


class Exporter(Framework, Protocol):
    """What a rule for ONNX may use, besides those of PyTorch's operators that both its exporters know."""

    compute_type: str

    def array(self, value: Any, dtype: str | None = None) -> Any:
        """An array or a number as an array, by default of the compute type. A bare number may lose digits."""

    def permute(self, array: Any, *axes: int) -> Any:
        """A copy. To follow a view's strides, the tracer would fix a batch size that it saw as 1."""

    def l1_sums(self, a: Any, b: Any) -> Any:
        """`sum(abs(a[i] - b[i]) for i in range(len(a)))` as a loop, which holds one term at a time."""

    def lrn(self, images: Any, size: int, alpha: float, beta: float, bias: float) -> Any:
        """ONNX's own."""


class Ranks(Framework, Protocol):
    """The processes over which a batch is split. Scalars and None pass through `part` and `whole`."""

    def part(self, array: Any) -> Any:
        """This rank's rows of the first axis."""

    def whole(self, array: Any) -> Any: ...

    def reduce(self, array: Any, reduction: str) -> Any:
        """The "sum" or "max" of all ranks' arrays."""


class Part(NamedTuple):
    """A result of which each rank has its own rows."""

    rows: Any


class Anticipation(NamedTuple):
    """How to get a 0-d result together with the gradient of the first array."""

    applies: Callable[[Settings], bool]
    both: "Operator"  # of (grad_output, *arrays)
    rescale: "Operator"  # of (factor, gradient)


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    arrays: tuple[str, ...]  # the names of the array arguments
    # A NamedTuple. Saved `torch.export` programs hold its fields, so a new one comes last and has a default.
    settings: Any

    # (*operands, settings) -> a dense Array for each result; raises for shapes that do not fit
    results: Callable[..., tuple[Array, ...]]
    # (planner, *results, *operands, settings): adds the launches; a result may have any strides
    plan: Callable[..., None]
    # (*results, *arrays, settings): fills NumPy results, which overlap no input
    reference: Callable[..., None]
    # (framework, wanted, *grad_outputs, *arrays, settings) -> a gradient or None for each array.
    # The framework sums a gradient over broadcast axes and casts it. No rule: differentiating raises.
    gradient: Callable[..., tuple[Any, ...]] | None = None
    # (framework, mapped, *arrays, settings) -> the results for a batch along the first axis of the
    # mapped arrays; `batch` reshapes and casts them. No rule, or None from it: one call for each item.
    batched: Callable[..., Any] | None = None

    result_count: int = 1
    index_results: tuple[int, ...] = ()  # these have no `grad_outputs`: the gradient rule gets themselves
    narrows: bool = False  # it can write 32-bit results in place of 64-bit ones, from the same inputs
    optional: tuple[str, ...] = ()  # arrays that may be None
    constants: tuple[str, ...] = ()  # arrays that must not ask for a gradient
    pointwise: bool = False  # the result may lie exactly on an input
    rescaled: str | None = None  # the array whose gradient `settings.eta` rescales
    terms: Callable[..., int] | None = None  # (*operands, settings) -> how many are summed, for FLOP counters
    # (exporter, *arrays, settings) -> the result, from arrays of the compute type. No rule: exporting raises.
    exported: Callable[..., Any] | None = None
    # (framework, *tangents, *arrays, settings) -> a tangent for each result, which the framework casts.
    # None stands for zeros, and some array has a tangent. No rule: forward mode raises.
    tangent: Callable[..., tuple[Any, ...]] | None = None
    # (ranks, *arrays, settings) -> each result, whole or a `Part`, which the framework casts.
    # No rule, or None from it: every rank gathers the arrays and computes it all.
    sharded: Callable[..., tuple[Any, ...] | None] | None = None
    anticipation: Anticipation | None = None

    def __post_init__(self) -> None:
        OPERATORS[self.name] = self

    def resolve(
        self, operands: Sequence[Operand], settings: Settings, out: Array | None = None
    ) -> tuple[Array, ...]:
        """Check a call, and describe its results."""
        for name, operand in zip(self.arrays, operands, strict=True):
            if operand is None and name not in self.optional:
                raise TypeError(f"{name} must be an array, not None")
            if isinstance(operand, Array):
                check_dtype(name, operand.dtype)
        results = self.results(*operands, settings)
        if out is None:
            return results
        check_out(out, results[0])
        check_no_overlap(out)
        return (out,)

    def each(self, results: Any) -> Sequence[Any]:
        """What a call returned, as a sequence."""
        return (results,) if self.result_count == 1 else results

    def rescaled_array(self, arrays: Sequence[Any]) -> Any:
        return arrays[self.arrays.index(self.rescaled)]

    def check_wanted(self, wanted: Sequence[bool]) -> None:
        for name, asks in zip(self.arrays, wanted, strict=True):
            if asks and name in self.constants:
                raise ValueError(
                    f"{name} is a constant and gets no gradient; detach it, or stop its gradient"
                )

    def backward(
        self,
        framework: Framework,
        wanted: Sequence[bool],
        grad_outputs: Sequence[Any],
        arrays: Sequence[Any],
        settings: Settings,
        indices: Sequence[Any] = (),
    ) -> list[Any]:
        if self.gradient is None:
            raise NotImplementedError(f"cupyops has no derivative of {self.name}, which is itself a gradient")
        grad_outputs = list(grad_outputs)
        for position, result in zip(self.index_results, indices, strict=True):
            grad_outputs[position] = result
        gradients = self.gradient(framework, wanted, *grad_outputs, *arrays, settings)
        return [gradient if asks else None for gradient, asks in zip(gradients, wanted, strict=True)]

    def push_forward(
        self, framework: Framework, tangents: Sequence[Any], arrays: Sequence[Any], settings: Settings
    ) -> tuple[Any, ...]:
        if self.tangent is None:
            raise NotImplementedError(
                f"cupyops has no forward-mode derivative of {self.name}; use reverse mode"
            )
        self.check_wanted([tangent is not None for tangent in tangents])
        return self.tangent(framework, *tangents, *arrays, settings)

    def batch(
        self,
        framework: Framework,
        mapped: Sequence[bool],
        arrays: Sequence[Any],
        settings: Settings,
        layouts: Sequence[Array],
    ) -> list[Any] | None:
        """The results for a whole batch, given those of one item; None if the items must go one by one."""
        results = None if self.batched is None else self.batched(framework, mapped, *arrays, settings)
        if results is None:
            return None
        size = arrays[mapped.index(True)].shape[0]
        pairs = zip(self.each(results), layouts, strict=True)
        return [framework.cast(result.reshape((size, *item.shape)), item.dtype) for result, item in pairs]
