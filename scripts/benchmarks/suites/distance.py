"""L1 distance."""

from collections.abc import Iterator
from itertools import product

from ..cases import Call
from ..data import Operand
from ..operators import cdist, dims
from ..peers import XLA_FORMS

# Rows of a, rows of b, and their length.
SHAPES = [(4096, 4096, 256), (8192, 8192, 3), (1, 2**20, 128)]
FURTHER_SHAPES = [(8192, 8192, 256), (4096, 4096, 16), (262144, 8, 64), (64, 64, 65536)]


def _calls(suite: str, shapes: list[tuple[int, int, int]], peers: tuple[str, ...]) -> Iterator[Call]:
    for (p, r, k), operator in product(shapes, ("l1_cdist", "l1_cdist_grad")):
        work = cdist(operator, Operand((p, k)), r)
        yield Call(f"{suite}/{operator}/{dims((p, r, k))}", work, peers, limit=False)


def cases() -> Iterator[Call]:
    return _calls("cdist", SHAPES, ("eager", "compile expression", *XLA_FORMS))


def further_cases() -> Iterator[Call]:
    return _calls("cdist-shapes", FURTHER_SHAPES, ("eager",))
