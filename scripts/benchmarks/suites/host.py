"""Where the host's time counts: small calls on the GPU, and the NumPy path."""

import importlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from .. import checks, peers
from ..cases import Case, Work
from ..data import Operand
from ..operators import Layer, cdist, elementwise, loss
from ..timing import Builder, Contender

SMALL = Operand((2, 8, 8, 8))


@dataclass(frozen=True)
class SmallCalls(Case):
    """Called bare, by position and with default options: a wrapper's microsecond would be a tenth."""

    def contenders(self) -> dict[str, Builder]:
        adder = Layer(SMALL.shape, 8).work("forward")
        works = elementwise("logsigmoid", SMALL), replace(adder, options={**adder.options, "padding": 0})
        return {**{work.operator: partial(self._ours, work) for work in works}, "exp": self._exp}

    def _ours(self, work: Work) -> Contender:
        sets = work.sets(1)
        return Contender(work.ours, sets, self.library, wall_clock=True, check=work.checker(sets[0]))

    def _exp(self) -> Contender:
        """The library's own cheapest kind of operator."""
        xp = importlib.import_module("jax.numpy" if self.library == "jax" else self.library)
        sets = elementwise("logsigmoid", SMALL).sets(1)
        check = partial(checks.compare, expected=checks.as_tensor(sets[0][0]).exp(), bound=checks.FLOAT32)
        return Contender(xp.exp, sets, self.library, wall_clock=True, check=check)


@dataclass(frozen=True)
class NumPyCall(Case):
    """Beside PyTorch on the CPU, with one thread as cupyops has, and with all."""

    work: Work
    library: str = field(default="numpy", kw_only=True)
    precompiled = False

    def contenders(self) -> dict[str, Builder]:
        return {
            "ours": self._ours,
            "eager one-thread": partial(self._torch, 1),
            "eager": partial(self._torch, os.cpu_count() or 1),
        }

    def _ours(self) -> Contender:
        work, sets = self.work, self.work.sets(1, host=True)
        return Contender(work.bind(work.ours), sets, "numpy", check=work.checker(sets[0]))

    def _torch(self, threads: int) -> Contender:
        import torch

        from ..peers import eager

        work, (arrays,) = self.work, self.work.sets(1, host=True)
        by_cdist = work.operator == "adder_conv2d" and work.options["groups"] == 1
        function = work.bind(
            eager.adder_by_cdist if by_cdist else peers.implementation("eager", work.operator)
        )

        def call(*tensors: Any) -> Any:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            return function(*tensors)

        return Contender(call, [[torch.tensor(a) for a in arrays]], "numpy", check=work.checker(arrays))


def cases() -> Iterator[Case]:
    for library in ("cupy", "torch", "jax"):
        yield SmallCalls(f"small-call/{library}", library=library, budget=0.05)
    x = Operand((8, 96, 55, 55))
    for work in (
        elementwise("lrn", x, size=5),
        elementwise("logsigmoid", x),
        loss("smooth_l1_loss", x),
        Layer((32, 16, 32, 32), 16).work("forward"),
        cdist("l1_cdist", Operand((1000, 128)), 1000),
    ):
        yield NumPyCall(f"numpy/{work.operator}", work, budget=0.1)
