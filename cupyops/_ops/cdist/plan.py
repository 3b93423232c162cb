"""The launches of the L1 distance and its gradient: adder problems whose windows have one tap."""

from collections.abc import Sequence
from typing import NamedTuple

from cupyops._arrays import Array, Operand, Shape, compute_type, dense, merge_axes
from cupyops._kernels.l1.problem import GROUP_AXES, WEIGHT, Axis, Problem, Sliding, Term, arrange
from cupyops._kernels.l1.sums import add_sums
from cupyops._kernels.l1.window import Window
from cupyops._kernels.pointwise import as_array, as_layout, written_as
from cupyops._operator import NoSettings
from cupyops._plan.launches import NARROW_OFFSET, Planner

DISTANCE = Term("Distance<1>", 2, anchored=False)
SIGNED_PUSH = Term("SignedPush", 4, anchored=True)


class Side(NamedTuple):
    of_b: bool  # the gradient is that of b


def _axes(shape: Shape, *arrays: Array | None) -> list[Axis]:
    """The leading axes, with each matrix stack's strides."""
    strides = [a.broadcast_to(shape + a.shape[-2:]).strides if a else (0,) * len(shape) for a in arrays]
    return [Axis(extent, tuple(s[axis] for s in strides)) for axis, extent in enumerate(shape)]


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    return [Axis(*axis) for axis in merge_axes(axes, NARROW_OFFSET)]


def _problem(
    arrays: tuple[Array, Array, Array | None, Array],
    dtype: str,
    lead: Sequence[Axis],
    rows: Axis,
    outputs: Axis,
    channels: Axis,
    taps: Axis | None = None,
) -> Problem:
    """Leading axes along which the weight repeats join the rows, as far as their strides allow."""
    groups = _merged(lead)
    repeated = [axis for axis in groups if axis.strides[WEIGHT] == 0][-1:]
    groups = [axis for axis in groups if not any(axis is other for other in repeated)]
    spatial = [Sliding.plain(*axis) for axis in (*repeated, rows)]
    if taps:
        spatial.insert(-1, Sliding(Window(taps.extent, 1, taps.extent), taps.strides))
    return arrange(arrays, dtype, groups, outputs, channels, spatial)


def _matrix_strides(array: Array) -> Shape:
    return array.broadcast_to(array.shape).strides[-2:]


def distances(planner: Planner, out: Array, a: Array, b: Array, settings: NoSettings) -> None:
    lead = out.shape[:-2]
    if len(_merged(_axes(lead, a, b, out))) > GROUP_AXES:
        a, b = (as_layout(planner, m, dense(lead + m.shape[-2:], out.dtype)) for m in (a, b))
        layout = dense(out.shape, out.dtype)
    else:
        layout = None

    with written_as(planner, out, layout) as result:

        def form(source: Array, weight: Array, along_source: int, along_weight: int) -> Problem:
            (source_row, source_k), (weight_row, weight_k) = _matrix_strides(source), _matrix_strides(weight)
            return _problem(
                (source, weight, None, result),
                out.dtype,
                _axes(lead, source, weight, None, result),
                rows=Axis(source.shape[-2], (source_row, 0, 0, along_source)),
                outputs=Axis(weight.shape[-2], (0, weight_row, 0, along_weight)),
                channels=Axis(a.shape[-1], (source_k, weight_k, 0, 0)),
            )

        along_a, along_b = _matrix_strides(result)
        add_sums(planner, DISTANCE, form(b, a, along_b, along_a), form(a, b, along_a, along_b))


def gradient(planner: Planner, out: Array, grad_output: Operand, a: Array, b: Array, side: Side) -> None:
    """`out` is dense. The sum runs over the other side's rows, and over the axes that this side repeats."""
    of_b = side.of_b
    dtype, rank = compute_type(grad_output, a, b), max(a.ndim, b.ndim) - 2
    a_lead, b_lead = ((1,) * (rank + 2 - m.ndim) + m.shape[:-2] for m in (a, b))
    lead = tuple(n if m == 1 else m for m, n in zip(a_lead, b_lead, strict=True))
    g = as_array(planner, grad_output, (*lead, a.shape[-2], b.shape[-2]), dtype)
    own, other, own_lead = (b, a, b_lead) if of_b else (a, b, a_lead)

    kept, summed = _split_axes(lead, own_lead, (g, other, own, out))
    if len(kept) <= GROUP_AXES and len(summed) <= 1:
        _add_gradient(planner, dtype, lead, own_lead, (g, other, own, out), of_b)
        return
    # Any pattern of broadcasting is two axes once the summed ones come first in dense copies.
    order = (*sorted(range(rank), key=lambda axis: own_lead[axis] == lead[axis]), rank, rank + 1)
    g, other = (as_layout(planner, m, dense(lead + m.shape[-2:], dtype, order)) for m in (g, other))
    own = as_layout(planner, own, dense(own.shape, dtype))
    with written_as(planner, out, dense(out.shape, out.dtype)) as result:
        _add_gradient(planner, dtype, lead, own_lead, (g, other, own, result), of_b)


def _split_axes(lead: Shape, own_lead: Shape, arrays: Sequence[Array]) -> tuple[list[Axis], list[Axis]]:
    """The leading axes that a gradient keeps, and those that it sums over."""
    axes = list(zip(_axes(lead, *arrays), own_lead, strict=True))
    kept = [axis for axis, extent in axes if extent == axis.extent]
    return _merged(kept), _merged([axis for axis, extent in axes if extent != axis.extent])


def _add_gradient(
    planner: Planner,
    dtype: str,
    lead: Shape,
    own_lead: Shape,
    arrays: tuple[Array, Array, Array, Array],
    of_b: bool,
) -> None:
    (g_row, g_other), (other_row, other_k), (own_row, own_k), (out_row, out_k) = map(_matrix_strides, arrays)
    if of_b:
        g_row, g_other = g_other, g_row
    _, other, own, _ = arrays
    kept, summed = _split_axes(lead, own_lead, arrays)
    summed = _merged([*summed, Axis(other.shape[-2], (g_other, other_row, 0, 0))])
    channels, *taps = sorted(summed, key=lambda axis: -axis.extent) or [Axis()]
    if any(axis.extent == 0 for axis in summed):
        channels, taps = Axis(0), []
    rows, outputs = (
        Axis(own.shape[-2], (g_row, 0, own_row, out_row)),
        Axis(own.shape[-1], (0, other_k, own_k, out_k)),
    )
    add_sums(planner, SIGNED_PUSH, _problem(arrays, dtype, kept, rows, outputs, channels, *taps))
