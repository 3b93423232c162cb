"""Any shape and any strides."""

import numpy as np
import pytest

from tests.oracles import (
    EXAMPLES,
    assert_close,
    channels_last,
    check,
    each,
    example,
    normal,
    place,
    run,
    shifted,
)
from tests.rules.common import MEMORY_BOUND, arrays_of, exact_results, functions


def gapped(array):
    return np.repeat(array, 2, -1)[..., ::2]


LAYOUTS = {
    "reversed": np.flip,
    "gapped": gapped,
    "fortran": np.asfortranarray,
    "misaligned": shifted,
    "broadcast_first": lambda array: np.broadcast_to(array[:1], array.shape),
    "broadcast_last": lambda array: np.broadcast_to(array[..., :1], array.shape),
}


@functions()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(backend, function, layout):
    arguments = example(function.__name__)
    views = {key: LAYOUTS[layout](array) for key, array in arrays_of(arguments).items() if array.ndim}
    check(backend, function, **arguments | views)
    for key, view in views.items():
        check(backend, function, **arguments | {key: view})


@functions([name for name in MEMORY_BOUND if "lrn" not in name])
def test_0_d(backend, function):
    check(backend, function, **place(lambda array: np.array(array.flat[0]), example(function.__name__)))


@functions()
def test_empty_batch(backend, function):
    arguments = example(function.__name__)
    for key, array in arrays_of(arguments).items():
        if array.ndim and key not in ("data", "weight", "bias", "scale", "shift"):
            arguments[key] = array[:0]
    results = each(run(backend, function, **arguments))
    for result, exact in zip(results, exact_results(function, arguments), strict=True):
        assert_close(result, exact, np.int64 if result.dtype.kind == "i" else np.float32, equal_nan=True)


@functions(["lrn", "lrn_grad"])
@pytest.mark.parametrize("shape", [(2, 0, 3), (2, 3, 0)], ids=str)
def test_other_empty_axes(backend, function, shape):
    check(backend, function, **place(lambda _: normal(shape), example(function.__name__)))


@functions(MEMORY_BOUND)
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 2, 1, 0), (1, 3, 0, 2)], ids=str)
def test_memory_order_carries_over(backend, function, order):
    def permuted(array):
        return array.transpose(order).copy().transpose(np.argsort(order)) if array.ndim else array

    arguments = place(permuted, example(function.__name__))
    for result in each(check(backend, function, **arguments)):
        assert result.strides in ((), arguments["x"].strides)


@functions([name for name in EXAMPLES if name.startswith("adder")])
def test_adders_stay_channels_last(backend, function):
    arguments = place(
        lambda array: channels_last(array) if array.ndim > 1 else array, example(function.__name__)
    )
    result = check(backend, function, **arguments)
    assert result.strides == channels_last(result).strides
