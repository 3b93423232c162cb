"""The launches of the L1 distance and its gradient: adder problems whose windows have one tap.

A kernel walks four or five leading axes. Where more do not merge, the arrays are copied, at their own size,
with the axes that broadcast alike side by side.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from cupyops._arrays import Array, Operand, Shape, compute_type, dense, like, merge_axes
from cupyops._kernels.l1.formulas import DISTANCE_GRADIENT, Formula
from cupyops._kernels.l1.problem import GROUP_AXES, OUT, WEIGHT, Axis, Problem, Sliding, arrange
from cupyops._kernels.l1.rows import compared
from cupyops._kernels.l1.sums import add_sums
from cupyops._kernels.l1.window import Window
from cupyops._kernels.pointwise import as_array, as_layout, written_as
from cupyops._operator import NoSettings
from cupyops._plan.launches import NARROW_OFFSET, Planner


class Side(NamedTuple):
    of_b: bool  # the gradient is that of b


def _axes(shape: Shape, *arrays: Array | None) -> list[Axis]:
    """The leading axes, with each matrix stack's strides."""
    strides = [a.broadcast_to(shape + a.shape[-2:]).strides if a else (0,) * len(shape) for a in arrays]
    return [Axis(extent, tuple(s[axis] for s in strides)) for axis, extent in enumerate(shape)]


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """Slowest first: by the result's strides, or where it does not move, by the weight's."""
    ordered = sorted(axes, key=lambda axis: (-abs(axis.strides[OUT]), -abs(axis.strides[WEIGHT])))
    return [Axis(*axis) for axis in merge_axes(ordered, NARROW_OFFSET)]


def _forms(
    arrays: tuple[Array, Array, Array | None, Array],
    dtype: str,
    lead: Sequence[Axis],
    rows: Axis,
    outputs: Axis,
    channels: Axis,
    taps: Axis | None = None,
) -> list[Problem]:
    """The problem, unless it has too many axes. Those along which the weight repeats may join the rows."""
    groups = _merged(lead)
    wanted = 2 if len(groups) > GROUP_AXES + 1 and not taps else 1
    repeated = [axis for axis in groups if axis.strides[WEIGHT] == 0][-wanted:]
    groups = [axis for axis in groups if not any(axis is other for other in repeated)]
    if len(groups) > GROUP_AXES:
        return []
    spatial = [Sliding.plain(*axis) for axis in (*repeated, rows)]
    if taps:
        spatial.insert(-1, Sliding(Window(taps.extent, 1, taps.extent), taps.strides))
    return [arrange(arrays, dtype, groups, outputs, channels, spatial)]


def _add(planner: Planner, formula: Formula, forms: Sequence[Problem]) -> None:
    if not forms:
        raise ValueError("the arrays are too large for one call on the GPU; split a leading axis")
    add_sums(planner, formula, *forms)


def _matrix_strides(array: Array) -> Shape:
    return array.broadcast_to(array.shape).strides[-2:]


def _with_rank(array: Array, rank: int) -> Array:
    return array.broadcast_to((1,) * (rank - array.ndim) + array.shape)


def _reordered(planner: Planner, array: Array, order: Shape, dtype: str, whole: Container[int] = ()) -> Array:
    """The array in this memory order. Its broadcast axes still take no room, unless they are in `whole`."""
    shape = tuple(n if array.strides[i] or i in whole else min(n, 1) for i, n in enumerate(array.shape))
    return as_layout(planner, array._replace(shape=shape), dense(shape, dtype, order)).broadcast_to(
        array.shape
    )


def distances(planner: Planner, out: Array, a: Array, b: Array, settings: NoSettings) -> None:
    a, b, layout = _with_rank(a, out.ndim), _with_rank(b, out.ndim), like(out, out.dtype)
    if not _distance_forms(layout, a, b, out.dtype):
        *lead, rows, columns = range(out.ndim)
        order = (*sorted(lead, key=lambda i: (a.strides[i] == 0, b.strides[i] == 0)), rows, columns)
        a, b = (_reordered(planner, m, order, out.dtype) for m in (a, b))
        layout = dense(out.shape, out.dtype, order)
    formula, dtype, a, b = compared(a, b, out.dtype)
    with written_as(planner, out, layout) as result:
        _add(planner, formula, _distance_forms(result, a, b, dtype))


def _distance_forms(out: Array, a: Array, b: Array, dtype: str) -> list[Problem]:
    def forms(source: Array, weight: Array, along_source: int, along_weight: int) -> list[Problem]:
        (source_row, source_k), (weight_row, weight_k) = _matrix_strides(source), _matrix_strides(weight)
        return _forms(
            (source, weight, None, out),
            dtype,
            _axes(out.shape[:-2], source, weight, None, out),
            rows=Axis(source.shape[-2], (source_row, 0, 0, along_source)),
            outputs=Axis(weight.shape[-2], (0, weight_row, 0, along_weight)),
            channels=Axis(a.shape[-1], (source_k, weight_k, 0, 0)),
        )

    along_a, along_b = _matrix_strides(out)
    return forms(b, a, along_b, along_a) + forms(a, b, along_a, along_b)


def gradient(planner: Planner, out: Array, grad_output: Operand, a: Array, b: Array, side: Side) -> None:
    """`out` is dense. The sum runs over the other side's rows, and over the axes that this side repeats."""
    dtype, rank = compute_type(grad_output, a, b), max(a.ndim, b.ndim)
    a, b, out = (_with_rank(m, rank) for m in (a, b, out))
    lead = tuple(n if m == 1 else m for m, n in zip(a.shape[:-2], b.shape[:-2], strict=True))
    g = as_array(planner, grad_output, (*lead, a.shape[-2], b.shape[-2]), dtype)
    own, other = (b, a) if side.of_b else (a, b)
    if side.of_b:  # so that its rows are this side's
        g = g._replace(shape=(*lead, *g.shape[:-3:-1]), strides=(*g.strides[:-2], *g.strides[:-3:-1]))

    layout = out
    if not _gradient_forms(dtype, g, other, own, out):
        *axes, rows, columns = range(rank)
        summed = [i for i in axes if own.shape[i] != lead[i]]

        def kind(i: int) -> tuple[bool, ...]:
            """Last come the summed axes that merge with the other side's rows."""
            return (
                i in summed,
                bool(g.strides[i]) == bool(g.strides[-1]),
                i in summed or bool(other.strides[i]),
            )

        order = (*sorted(axes, key=kind), rows, columns)
        g = _reordered(planner, g, (*order[:-2], columns, rows), dtype)
        other = _reordered(planner, other, order, dtype, [*summed, rows])
        own = as_layout(planner, own, dense(own.shape, dtype, order))
        layout = dense(out.shape, out.dtype, order)
    with written_as(planner, out, layout) as result:
        _add(planner, DISTANCE_GRADIENT, _gradient_forms(dtype, g, other, own, result))


def _gradient_forms(dtype: str, g: Array, other: Array, own: Array, out: Array) -> list[Problem]:
    arrays = g, other, own, out
    (g_row, g_other), (other_row, other_k), (own_row, own_k), (out_row, out_k) = map(_matrix_strides, arrays)
    axes = list(zip(_axes(g.shape[:-2], *arrays), own.shape, strict=False))
    kept, summed = ([axis for axis, n in axes if (n == axis.extent) == keeps] for keeps in (True, False))
    summed = _merged([*summed, Axis(other.shape[-2], (g_other, other_row, 0, 0))])
    channels, *taps = sorted(summed, key=lambda axis: -axis.extent) or [Axis()]
    if any(axis.extent == 0 for axis in summed):
        channels, taps = Axis(0), []
    rows = Axis(own.shape[-2], (g_row, 0, own_row, out_row))
    outputs = Axis(own.shape[-1], (0, other_k, own_k, out_k))
    return _forms(arrays, dtype, kept, rows, outputs, channels, *taps) if len(taps) <= 1 else []
