"""What a case is, and the commonest kind: one call of an operator, beside its limit and its peers."""

import functools
import importlib.util
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from . import peers
from .data import Operand, argument_sets, rotation
from .libraries import Thunk
from .timing import Contender, Timing, measure, streaming_limit

Record = dict[str, Any]  # one case in the results file


class Case(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def library(self) -> str:
        """The library whose arrays cupyops is given."""

    def warm_ups(self, chosen_peers: Collection[str]) -> list[Thunk]:
        """Calls that compile the case's kernels, and may run in parallel."""

    def run(self, chosen_peers: Collection[str]) -> Record: ...


def installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def record(timings: Mapping[str, Timing], **facts: Any) -> Record:
    times = {name: {k: v for k, v in vars(t).items() if v is not None} for name, t in timings.items()}
    return {**facts, "timings": times}


@dataclass(frozen=True)
class Work:
    """A public function with its arguments, and the least that it has to do."""

    operator: str
    operands: Mapping[str, Operand]
    options: Mapping[str, Any]
    written: int  # bytes
    terms: int = 0  # absolute differences, for the operators that arithmetic limits

    @property
    def nbytes(self) -> int:
        return self.written + sum(operand.nbytes for operand in self.operands.values())

    @property
    def ours(self) -> peers.Function:
        function: peers.Function = getattr(importlib.import_module("cupyops"), self.operator)
        return function

    def bind(self, function: peers.Function) -> peers.Function:
        """The function with the options fixed, taking one of `argument_sets`' tuples."""
        return lambda *arrays: function(**dict(zip(self.operands, arrays, strict=True)), **self.options)

    def sets(self, count: int, host: bool = False) -> list[tuple[Any, ...]]:
        return argument_sets(list(self.operands.values()), count, host=host)

    def run_once(self, function: peers.Function | None = None) -> None:
        self.bind(function or self.ours)(*self.sets(1)[0])


@dataclass(frozen=True)
class Call:
    """The device time of one call."""

    name: str
    work: Work
    peers: tuple[str, ...] = ()
    library: str = "cupy"
    limit: bool = True  # also time the streaming limit
    forward: Work | None = None  # makes the call this operator and then `work`, its gradient, by autodiff
    facts: Mapping[str, Any] = field(default_factory=dict)  # saved with the timings

    def warm_ups(self, chosen_peers: Collection[str]) -> list[Thunk]:
        calls: list[Thunk] = [work.run_once for work in (self.work, self.forward) if work]
        if "cupy" in self.peers and "cupy" in chosen_peers:
            calls.append(functools.partial(self.work.run_once, peers.expression("cupy", self.work.operator)))
        return calls

    def run(self, chosen_peers: Collection[str]) -> Record:
        called = self.forward or self.work
        nbytes = self.work.nbytes + (self.forward.nbytes if self.forward else 0)
        sets = self.work.sets(rotation(self.work.nbytes))

        def contender(function: peers.Function, library: str) -> Contender:
            function = peers.with_backward(function, library) if self.forward else function
            return Contender(self.work.bind(function), sets, library)

        contenders = {"ours": contender(called.ours, self.library)}
        if self.limit:
            contenders["limit"] = streaming_limit(nbytes)
        for peer in self.peers:
            if peer in chosen_peers:
                contenders[peer] = contender(peers.implementation(peer, called.operator), peers.LIBRARY[peer])
        return record(measure(contenders), bytes=nbytes, terms=self.work.terms, **self.facts)
