"""What a case is, and the commonest kind: one call of an operator, beside its limit and its peers."""

import functools
import importlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from . import checks, libraries, peers
from .data import Operand, argument_sets, rotation
from .libraries import Thunk
from .timing import Announce, Builder, Contender, Timing, measure, streaming_limit

Record = dict[str, Any]  # one case in the results file


@dataclass(frozen=True)
class Case:
    """Contenders that are timed together. The first word of a peer's name is its key in `peers.LIBRARY`."""

    name: str
    library: str = field(default="cupy", kw_only=True)  # whose arrays cupyops is given
    budget: float = field(default=0.02, kw_only=True)  # seconds of timing for each contender
    keeps_memory: bool = field(default=False, kw_only=True)
    facts: Mapping[str, Any] = field(default_factory=dict, kw_only=True)  # saved with the timings
    precompiled: ClassVar[bool] = True  # whether `run_once` gains anything

    def contenders(self) -> dict[str, Builder]:
        """Cheap, and imports no framework: the builders do the work."""
        raise NotImplementedError

    def pieces(self) -> list[Thunk]:
        """Picklable calls that share out the compiling of a contender with many kernels."""
        return []

    def run_once(self, name: str) -> None:
        contender = self.contenders()[name]()
        library = libraries.load(contender.library)
        function = library.jit(contender.function, contender.autotune)
        library.run(lambda: function(*map(library.adopt, contender.sets[0])))

    def time(self, names: Collection[str], announce: Announce) -> dict[str, Timing]:
        chosen = {name: build for name, build in self.contenders().items() if name in names}
        return measure(chosen, self.budget, announce)

    def record(self, timings: Mapping[str, Timing]) -> Record:
        def entry(timing: Timing) -> dict[str, Any]:
            if timing.seconds is None:
                return {"error": timing.error}
            memory = {"memory": timing.memory} if self.keeps_memory else {}
            return {"seconds": float(f"{timing.seconds:.4g}"), **memory}

        return {**self.facts, "timings": {name: entry(timing) for name, timing in timings.items()}}


@dataclass(frozen=True)
class Work:
    """A public function with its arguments, and the least that it has to do."""

    operator: str  # or several with the same arguments, joined by "+"
    operands: Mapping[str, Operand]
    options: Mapping[str, Any]
    written: int  # bytes
    terms: int = 0  # absolute differences, for the operators that arithmetic limits

    @property
    def nbytes(self) -> int:
        return self.written + sum(operand.nbytes for operand in self.operands.values())

    @property
    def ours(self) -> peers.Function:
        return peers.together(functools.partial(getattr, importlib.import_module("cupyops")), self.operator)

    def as_trained(self) -> "Work":
        """An adder on values like a trained network's, on whose ranges the cheaper arithmetic depends."""
        x, weight = replace(self.operands["x"], positive=True), replace(self.operands["weight"], scale=4)
        return replace(self, operands={**self.operands, "x": x, "weight": weight})

    def bind(self, function: peers.Function) -> peers.Function:
        """The function with the options fixed, taking one of `argument_sets`' tuples."""
        return lambda *arrays: function(**dict(zip(self.operands, arrays, strict=True)), **self.options)

    def sets(self, count: int, host: bool = False) -> list[tuple[Any, ...]]:
        return argument_sets(list(self.operands.values()), count, host=host)

    def expected(self, arrays: tuple[Any, ...], formula: peers.Function | None = None) -> Any:
        """The result by PyTorch's operators, in float32 or wider."""
        formula = formula or peers.implementation("eager", self.operator)
        tensors = [checks.as_tensor(array) for array in arrays]
        with checks.exactly():
            return self.bind(formula)(*(t.float() if t.element_size() == 2 else t for t in tensors))

    def check(self, actual: Any, expected: Any, bits: int | None = None) -> None:
        if self.operator == "l1_knn":  # the indices of ties may differ
            actual, expected = actual[0], expected[0]
        narrow = any(operand.dtype.endswith("16") for operand in self.operands.values())
        bound = checks.SIXTEEN_BITS if narrow or bits else checks.FLOAT32
        if bits == 8 and not self.operator.endswith("weight"):
            bound = checks.EIGHT_BIT_INPUT_GRADIENT if "grad" in self.operator else checks.EIGHT_BITS
        adder = self.operator in ("adder_conv1d", "adder_conv2d")
        checks.compare(actual, expected, bound, centred=adder and not narrow)

    def checker(self, arrays: tuple[Any, ...]) -> Callable[[Any], None]:
        return lambda actual: self.check(actual, self.expected(arrays))


@dataclass(frozen=True)
class Call(Case):
    """The device time of one call."""

    work: Work
    peers: tuple[str, ...] = ()
    limit: bool = True  # also time the streaming limit
    forward: Work | None = None  # makes the call this operator and then `work`, its gradient, by autodiff
    bits: tuple[int, ...] = ()  # also time cupyops with each of these

    def record(self, timings: Mapping[str, Timing]) -> Record:
        return {**({"terms": self.work.terms} if self.work.terms else {}), **super().record(timings)}

    def contenders(self) -> dict[str, Builder]:
        work, called = self.work, self.forward or self.work

        def whole(function: peers.Function, library: str) -> peers.Function:
            return peers.with_backward(function, library) if self.forward else function

        @functools.cache
        def sets() -> list[tuple[Any, ...]]:
            return work.sets(rotation(work.nbytes))

        @functools.cache
        def expected() -> Any:
            return work.expected(sets()[0], whole(peers.implementation("eager", called.operator), "torch"))

        def contender(bound: Work, function: peers.Function, library: str, bits: int | None) -> Contender:
            return Contender(
                bound.bind(whole(function, library)),
                sets(),
                library,
                check=lambda actual: work.check(actual, expected(), bits),
            )

        def ours(bits: int | None = None) -> Contender:
            bound = replace(work, options={**work.options, "bits": bits}) if bits else work
            return contender(bound, called.ours, self.library, bits)

        def peer(name: str) -> Contender:
            function = peers.implementation(name, called.operator)
            built = contender(work, function, peers.LIBRARY[peers.kind(name)], 16 if "bf16" in name else None)
            return replace(built, autotune="untuned" not in name)

        builders: dict[str, Builder] = {"ours": ours}
        builders |= {f"bits={bits}": functools.partial(ours, bits) for bits in self.bits}
        if self.limit:
            nbytes = work.nbytes + (self.forward.nbytes if self.forward else 0)
            builders["limit"] = functools.partial(streaming_limit, nbytes)
        return builders | {name: functools.partial(peer, name) for name in self.peers}
