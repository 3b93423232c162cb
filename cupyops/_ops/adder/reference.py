"""The adder convolution in NumPy, over blocks of unfolded patches.

Terms have the axes (group, filter, tap, position). A tap runs over a group's channels and the kernel, and a
position over the batch and the output's pixels.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cupyops._arrays import dense
from cupyops._kernels.l1.window import Window
from cupyops._ops.adder.grid import Grid
from cupyops._ops.adder.settings import AdderSettings, FusedSettings
from cupyops._ops.chunks import ComputeType, absolute_difference, compute_type, cuts, sum_terms

_UNFOLDED = 2**19  # elements in a block of patches
_WORTH_SKIPPING = 2**15  # fewer terms take less time than starting another block
_PAIRED = {
    1: (0, 1, 3, 2, 4),
    2: (0, 1, 4, 2, 5, 3, 6),
}  # group, channel, batch, then tap and output by turns

Index = tuple[Any, ...]


def forward(out: np.ndarray, x: np.ndarray, weight: np.ndarray, bias: Any, settings: AdderSettings) -> None:
    """bias - sum |x - w|"""
    if settings.on_grid:
        grid = Grid.of(x, settings)
        # Whole numbers add exactly while the float holds their sum.
        dtype = compute_type(out) if math.prod(weight.shape[1:]) * grid.levels < 2**24 else np.float64
        x_steps, weight_steps, sums = (
            grid.steps(x, dtype),
            grid.steps(weight, dtype),
            np.empty_like(out, dtype),
        )
        forward(sums, x_steps, weight_steps, None, settings._replace(bits=None, x_range=None))
        constants = (0 if bias is None else bias.astype(np.float64)) - grid.lost(weight, weight_steps)
        sums *= grid.step
        np.add(sums, constants.reshape(-1, *(1,) * settings.rank), out=out, casting="same_kind")
        return
    layer = _Layer(compute_type(out), x, weight, settings)
    out[...] = 0 if bias is None else bias.reshape(-1, *(1,) * len(layer.windows))
    for block in layer.blocks([slice(0, count) for count in layer.outputs]):
        patches, filters, y = block.patches(), block.filters(), block.of_output(out)
        distances = np.empty((*filters.shape[:2], 1, patches.shape[3]), layer.dtype)
        sum_terms(layer.dtype, distances, absolute_difference, patches, filters)
        y -= distances.reshape(y.shape)


def fused(
    out: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    scale: np.ndarray,
    shift: np.ndarray,
    residual: np.ndarray | None,
    levels: np.ndarray | None,
    settings: FusedSettings,
) -> None:
    """relu(scale * forward + shift + residual)"""
    dtype = compute_type(out, x, weight, scale, shift, residual)
    y = out if out.dtype == dtype else np.empty_like(out, dtype)
    forward(y, x, weight, None, settings.adder)
    y *= scale.astype(dtype)[:, None, None]
    y += shift.astype(dtype)[:, None, None]
    if residual is not None:
        np.add(y, residual, out=y, dtype=dtype, casting="unsafe")
    out[...] = np.maximum(y, 0, out=y) if settings.relu else y


def grad_input(
    out: np.ndarray, grad_output: Any, x: np.ndarray, weight: np.ndarray, settings: AdderSettings
) -> None:
    """sum grad_output * clip(w - x, -1, 1)"""
    layer = _Layer(compute_type(out, grad_output, x, weight), x, weight, settings)
    total = out if out.dtype == layer.dtype else np.empty_like(out, layer.dtype)
    total[...] = 0
    for block in layer.blocks_on_pixels():
        patches = block.patches()
        sum_terms(layer.dtype, patches, _pull, block.gradients(grad_output), patches, block.filters())
        for pixels, taps in block.overlaps(total, patches):
            pixels += taps
    out[...] = total


def grad_weight(
    out: np.ndarray, grad_output: Any, x: np.ndarray, weight: np.ndarray, settings: AdderSettings
) -> None:
    """sum grad_output * (x - w), multiplied out into a matrix product"""
    layer = _Layer(compute_type(out, grad_output, x, weight), x, weight, settings)
    total = np.zeros(out.shape, layer.dtype)
    for block in layer.blocks_on_pixels():
        g, part = block.gradients(grad_output)[:, :, 0], block.of_weight(total)
        part += (g @ block.patches()[:, 0].mT).reshape(part.shape)
    if all(layer.batch):  # an empty sum is 0, even for an infinite weight
        total -= np.multiply(layer.filter_sums(grad_output), weight, dtype=layer.dtype)
    if layer.eta is not None:
        flat = total.ravel()
        norm = np.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))
        total *= layer.eta * math.sqrt(total.size) / np.maximum(norm, 1e-12)
    out[...] = total


def _pull(g: np.ndarray, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    d = w - x
    return np.multiply(d.clip(-1, 1, out=d), g, out=d)


class _Layer:
    def __init__(
        self,
        dtype: ComputeType,
        x: np.ndarray,
        weight: np.ndarray,
        settings: AdderSettings,
    ) -> None:
        self.dtype, self.x, self.weight = dtype, x, weight
        self.groups, self.eta = settings.groups, settings.eta
        self.windows = settings.windows(x.shape, weight.shape)
        self.batch = x.shape[: -settings.rank - 1]
        self.outputs = tuple(window.outputs for window in self.windows)

    def grouped(self, image: np.ndarray) -> np.ndarray:
        """A view of an input or output as (group, channel, batch, *pixels)."""
        image = image if self.batch else image[None]
        batch, channels, *pixels = image.shape
        split = image.reshape(batch, self.groups, channels // self.groups, *pixels)
        return split.transpose(1, 2, 0, *range(3, split.ndim))

    def filter_sums(self, grad_output: Any) -> np.ndarray:
        """Each filter's sum of `grad_output`, shaped for the weight. Broadcast axes are not walked."""
        terms, count = np.asarray(grad_output), math.prod((*self.batch, *self.outputs))
        if terms.ndim == 0:
            return np.asarray(float(terms) * count)
        terms = terms if self.batch else terms[None]
        terms = terms[*(slice(None if stride else 1) for stride in terms.strides)]
        sums = terms.sum((0, *range(2, terms.ndim)), np.float64, keepdims=True)
        return sums.swapaxes(0, 1) * (count / (terms.size // sums.size))

    def blocks_on_pixels(self) -> Iterator["_Block"]:
        """Leaves out the outputs that read only padding, which can outnumber the rest by any factor."""
        terms = math.prod((*self.batch, *self.outputs, self.weight.size))
        for outputs in itertools.product(*(_runs_on_pixels(window, terms) for window in self.windows)):
            yield from self.blocks(outputs)

    def blocks(self, outputs: Sequence[slice]) -> Iterator["_Block"]:
        if not self.weight.size:
            return
        taps = self.weight.shape[1:]
        positions = (math.prod(self.batch), *(run.stop - run.start for run in outputs))
        # Groups share nothing, so they part first. Taps and positions stay about as many as each other.
        costs = (math.inf, *dense(taps, "").strides, *dense(positions, "").strides)
        filters_per_tap = len(self.weight) // self.groups // math.prod(taps)
        size = _UNFOLDED // max(filters_per_tap, 1)  # a block's outputs must fit too
        for group, *rest in itertools.product(*cuts((self.groups, *taps, *positions), costs, size)):
            batch, *parts = rest[len(taps) :]
            moved = (slice(o.start + p.start, o.start + p.stop) for o, p in zip(outputs, parts, strict=True))
            yield _Block(self, group, rest[: len(taps)], [batch, *moved])


class _Block:
    def __init__(self, layer: _Layer, groups: slice, taps: list[slice], positions: list[slice]) -> None:
        self.layer, self.groups, self.taps, self.positions = layer, groups, taps, positions
        self.shape = [part.stop - part.start for part in (groups, *taps, *positions)]

    def of_output(self, y: np.ndarray) -> np.ndarray:
        return self.layer.grouped(y)[self.groups, :, *self.positions]

    def of_weight(self, weight: np.ndarray) -> np.ndarray:
        return weight.reshape(self.layer.groups, -1, *weight.shape[1:])[self.groups, :, *self.taps]

    def filters(self) -> np.ndarray:
        part = self.of_weight(self.layer.weight)
        return np.ascontiguousarray(part, self.layer.dtype).reshape(*part.shape[:2], -1, 1)

    def gradients(self, grad_output: Any) -> np.ndarray:
        layer = self.layer
        if np.ndim(grad_output) == 0:  # broadcast to the whole output, it may be more than NumPy can index
            positions = math.prod(self.shape[-len(self.positions) :])
            shape = (self.shape[0], len(layer.weight) // layer.groups, 1, positions)
            return np.full(shape, grad_output, layer.dtype)
        part = self.of_output(grad_output)
        return np.ascontiguousarray(part, layer.dtype).reshape(*part.shape[:2], 1, -1)

    def patches(self) -> np.ndarray:
        patches = np.zeros(self.shape, self.layer.dtype)
        for pixels, taps in self.overlaps(self.layer.x, patches):
            taps[...] = pixels
        return patches.reshape(self.shape[0], 1, math.prod(self.shape[1 : 1 + len(self.taps)]), -1)

    def overlaps(self, image: np.ndarray, patches: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Matching views of the image and of the patches. No view of the image holds a pixel twice."""
        image = self.layer.grouped(image)[self.groups, self.taps[0], self.positions[0]]
        patches = patches.reshape(self.shape).transpose(_PAIRED[len(self.layer.windows)])
        for pixels, taps in self.lines:
            yield image[pixels], patches[taps]

    @functools.cached_property
    def lines(self) -> list[tuple[Index, Index]]:
        lines: list[tuple[Index, Index]] = [((...,), (...,))]
        for axis in map(_lines, self.layer.windows, self.taps[1:], self.positions[1:]):
            lines = [((*pixels, p), (*taps, t, o)) for p, t, o in axis for pixels, taps in lines]
        return lines


def _lines(window: Window, taps: slice, outputs: slice) -> Iterator[Index]:
    """Along one axis of a block, off the padding: pixels, and the taps and outputs that read them.

    A line is one tap with many outputs, or one output with many taps, whichever makes fewer lines.
    """
    origin = outputs.start * window.stride + taps.start * window.dilation - window.padding
    by_tap, by_output = (
        (taps.stop - taps.start, window.dilation),
        (outputs.stop - outputs.start, window.stride),
    )
    (count, gap), (length, step) = sorted((by_tap, by_output))
    for line in range(count):
        start = origin + line * gap
        run = _within(window.pixels, start, step, length)
        if run.start < run.stop:
            pixels = slice(start + run.start * step, start + run.stop * step, step)
            yield (pixels, line, run) if by_tap <= by_output else (pixels, run, line)


def _within(pixels: int, start: int, step: int, count: int) -> slice:
    """The `i` below `count` for which 0 <= start + i * step < pixels."""
    return slice(max(0, -(start // step)), min(count, (pixels - 1 - start) // step + 1))


def _runs_on_pixels(window: Window, terms: int) -> list[slice]:
    """Along one axis of a layer of so many terms: runs that hold every output that reads a pixel."""
    pixels, outputs, taps, stride, dilation, padding = window
    between_taps = (dilation - pixels) // stride  # outputs that read only padding
    if between_taps * terms <= _WORTH_SKIPPING * outputs:
        reach = (taps - 1) * dilation
        runs = [_within(pixels + reach, reach - padding, stride, outputs)]
    else:
        reach = (outputs - 1) * stride
        reading = range(taps)[_within(pixels + reach, reach - padding, dilation, taps)]
        runs = [_within(pixels, tap * dilation - padding, stride, outputs) for tap in reading]
    return [run for run in runs if run.start < run.stop]
