"""Where the host's time counts: small calls on the GPU, and the NumPy path."""

import importlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from .. import peers
from ..cases import Record, Work, record
from ..data import Operand
from ..libraries import Thunk
from ..operators import Layer, elementwise, loss
from ..timing import Contender, measure

# What a small call is compared with: the library's own cheapest kind of operator.
BASELINES = {
    "cupy": ("cupy", "exp"),
    "torch": ("torch.nn.functional", "logsigmoid"),
    "jax": ("jax.nn", "log_sigmoid"),
}


def families(x: Operand) -> list[Work]:
    """One call of each memory-bound operator, and of its gradient."""
    return [
        *(elementwise(operator, x, size=5) for operator in ("lrn", "lrn_grad")),
        *(elementwise(operator, x) for operator in ("logsigmoid", "logsigmoid_grad")),
        *(loss(operator, x) for operator in ("smooth_l1_loss", "smooth_l1_loss_grad")),
    ]


@dataclass(frozen=True)
class SmallCall:
    name: str
    work: Work
    library: str

    def warm_ups(self, chosen_peers: Collection[str]) -> list[Thunk]:
        return [self.work.run_once]

    def run(self, chosen_peers: Collection[str]) -> Record:
        sets, ours = self.work.sets(1), self.work.ours
        module, function = BASELINES[self.library]
        baseline = getattr(importlib.import_module(module), function)
        # Called bare, by position and with default options: a wrapper's microsecond would be a tenth.
        contenders = {
            "ours": Contender(ours, sets, self.library, wall_clock=True),
            "baseline": Contender(baseline, [sets[0][-1:]], self.library, wall_clock=True),
        }
        return record(measure(contenders, budget=0.05))


@dataclass(frozen=True)
class NumPyCall:
    """Beside the obvious NumPy expression, or else beside PyTorch on the CPU."""

    name: str
    work: Work
    against_torch: bool = False
    library = "numpy"

    def warm_ups(self, chosen_peers: Collection[str]) -> list[Thunk]:
        return []

    def run(self, chosen_peers: Collection[str]) -> Record:
        work, sets = self.work, self.work.sets(1, host=True)
        contenders = {"ours": Contender(work.bind(work.ours), sets, "numpy")}
        if not self.against_torch:
            contenders["baseline"] = Contender(
                work.bind(peers.expression("numpy", work.operator)), sets, "numpy"
            )
        elif "eager" in chosen_peers:
            import torch

            tensors = [[torch.tensor(array) for array in sets[0]]]
            contenders["eager"] = Contender(
                work.bind(peers.implementation("eager", work.operator)), tensors, "numpy"
            )
        return record(measure(contenders), input=sum(operand.nbytes for operand in work.operands.values()))


def cases() -> Iterator[SmallCall | NumPyCall]:
    small = Operand((2, 8, 8, 8))
    for library in BASELINES:
        for work in (*families(small), Layer(small.shape, 8).work("forward")):
            yield SmallCall(f"small-call/{library}/{work.operator}", work, library)
    for work in families(Operand((8, 96, 55, 55))):
        yield NumPyCall(f"numpy/{work.operator}", work)
