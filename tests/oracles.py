"""Float64 oracles for every operator, and the accuracy that a result must reach.

Nothing here comes from cupyops, and each formula takes another route than the library's: band matrices for
LRN, SciPy's special functions and distances, an index table for the adder's patches. An oracle has the
signature of the function that it checks and returns an `Exact`, for `assert_close`; `check` does
both on a backend.
"""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special
from scipy.spatial.distance import cdist

FLOATS = ("float16", "bfloat16", "float32", "float64")


class Exact(NamedTuple):
    """A float64 result. A sum also has the sum of its terms' magnitudes; an adder's, their number too."""

    value: np.ndarray
    magnitude: np.ndarray | None = None
    terms: int = 0


def f64(array):
    return np.asarray(array).astype(np.float64)


def normal(shape, dtype="float32", *, seed=0, scale=1.0):
    """Seeded normal values, as an array even when 0-d."""
    return np.asarray(scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def channels_last(array):
    """The same values, with axis 1 innermost in memory."""
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def shifted(array, elements=1):
    """A dense copy that starts `elements` past a 16-byte boundary."""
    buffer = np.empty(array.size + 16 + elements, array.dtype)
    start = -buffer.ctypes.data % 16 // array.itemsize + elements
    view = buffer[start : start + array.size].reshape(array.shape)
    view[...] = array
    return view


def accumulator(dtype):
    """The type in which `dtype` computes, and in which its long sums come back."""
    return np.promote_types(dtype, np.float32)


def ulp(value, dtype):
    """The spacing of `dtype` at each value."""
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(np.clip(np.abs(value), float(info.smallest_normal), float(info.max)))
    return np.ldexp(float(info.eps), exponent - 1)


def assert_close(actual, exact, dtype=None, *, ulps=None, equal_nan=False):
    """Hold every element of a NumPy array to the documented accuracy of its dtype.

    `exact` is an `Exact` or plain values. `ulps` replaces float32's 1e-5. NaN fails, unless `equal_nan` is
    set and the oracle has it in the same place.
    """
    value, magnitude, terms = exact if isinstance(exact, Exact) else Exact(exact)
    actual, value = np.asarray(actual), f64(value)
    assert actual.shape == value.shape, f"shape {actual.shape}, expected {value.shape}"
    assert dtype is None or actual.dtype == dtype, f"dtype {actual.dtype}, expected {dtype}"
    if actual.dtype.kind == "i":
        np.testing.assert_array_equal(actual, value)
        return

    with np.errstate(all="ignore"):
        spacing = ulp(value, actual.dtype)
        relative = 1e-13 if actual.itemsize == 8 else max(1e-5, terms * 2.0**-24)
        if magnitude is not None:
            bound = relative * magnitude + spacing / 2
        elif actual.itemsize == 2:
            bound = spacing
        elif actual.itemsize == 4 and ulps is not None:
            bound = ulps * spacing
        else:
            bound = relative * np.abs(value)
        # The GPU flushes subnormals of the compute type to zero.
        tiny = float(np.finfo(accumulator(actual.dtype)).smallest_normal)
        bound = np.where(np.abs(value) < tiny, np.maximum(bound, tiny), bound)

        got = f64(actual)
        good = np.isfinite(value) & (np.abs(got - value) <= bound)
        good |= np.isinf(got) & (got == f64(value.astype(actual.dtype)))
        if equal_nan:
            good |= np.isnan(got) & np.isnan(value)
    if not good.all():
        first = tuple(np.argwhere(~good)[0].tolist())
        raise AssertionError(
            f"{np.count_nonzero(~good)} of {good.size} {actual.dtype} elements are off; at {first}: "
            f"{got[first]:.17g}, expected {value[first]:.17g} within {bound[first]:.3g}"
        )


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def logsigmoid(x):
    return Exact(special.log_expit(f64(x)))


def logsigmoid_grad(grad_output, x):
    return Exact(f64(grad_output) * special.expit(-f64(x)))


def lrn_window(channels, size, convention="torch"):
    """The boolean matrix whose row i marks the channels in the window of channel i."""
    before = size // 2 if convention == "torch" else (size - 1) // 2
    offset = np.arange(channels) - np.arange(channels)[:, None]
    return (-before <= offset) & (offset < size - before)


def _along(axis, matrix, x):
    return np.moveaxis(np.tensordot(f64(matrix), x, (1, axis)), 0, axis)


def lrn(x, size=5, alpha=1e-4, beta=0.75, k=1.0, *, axis=1, convention="torch"):
    x, a = f64(x), alpha if convention == "alexnet" else alpha / size
    return Exact(x / (k + a * _along(axis, lrn_window(x.shape[axis], size, convention), x * x)) ** beta)


def lrn_grad(grad_output, x, size=5, alpha=1e-4, beta=0.75, k=1.0, *, axis=1, convention="torch"):
    g, x, a = f64(grad_output), f64(x), alpha if convention == "alexnet" else alpha / size
    window = lrn_window(x.shape[axis], size, convention)
    base = k + a * _along(axis, window, x * x)
    direct = g / base**beta
    through_sum = -2 * a * beta * direct * x / base
    return Exact(
        direct + x * _along(axis, window.T, through_sum),
        np.abs(direct) + np.abs(x) * _along(axis, window.T, np.abs(through_sum)),
    )


def _weighted(terms, weight):
    return terms if weight is None else np.where(f64(weight) == 0, 0.0, terms) * f64(weight)


def _loss(terms, reduction, weight):
    terms = _weighted(terms, weight)
    if reduction == "none":
        return Exact(terms)
    count = terms.size if reduction == "mean" else 1
    return Exact(terms.sum() / count, np.abs(terms).sum() / count) if count else Exact(np.float64("nan"))


def _loss_grad(grad_output, slopes, reduction, weight):
    return Exact(_weighted(f64(grad_output) * slopes, weight) / (slopes.size if reduction == "mean" else 1))


def smooth_l1_loss(x, target, *, beta=1.0, reduction="mean", weight=None):
    d = f64(x) - f64(target)
    return _loss(special.huber(beta, d) / beta if beta else np.abs(d), reduction, weight)


def smooth_l1_loss_grad(grad_output, x, target, *, beta=1.0, reduction="mean", weight=None):
    d = f64(x) - f64(target)
    return _loss_grad(grad_output, np.clip(d, -beta, beta) / beta if beta else np.sign(d), reduction, weight)


def huber_loss(x, target, *, delta=1.0, reduction="mean", weight=None):
    return _loss(special.huber(delta, f64(x) - f64(target)), reduction, weight)


def huber_loss_grad(grad_output, x, target, *, delta=1.0, reduction="mean", weight=None):
    return _loss_grad(grad_output, np.clip(f64(x) - f64(target), -delta, delta), reduction, weight)


def smooth_l1_loss_and_grad(x, target, *, grad_output=1.0, **options):
    return smooth_l1_loss(x, target, **options), smooth_l1_loss_grad(grad_output, x, target, **options)


def huber_loss_and_grad(x, target, *, grad_output=1.0, **options):
    return huber_loss(x, target, **options), huber_loss_grad(grad_output, x, target, **options)


def _pull(g, rows, others, slope):
    """sum_r g[b, p, r] * slope(others[b, r] - rows[b, p]), and the sum of those terms' magnitudes."""
    total, magnitude = np.zeros((2, *rows.shape))
    step = max(1, 2**16 // max(1, others.size))  # rows at a time, so that the differences stay in cache
    for start in range(0, rows.shape[1], step):
        part = np.s_[:, start : start + step]
        slopes = slope(others[:, None] - rows[part][:, :, None])
        total[part] = (g[part][:, :, None] @ slopes)[:, :, 0]
        magnitude[part] = (np.abs(g[part][:, :, None]) @ np.abs(slopes))[:, :, 0]
    return total, magnitude


def _distances(a, b):
    distances = [cdist(rows, others, "cityblock") for rows, others in zip(a, b, strict=True)]
    return np.reshape(distances, (len(a), a.shape[1], b.shape[1]))


def _stacked(a, b):
    """The leading shape of a and b together, and both as stacks of as many matrices."""
    lead = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    stacks = (np.broadcast_to(f64(v), lead + v.shape[-2:]) for v in (a, b))
    return lead, *(stack.reshape(math.prod(lead), *stack.shape[-2:]) for stack in stacks)


def l1_cdist(a, b):
    lead, a, b = _stacked(a, b)
    distances = _distances(a, b).reshape(*lead, a.shape[1], b.shape[1])
    return Exact(distances, distances, a.shape[2])


def l1_cdist_grad(grad_output, a, b):
    lead, rows, others = _stacked(a, b)
    pairs = rows.shape[1], others.shape[1]
    g = np.broadcast_to(f64(grad_output), lead + pairs).reshape(len(rows), *pairs)

    def gradient(shape, g, rows, others):
        padded = (1,) * (len(lead) + 2 - len(shape)) + shape
        repeated = tuple(axis for axis in range(len(lead)) if padded[axis] == 1)
        sums = (v.reshape(lead + shape[-2:]) for v in _pull(g, rows, others, lambda d: np.sign(-d)))
        terms = others.shape[1] * math.prod(lead[axis] for axis in repeated)
        return Exact(*(v.sum(repeated).reshape(shape) for v in sums), terms)

    return gradient(a.shape, g, rows, others), gradient(b.shape, g.swapaxes(1, 2), others, rows)


def l1_knn(queries, data, k):
    distances = cdist(f64(queries), f64(data), "cityblock")
    indices = np.argsort(distances, stable=True)[:, :k]
    nearest = np.take_along_axis(distances, indices, 1)
    return Exact(nearest, nearest, data.shape[1]), Exact(indices)


def l1_knn_grad(grad_output, queries, data, k):
    """That of all the distances, of which only the nearest count."""
    g = np.zeros((len(queries), len(data)))
    np.put_along_axis(g, l1_knn(queries, data, k)[1].value, grad_output, 1)
    return l1_cdist_grad(g, queries, data)


class _Unfolded:
    """A 1-D or 2-D layer as one matrix of patches and one of filters for each group."""

    def __init__(self, x, weight, stride=1, padding=0, dilation=1, groups=1):
        rank = weight.ndim - 2
        stride, dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
        reach = dilation * (np.array(weight.shape[2:]) - 1)
        if isinstance(padding, str):
            pads = [(r // 2, r - r // 2) if padding == "same" else (0, 0) for r in reach]
        else:
            pads = [(p, p) for p in np.broadcast_to(padding, rank)]

        # Padded taps point at one extra pixel, which holds zero.
        area = math.prod(x.shape[-rank:])
        pixels = np.pad(np.arange(area).reshape(x.shape[-rank:]), pads, constant_values=area)
        steps = tuple(slice(None, None, step) for step in (*stride, *dilation))
        windows = sliding_window_view(pixels, tuple(reach + 1))[steps]
        self.index = windows.reshape(math.prod(windows.shape[:rank]), -1)
        self.out_shape = (*x.shape[: -rank - 1], len(weight), *windows.shape[:rank])

        self.batch = math.prod(x.shape[: -rank - 1])
        self.filters = f64(weight).reshape(groups, len(weight) // groups, -1)
        images = f64(x).reshape(self.batch, groups, weight.shape[1], area)
        self.images = np.pad(images, [(0, 0), (0, 0), (0, 0), (0, 1)])
        self.gathered = self.images[..., self.index].transpose(1, 0, 3, 2, 4)
        self.patches = self.gathered.reshape(groups, self.batch * len(self.index), self.filters.shape[2])

    def to_rows(self, grad_output):
        groups, filters, _ = self.filters.shape
        g = np.broadcast_to(f64(grad_output), self.out_shape)
        g = g.reshape(self.batch, groups, filters, len(self.index)).transpose(1, 0, 3, 2)
        return g.reshape(groups, self.patches.shape[1], filters)

    def to_output(self, rows):
        rows = rows.reshape(len(rows), self.batch, len(self.index), rows.shape[2])
        return rows.transpose(1, 0, 3, 2).reshape(self.out_shape)

    def to_input(self, patches):
        images = np.zeros_like(self.images)
        np.add.at(images, (..., self.index), patches.reshape(self.gathered.shape).transpose(1, 0, 3, 2, 4))
        return images[..., :-1]


def adder_conv2d(x, weight, bias=None, *geometry, eta=None, **options):
    layer = _Unfolded(x, weight, *geometry, **options)
    distance = layer.to_output(_distances(layer.patches, layer.filters))
    bias = 0.0 if bias is None else f64(bias).reshape((-1,) + (1,) * (weight.ndim - 2))
    return Exact(bias - distance, np.abs(bias) + distance, weight[0].size)


def adder_conv2d_fused(x, weight, scale, shift, *geometry, residual=None, relu=True, **options):
    value, magnitude, terms = adder_conv2d(x, weight, None, *geometry, **options)
    scale, shift = f64(scale)[:, None, None], f64(shift)[:, None, None]
    residual = 0.0 if residual is None else f64(residual)
    value = scale * value + shift + residual
    magnitude = np.abs(scale) * magnitude + np.abs(shift) + np.abs(residual)
    return Exact(np.maximum(value, 0) if relu else value, magnitude, terms)


def adder_conv2d_grad_input(grad_output, x, weight, *geometry, **options):
    layer = _Unfolded(x, weight, *geometry, **options)
    sums = _pull(layer.to_rows(grad_output), layer.patches, layer.filters, lambda d: d.clip(-1, 1, out=d))
    terms = layer.filters.shape[1] * weight[0, 0].size
    return Exact(*(layer.to_input(v).reshape(x.shape) for v in sums), terms)


def adder_conv2d_grad_weight(grad_output, x, weight, *geometry, eta=None, **options):
    layer = _Unfolded(x, weight, *geometry, **options)
    g = layer.to_rows(grad_output).swapaxes(1, 2)
    value = g @ layer.patches - g.sum(2, keepdims=True) * layer.filters
    magnitude = np.abs(g) @ np.abs(layer.patches) + np.abs(g).sum(2, keepdims=True) * np.abs(layer.filters)
    if eta is not None:
        norm = max(np.linalg.norm(value), 1e-12)
        magnitude += np.abs(value) * np.linalg.norm(magnitude) / norm  # the norm's own error
        value, magnitude = (eta * math.sqrt(v.size) * v / norm for v in (value, magnitude))
    return Exact(value.reshape(weight.shape), magnitude.reshape(weight.shape), g.shape[2])


adder_conv1d = adder_conv2d
adder_conv1d_grad_input = adder_conv2d_grad_input
adder_conv1d_grad_weight = adder_conv2d_grad_weight


def each(results):
    """The results of a call as a tuple, whether it has one or two."""
    return results if type(results) is tuple else (results,)


def place(put, arguments):
    """Keyword arguments, with `put` applied to each array."""
    return {key: put(value) if isinstance(value, np.ndarray) else value for key, value in arguments.items()}


def run(backend, function, *args, **kwargs):
    """Call a function on a backend, with NumPy arrays in and out."""
    args = place(backend.put, dict(enumerate(args))).values()
    results = function(*args, **place(backend.put, kwargs))
    return tuple(map(backend.get, results)) if isinstance(results, tuple) else backend.get(results)


def assert_right(results, function, *args, **kwargs):
    """Hold the NumPy results of a call to the oracle of the function's name."""
    oracle = globals()[function.__name__]
    for actual, exact in zip(each(results), each(oracle(*args, **kwargs)), strict=True):
        assert_close(actual, exact)


def check(backend, function, *args, **kwargs):
    """`run`, then `assert_right`; returns the results."""
    results = run(backend, function, *args, **kwargs)
    assert_right(results, function, *args, **kwargs)
    return results


# One small call of every public function; tuples are the shapes of arrays.
_MAPS = (2, 4, 5, 6)
_PAIR = {"x": _MAPS, "target": _MAPS}
_CONV1D = {"x": (2, 4, 6), "weight": (3, 4, 3), "padding": 1}
_CONV2D = {"x": _MAPS, "weight": (3, 4, 3, 3), "padding": 1}
_ROWS = {"a": (2, 5, 7), "b": (2, 3, 7)}
EXAMPLES = {
    "lrn": {"x": _MAPS, "alpha": 2.0},
    "lrn_grad": {"grad_output": _MAPS, "x": _MAPS, "alpha": 2.0},
    "logsigmoid": {"x": _MAPS},
    "logsigmoid_grad": {"grad_output": _MAPS, "x": _MAPS},
    "smooth_l1_loss": {**_PAIR, "reduction": "none"},
    "smooth_l1_loss_grad": {"grad_output": _MAPS, **_PAIR, "reduction": "none"},
    "smooth_l1_loss_and_grad": {**_PAIR, "reduction": "sum"},
    "huber_loss": {**_PAIR, "delta": 0.5},
    "huber_loss_grad": {"grad_output": (), **_PAIR, "delta": 0.5},
    "huber_loss_and_grad": {**_PAIR, "delta": 0.5},
    "adder_conv1d": {**_CONV1D, "bias": (3,)},
    "adder_conv1d_grad_input": {"grad_output": (2, 3, 6), **_CONV1D},
    "adder_conv1d_grad_weight": {"grad_output": (2, 3, 6), **_CONV1D},
    "adder_conv2d": {**_CONV2D, "bias": (3,)},
    "adder_conv2d_fused": {**_CONV2D, "scale": (3,), "shift": (3,), "residual": (2, 3, 5, 6), "relu": False},
    "adder_conv2d_grad_input": {"grad_output": (2, 3, 5, 6), **_CONV2D},
    "adder_conv2d_grad_weight": {"grad_output": (2, 3, 5, 6), **_CONV2D, "eta": 0.2},
    "l1_cdist": _ROWS,
    "l1_cdist_grad": {"grad_output": (2, 5, 3), **_ROWS},
    "l1_knn": {"queries": (5, 7), "data": (9, 7), "k": 3},
}


def example(name, dtype="float32", *, seed=0):
    """The keyword arguments of a function's entry in `EXAMPLES`, with seeded arrays."""
    return {
        key: normal(value, dtype, seed=[seed, position]) if isinstance(value, tuple) else value
        for position, (key, value) in enumerate(EXAMPLES[name].items())
    }
