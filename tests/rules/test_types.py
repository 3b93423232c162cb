"""Which types go in and come out."""

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.oracles import (
    EXAMPLES,
    FLOATS,
    accumulator,
    assert_close,
    assert_right,
    check,
    each,
    example,
    normal,
    place,
)
from tests.rules.common import functions

# In these examples, the first result is a long sum.
SUMS = {
    "smooth_l1_loss_and_grad",
    "huber_loss",
    "huber_loss_and_grad",
    "adder_conv1d",
    "adder_conv2d",
    "l1_cdist",
    "l1_knn",
}


@functions()
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_types(backend, function, dtype):
    first, *rest = each(check(backend, function, **example(function.__name__, dtype)))
    assert first.dtype == (accumulator(dtype) if function.__name__ in SUMS else dtype)
    assert all(other.dtype == (np.int64 if function is cupyops.l1_knn else dtype) for other in rest)


@pytest.mark.parametrize(
    ("name", "dtypes", "expected"),
    [
        ("smooth_l1_loss", {"x": "float16", "target": "bfloat16"}, ["float32"]),
        ("smooth_l1_loss", {"target": "float64"}, ["float64"]),
        ("huber_loss_and_grad", {"x": "float16", "target": "float64"}, ["float64", "float16"]),
        ("logsigmoid_grad", {"x": "bfloat16"}, ["bfloat16"]),
        ("lrn_grad", {"x": "float16"}, ["float16"]),
        ("lrn_grad", {"grad_output": "float64"}, ["float32"]),
        ("adder_conv2d", {"x": "float16", "weight": "bfloat16"}, ["float32"]),
        ("adder_conv2d", {"bias": "float64"}, ["float64"]),
        ("adder_conv2d_grad_input", {"x": "bfloat16"}, ["bfloat16"]),
        ("adder_conv2d_grad_weight", {"x": "bfloat16"}, ["float32"]),
        ("l1_cdist_grad", {"a": "float16", "b": "float64"}, ["float16", "float64"]),
        ("smooth_l1_loss", {"target": "int64"}, ["float32"]),
        ("adder_conv2d", {"x": "int8"}, ["float32"]),
    ],
    ids=str,
)
def test_mixed_types(backend, name, dtypes, expected):
    """Arrays that `dtypes` does not name are float32."""
    arguments = example(name) | {key: example(name, dtype)[key] for key, dtype in dtypes.items()}
    assert [result.dtype for result in each(check(backend, getattr(cupyops, name), **arguments))] == expected


@functions()
def test_integers_compute_as_float64(backend, function):
    arguments = place(lambda array: np.asarray(4 * array).astype(np.int32), example(function.__name__))
    assert all(r.dtype in (np.float64, np.int64) for r in each(check(backend, function, **arguments)))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint64"])
def test_other_integer_types(backend, dtype):
    x = np.array([0, 1, 200]).astype(dtype)
    assert check(backend, cupyops.smooth_l1_loss, x, x[::-1], reduction="none").dtype == np.float64


@pytest.mark.parametrize("target", [np.array([2049, 70001], np.int32), 2049, 2049.0], ids=str)
def test_integers_and_scalars_are_not_rounded_to_16_bits(backend, target):
    x = np.full(2, 2048, np.float16)
    loss, grad = check(backend, cupyops.smooth_l1_loss_and_grad, x, target, reduction="sum")
    assert (loss.dtype, grad.dtype) == (np.float32, np.float16)


@pytest.mark.parametrize("scalar", [2, 0.25, np.float64(0.25), np.int64(2)], ids=repr)
def test_scalars_never_promote(backend, scalar):
    options = {"beta": scalar, "weight": scalar, "reduction": "none"}
    assert check(backend, cupyops.smooth_l1_loss, normal(9, "float16"), scalar, **options).dtype == np.float16


@functions([name for name in EXAMPLES if "grad" in name])
def test_grad_output_may_be_a_scalar(backend, function):
    arguments = example(function.__name__) | {"grad_output": np.float64(-1.5)}
    assert all(result.dtype == np.float32 for result in each(check(backend, function, **arguments)))


def test_equal_arguments_of_other_types_are_checked_afresh(backend):
    x = backend.put(normal((2, 4, 5, 6)))
    cupyops.lrn(x, 5)
    with pytest.raises(TypeError, match="size"):
        cupyops.lrn(x, 5.0)


@functions()
def test_lists_count_as_numpy_arrays(function):
    arguments = example(function.__name__, "float64")
    results = function(**place(np.ndarray.tolist, arguments))
    assert all(type(r) is np.ndarray and r.dtype in (np.float64, np.int64) for r in each(results))
    assert_right(results, function, **arguments)


def test_scalars_alone_give_a_0_d_array():
    y = cupyops.logsigmoid(10)
    assert type(y) is np.ndarray
    assert_close(y, oracles.logsigmoid(10), np.float64)
