"""Adders, distances and their input gradients: list the ways to cover a problem, and take the quickest."""

from collections.abc import Iterator

from cupyops._arrays import Array
from cupyops._kernels.l1 import costs
from cupyops._kernels.l1.direct import Direct, direct_estimates
from cupyops._kernels.l1.formulas import Affine, Formula
from cupyops._kernels.l1.partials import WORKSPACE_BYTES, shared_sum
from cupyops._kernels.l1.problem import SOURCE, Problem
from cupyops._kernels.l1.tiled import LENGTHS, Tiled, tiled_estimates
from cupyops._plan.gpu import WARP, Gpu
from cupyops._plan.launches import Planner


def add_sums(
    planner: Planner,
    formula: Formula,
    *forms: Problem,
    gate: Array | None = None,
    affine: Affine | None = None,
    room: int = WORKSPACE_BYTES,
) -> None:
    """Launch the quickest of several forms of one problem, whose result is dense.

    With a `gate`, an int32 on the device, it is one launch, which does nothing if the gate holds 0.
    Partial results take at most `room` bytes.
    """
    best = costs.quickest(
        (cycles, choice)
        for form in forms
        for cycles, choice in sum_estimates(planner.gpu, formula, form)
        # An epilogue's own arrays know of no splits.
        if choice.splits == 1 or (not (gate or formula.more) and choice.splits * form.partial_bytes <= room)
    )
    formula = formula.then(affine.of_split(best.splits)) if affine else formula
    best, p = best._replace(formula=formula.gated(gate) if gate else formula), best.problem
    with shared_sum(planner, p.out, p.dtype, best.splits, relu=bool(affine and affine.relu)) as out:
        best.launch(planner, out)


def sum_estimates(gpu: Gpu, formula: Formula, p: Problem) -> Iterator[tuple[float, Tiled | Direct]]:
    """Each way to launch, with its cycles."""
    yield from _estimates(gpu, formula, p)
    trimmed = p._replace(trimmed=True)
    useful = trimmed.reach(p.y, 1) * trimmed.reach(p.x, 1)
    if p.backward and not p.one_tap and useful < gpu.tuning.trimmed_share:
        yield from _estimates(gpu, formula, trimmed)


def _estimates(gpu: Gpu, formula: Formula, p: Problem) -> Iterator[tuple[float, Tiled | Direct]]:
    transposed = p.transposed()
    yield from tiled_estimates(gpu, p, formula)
    # Strips along y waste less of a very short row, but seldom coalesce better.
    scattered = p.scattered(SOURCE, p.channels, p.x)
    if scattered or p.trimmed or p.phase_extent(p.x) < min(LENGTHS) < p.phase_extent(p.y):
        yield from tiled_estimates(gpu, transposed, formula)

    tuning, channels = gpu.tuning.direct, p.channels.extent
    light = p.one_tap and (channels < tuning.few_channels or p.out.size * channels <= tuning.few_terms)
    if light or scattered or p.trimmed or p.outputs.extent < tuning.few_outputs or p.strip_count(1) <= WARP:
        yield from direct_estimates(gpu, p, formula)
        yield from direct_estimates(gpu, transposed, formula)
