"""Results written to `out`."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import cupyops
from tests.oracles import (
    assert_close,
    assert_right,
    example,
    normal,
    place,
    run,
)
from tests.rules.common import WITH_OUT, arrays_of, exact_results, functions


def strided_view(buffer, shape, kind):
    """A view into a flat buffer, made by slicing alone: a reshape of a strided array may copy."""
    size = int(np.prod(shape))
    if not shape or kind in ("dense", "misaligned"):
        start = 4 if kind == "dense" else 1
        return buffer[start : start + size].reshape(shape)
    if kind == "gapped":
        return buffer[: 2 * size].reshape((*shape[:-1], 2 * shape[-1]))[..., ::2]
    if kind == "reversed":
        return buffer[:size].reshape(shape)[::-1, ..., ::-1]
    return buffer[:size].reshape(shape[::-1]).T


@functions(WITH_OUT)
@pytest.mark.parametrize("kind", ["dense", "misaligned", "gapped", "reversed", "transposed"])
def test_out_is_filled_and_nothing_around_it(backend, function, kind):
    arguments = example(function.__name__)
    (exact,) = exact_results(function, arguments)
    buffer = backend.put(np.full(2 * exact.value.size + 8, np.nan, np.float32))
    out = strided_view(buffer, exact.value.shape, kind)
    assert function(**place(backend.put, arguments), out=out) is out
    written = backend.get(buffer)
    assert_close(strided_view(written, exact.value.shape, kind), exact)
    assert np.count_nonzero(~np.isnan(written)) == exact.value.size


@functions(WITH_OUT)
@pytest.mark.parametrize(
    ("start", "kind"), [(4, "dense"), (0, "dense"), (4, "misaligned"), (4, "transposed")]
)
def test_out_may_overlap_any_input(backend, function, start, kind):
    """The first case is in place; in the others `out` lies ahead of the input, behind it or across it."""
    arguments = example(function.__name__)
    (exact,) = exact_results(function, arguments)
    for key, array in arrays_of(arguments).items():
        buffer = backend.put(np.pad(array.ravel(), (start, exact.value.size + 8)))
        overlapped = buffer[start : start + array.size].reshape(array.shape)
        out = strided_view(buffer, exact.value.shape, kind)
        function(**place(backend.put, arguments) | {key: overlapped}, out=out)
        assert_close(backend.get(out), exact)


@functions(["lrn", "lrn_grad"])
@pytest.mark.parametrize("shape", [(1, 130, 300), (2, 9000)], ids=str)
def test_lrn_in_place_across_many_tiles(backend, function, shape):
    arguments = place(lambda array: np.resize(array, shape), example(function.__name__))
    placed = place(backend.put, arguments)
    function(**placed, out=placed["x"])
    assert_right(backend.get(placed["x"]), function, **arguments)


@functions(WITH_OUT)
def test_out_must_have_the_results_shape_and_dtype(backend, function):
    arguments = example(function.__name__)
    shape = exact_results(function, arguments)[0].value.shape
    for wrong in (np.zeros((1, *shape), np.float32), np.zeros(shape, np.float64), np.zeros(shape, np.int32)):
        out = backend.put(wrong)
        with pytest.raises((TypeError, ValueError), match=r"\bout\b"):
            function(**place(backend.put, arguments), out=out)
        assert not backend.get(out).any()


@pytest.mark.parametrize("strides", [(0, 4), (4, 4), (12, 4), (12, 8)], ids=str)
def test_out_must_not_overlap_itself(backend, strides):
    out = as_strided(np.zeros(32, np.float32), (3, 4), strides)
    with pytest.raises(ValueError, match=r"\bout\b"):
        run(backend, cupyops.logsigmoid, normal((3, 4)), out=out)


def test_out_must_be_a_writable_array():
    x, out = np.ones(3), np.zeros(3)
    cupyops.logsigmoid(x, out=out)
    out.flags.writeable = False
    for wrong in (out, [0.0, 0.0, 0.0]):
        with pytest.raises((TypeError, ValueError), match=r"\bout\b"):
            cupyops.logsigmoid(x, out=wrong)
