"""Distances and their gradients: list the ways to cover a problem, and take the quickest."""

from collections.abc import Iterator

from cupyops._kernels.l1.direct import Direct, timed_direct
from cupyops._kernels.l1.partials import shared_sum
from cupyops._kernels.l1.problem import SOURCE, Problem, Term
from cupyops._kernels.l1.tiled import PLACES, Tiled, timed_tilings
from cupyops._plan.gpu import WARP, Gpu
from cupyops._plan.launches import Planner

FEW = 8  # outputs or channels, below which a tile has little to share
FEW_TERMS = 2**23  # done before a tile's pipeline has filled


def candidates(gpu: Gpu, term: Term, problem: Problem) -> Iterator[tuple[float, Tiled | Direct]]:
    turned = problem.transposed()
    yield from timed_tilings(gpu, problem, term)
    # Strips across the rows waste less of a very short row, but seldom coalesce better.
    scattered = problem.scattered(SOURCE, problem.channels, problem.x)
    if scattered or problem.places(problem.x) < min(PLACES) < turned.places(turned.x):
        yield from timed_tilings(gpu, turned, term)

    channels = problem.channels.extent
    light = problem.one_tap and (channels < FEW or problem.out.size * channels <= FEW_TERMS)
    if light or scattered or problem.outputs.extent < FEW or problem.strip_count(1) <= WARP:
        yield from timed_direct(gpu, problem, term)
        yield from timed_direct(gpu, turned, term)


def add_sums(planner: Planner, term: Term, *forms: Problem) -> None:
    """Launch the quickest of several forms of one problem, whose result is dense."""
    timed = (pair for form in forms for pair in candidates(planner.gpu, term, form))
    _, best = min(timed, key=lambda pair: pair[0])
    with shared_sum(planner, best.problem.out, best.problem.dtype, best.splits) as out:
        best.launch(planner, out)
