"""The launches of the adder convolution and its gradients: each states its problem in axes and strides."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cupyops._arrays import Array, Operand, Shape, compute_type, dense, like, merge_axes
from cupyops._kernels.l1.formulas import ADDER, ADDER_GRADIENT, Affine, Formula
from cupyops._kernels.l1.packed.arrays import workspace_limit
from cupyops._kernels.l1.packed.formats import BYTE_GRID, FLOAT16_TERMS, KNOTS, WORD_GRID, Format
from cupyops._kernels.l1.packed.grid import Grid, find_grid, round_operands
from cupyops._kernels.l1.packed.sums import choose_packed
from cupyops._kernels.l1.packed.weight_gradient import choose_rounded
from cupyops._kernels.l1.problem import WEIGHT, Axis, Problem, Sliding, arrange
from cupyops._kernels.l1.products import add_products
from cupyops._kernels.l1.sums import add_sums
from cupyops._kernels.l1.window import Window
from cupyops._kernels.pointwise import as_array, as_layout, copy, written_as
from cupyops._ops.adder.settings import AdderSettings, FusedSettings
from cupyops._plan.launches import NARROW_OFFSET, Planner


class Strided(NamedTuple):
    """An array, and its strides along the axes of a layer."""

    array: Array | None
    group: int = 0
    filter: int = 0
    channel: int = 0
    spatial: Shape = (0, 0, 0)  # the batch first


class Layer:
    def __init__(
        self,
        x: Array,
        weight: Array,
        settings: AdderSettings,
    ) -> None:
        self.rank, self.groups = settings.rank, settings.groups
        self.filters, self.channels = weight.shape[0] // self.groups, weight.shape[1]
        batch = x.shape[: -self.rank - 1]
        self.windows = [_simplified(w) for w in settings.windows(x.shape, weight.shape)]
        self.output_shape = (*batch, weight.shape[0], *(window.outputs for window in self.windows))
        self.windows.insert(0, Window(*(batch or (1,)) * 2))

    def _image_strides(self, array: Array) -> tuple[int, Shape]:
        batch, channel, *spatial = (0, *array.strides)[-self.rank - 2 :]
        return channel, (batch, *spatial)

    def input(self, array: Array) -> Strided:
        channel, spatial = self._image_strides(array)
        return Strided(array, channel * self.channels, 0, channel, spatial)

    def output(self, array: Array) -> Strided:
        channel, strides = self._image_strides(array)
        spatial = tuple(0 if w.is_whole else s for s, w in zip(strides, self.windows, strict=True))
        return Strided(array, channel * self.filters, channel, 0, spatial)

    def weight(self, array: Array) -> Strided:
        filter_, channel, *taps = array.broadcast_to(array.shape).strides
        return Strided(array, filter_ * self.filters, filter_, channel, (0, *taps))

    def bias(self, array: Array | None) -> Strided:
        return Strided(array, array.strides[0] * self.filters, array.strides[0]) if array else Strided(None)

    def problem(self, dtype: str, *strided: Strided, backward: bool = False) -> Problem:
        """From the source, the weight, the extra array and the result."""

        def axis(extent: int, name: str) -> Axis:
            return Axis(extent, tuple(getattr(w, name) if extent > 1 else 0 for w in strided))

        filters, channels = axis(self.filters, "filter"), axis(self.channels, "channel")
        spatial = [
            Sliding(window, tuple(w.spatial[i] for w in strided)) for i, window in enumerate(self.windows)
        ]
        channels, spatial = _without_whole_windows(channels, spatial)
        arrays: Any = tuple(w.array for w in strided)
        written, summed = (channels, filters) if backward else (filters, channels)
        return arrange(arrays, dtype, [axis(self.groups, "group")], written, summed, spatial, backward)


def _without_whole_windows(channels: Axis, spatial: list[Sliding]) -> tuple[Axis, list[Sliding]]:
    """Where a filter covers a whole axis, its taps are just more channels, if the strides allow."""
    whole = [axis for axis in spatial if axis.window.is_whole]
    axes = [channels, *(Axis(a.window.taps, a.strides) for a in whole)]
    merged = merge_axes(sorted(axes, key=lambda axis: -abs(axis.strides[WEIGHT])), NARROW_OFFSET)
    if [strides[WEIGHT] for _, strides in merged] != [1]:  # as in a dense weight, which some kernels assume
        return channels, spatial
    return Axis(*merged[0]), [axis for axis in spatial if not axis.window.is_whole]


def _simplified(window: Window) -> Window:
    """The same window, without a stride or dilation that has no effect."""
    window = window._replace(dilation=1) if window.taps == 1 else window
    reach = (window.taps - 1) * window.dilation
    return window._replace(stride=min(window.stride, max(1, window.pixels + 2 * window.padding - reach)))


def _batch_outermost(planner: Planner, images: Array, rank: int, dtype: str) -> Array:
    """Threads never run along the batch; were it the fastest axis, each load would fetch its own sector."""
    moving = [axis for axis in images.order if images.shape[axis] > 1 and images.strides[axis]]
    if images.ndim == rank + 2 and moving[-1:] == [0] and any(axis > 1 for axis in moving):
        return as_layout(planner, images, dense(images.shape, dtype))
    return images


def forward(
    planner: Planner, out: Array, x: Array, weight: Array, bias: Array | None, settings: AdderSettings
) -> None:
    with written_as(planner, out) as y:
        _forward(planner, y, out.dtype, x, weight, bias, settings)


def fused(
    planner: Planner,
    out: Array,
    x: Array,
    weight: Array,
    scale: Array,
    shift: Array,
    residual: Array | None,
    levels: Array | None,
    settings: FusedSettings,
) -> None:
    dtype = compute_type(x, weight, scale, shift, residual)
    scale, shift = (as_layout(planner, array, dense(array.shape, dtype)) for array in (scale, shift))
    with written_as(planner, out) as y:
        affine = Affine(
            scale, shift, residual and as_layout(planner, residual, like(y, dtype)), settings.relu
        )
        in_place = (
            levels and not levels.misalignment and levels.has_layout_of(dense(levels.shape, levels.dtype))
        )
        _forward(planner, y, dtype, x, weight, None, settings.adder, affine, levels if in_place else None)


def _forward(
    planner: Planner,
    y: Array,
    dtype: str,
    x: Array,
    weight: Array,
    bias: Array | None,
    settings: AdderSettings,
    affine: Affine | None = None,
    levels: Array | None = None,
) -> None:
    layer = Layer(x, weight, settings)

    def problem(x: Array, weight: Array, bias: Array | None) -> Problem:
        # Without a bias, the scale and the shift still take its strides.
        per_filter = layer.bias(bias or (affine and affine.shift))._replace(array=bias)
        return layer.problem(dtype, layer.input(x), layer.weight(weight), per_filter, layer.output(y))

    if settings.bits is None or not settings.on_grid:
        _add_sums(planner, ADDER, problem(x, weight, bias), [WORD_GRID] if settings.bits else [], affine)
        return
    x = x if settings.x_range else as_layout(planner, x, like(x, dtype))
    grid = find_grid(planner, x, dtype, settings.bits, settings.x_range)
    if packed := choose_packed(planner.gpu, problem(x, weight, bias), BYTE_GRID, passes=2):
        if packed.packing.problem.channels.extent != layer.channels:  # taps have become channels
            levels = None
        packed._replace(packing=packed.packing._replace(levels=levels)).launch(planner, grid, affine)
    else:
        rounded = problem(*round_operands(planner, grid, dtype, x, weight, bias))
        add_sums(planner, ADDER, rounded, affine=affine, room=workspace_limit(rounded) - planner.workspace)


def grad_input(
    planner: Planner, out: Array, grad_output: Operand, x: Array, weight: Array, settings: AdderSettings
) -> None:
    layer, dtype = Layer(x, weight, settings), compute_type(grad_output, x, weight)
    g = as_array(planner, grad_output, layer.output_shape, dtype)
    formats = [FLOAT16_TERMS, KNOTS] if settings.on_grid else [FLOAT16_TERMS] if settings.bits else []
    with written_as(planner, out) as gradient:
        strided = layer.output(g), layer.weight(weight), layer.input(x), layer.input(gradient)
        _add_sums(planner, ADDER_GRADIENT, layer.problem(dtype, *strided, backward=True), formats)


def _add_sums(
    planner: Planner,
    formula: Formula,
    problem: Problem,
    formats: Sequence[Format],
    affine: Affine | None = None,
) -> None:
    """In the quickest of the formats, unless exact arithmetic is quicker."""
    packed = choose_packed(planner.gpu, problem, *formats) if formats else None
    gate = packed and packed.launch(planner, Grid(), affine)
    if not packed or packed.packing.format.gated:
        add_sums(planner, formula, problem, gate=gate, affine=affine)


def grad_weight(
    planner: Planner, out: Array, grad_output: Operand, x: Array, weight: Array, settings: AdderSettings
) -> None:
    layer, dtype = Layer(x, weight, settings), compute_type(grad_output, x, weight)
    g = as_array(planner, grad_output, layer.output_shape, dtype)
    x, g = (_batch_outermost(planner, array, layer.rank, dtype) for array in (x, g))

    def problem(weight: Array, gradient: Array) -> Problem:
        return layer.problem(
            dtype, layer.input(x), layer.weight(weight), layer.output(g), layer.weight(gradient)
        )

    channels_last = dense(out.shape, out.dtype, (0, *range(2, out.ndim), 1))
    copies_weight = weight.dtype != dtype or not weight.has_layout_of(channels_last)
    copies = copies_weight + (not out.has_layout_of(channels_last))
    rounded = settings.bits and choose_rounded(planner.gpu, problem(channels_last, channels_last), copies)
    with written_as(planner, out, channels_last if rounded else None) as gradient:
        if rounded:
            if copies_weight:
                original, weight = weight, planner.temporary(channels_last._replace(dtype=dtype))
                copy(planner, weight, original)
            rounded._replace(problem=problem(weight, gradient)).launch(planner, settings.eta)
        else:
            add_products(planner, problem(weight, gradient), eta=settings.eta)
