"""The rules that every function keeps, whatever it computes."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import cupyops
from tests import oracles
from tests.oracles import (
    EXAMPLES,
    FLOATS,
    accumulator,
    assert_close,
    assert_right,
    assert_same_bits,
    channels_last,
    check,
    each,
    example,
    normal,
    place,
    run,
    shifted,
)

WITH_OUT = [name for name in EXAMPLES if not name.endswith(("and_grad", "cdist_grad"))]
MEMORY_BOUND = [name for name in EXAMPLES if not name.startswith(("adder", "l1_cdist"))]
# In these examples, the first result is a long sum.
SUMS = {
    "smooth_l1_loss_and_grad",
    "huber_loss",
    "huber_loss_and_grad",
    "adder_conv1d",
    "adder_conv2d",
    "l1_cdist",
}


def functions(names=EXAMPLES):
    return pytest.mark.parametrize("function", [getattr(cupyops, name) for name in names], ids=list(names))


def arrays_of(arguments):
    return {key: value for key, value in arguments.items() if isinstance(value, np.ndarray)}


def exact_results(function, arguments):
    return each(getattr(oracles, function.__name__)(**arguments))


# Types


@functions()
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_types(backend, function, dtype):
    first, *rest = each(check(backend, function, **example(function.__name__, dtype)))
    assert first.dtype == (accumulator(dtype) if function.__name__ in SUMS else dtype)
    assert all(grad.dtype == dtype for grad in rest)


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
    assert all(result.dtype == np.float64 for result in each(check(backend, function, **arguments)))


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
    assert all(type(result) is np.ndarray and result.dtype == np.float64 for result in each(results))
    assert_right(results, function, **arguments)


def test_scalars_alone_give_a_0_d_array():
    y = cupyops.logsigmoid(10)
    assert type(y) is np.ndarray
    assert_close(y, oracles.logsigmoid(10), np.float64)


# Shapes and strides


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
        if array.ndim and key not in ("weight", "bias", "scale", "shift"):
            arguments[key] = array[:0]
    results = each(run(backend, function, **arguments))
    for result, exact in zip(results, exact_results(function, arguments), strict=True):
        assert_close(result, exact, np.float32, equal_nan=True)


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


@functions()
def test_inputs_are_left_alone_and_results_repeat(backend, function):
    arguments = example(function.__name__)
    placed = place(backend.put, arguments)
    first, second = each(function(**placed)), each(function(**placed))
    for one, other in zip(first, second, strict=True):
        assert one is not other
        assert_same_bits(backend.get(one), backend.get(other))
    for key, array in arrays_of(arguments).items():
        assert_same_bits(backend.get(placed[key]), array)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("smooth_l1_loss", [(3_000_001,), (3_000_001,)]),
        ("adder_conv2d", [(1, 2048, 3, 3), (16, 2048, 3, 3)]),
        ("adder_conv2d_grad_input", [(1, 2048, 5, 5), (1, 16, 7, 7), (2048, 16, 3, 3)]),
        ("adder_conv2d_grad_weight", [(64, 16, 32, 32), (64, 16, 34, 34), (16, 16, 3, 3)]),
        ("l1_cdist_grad", [(100_003, 3), (100_003, 16), (3, 16)]),
    ],
    ids=str,
)
def test_sums_split_over_blocks_repeat(backend, name, shapes):
    arrays = [backend.put(normal(shape, seed=seed)) for seed, shape in enumerate(shapes)]
    first, *others = (each(getattr(cupyops, name)(*arrays))[-1] for _ in range(10))
    assert np.isfinite(backend.get(first)).all()
    for other in others:
        assert_same_bits(backend.get(other), backend.get(first))


@functions()
def test_nan_goes_where_the_formula_takes_it(backend, function):
    for key, array in arrays_of(example(function.__name__)).items():
        arguments = example(function.__name__)
        clean, spot = exact_results(function, arguments), array.size // 2
        arguments[key].flat[spot] = -9 * np.sign(array.flat[spot])
        moved = exact_results(function, arguments)
        arguments[key].flat[spot] = np.nan
        for result, before, after in zip(
            each(run(backend, function, **arguments)), clean, moved, strict=True
        ):
            reached = before.value != after.value
            assert np.isnan(result[reached]).all(), f"NaN in {key} was dropped"
            if "grad" not in function.__name__:
                assert_close(
                    result, before._replace(value=np.where(reached, np.nan, before.value)), equal_nan=True
                )


# out=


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


# Bad arguments


def zeros(*shape):
    return np.zeros(shape, np.float32)


BAD_VALUES = {
    "lrn": {
        "size": [0, -3],
        "alpha": [-1.0, np.nan],
        "beta": [np.nan],
        "k": [-1.0, np.nan],
        "axis": [4, -5],
        "convention": ["caffe"],
        "x": [zeros(), zeros(5)],
    },
    "lrn_grad": {"size": [0], "grad_output": [zeros(4, 5, 6), zeros(2, 4, 5, 1)]},
    "logsigmoid_grad": {"grad_output": [zeros(6), zeros(1, 2, 4, 5, 6)]},
    "smooth_l1_loss": {
        "beta": [-1.0, np.nan],
        "reduction": ["average"],
        "target": [zeros(5)],
        "weight": [zeros(5), zeros(1, 2, 4, 5, 6)],
    },
    "smooth_l1_loss_grad": {"grad_output": [zeros(6)]},
    "huber_loss": {"delta": [0, -1.0, np.nan]},
    "huber_loss_grad": {"grad_output": [zeros(2, 4, 5, 6)]},
    "huber_loss_and_grad": {"grad_output": [zeros(2, 4, 5, 6)]},
    "adder_conv1d": {"x": [zeros(2, 4, 5, 6)], "weight": [zeros(3, 4, 3, 3)], "stride": [(1, 1)]},
    "adder_conv2d": {
        "x": [zeros(5, 6), zeros(2, 5, 5, 6)],
        "weight": [zeros(3, 4, 3), zeros(3, 4, 8, 3), zeros(3, 4, 0, 3)],
        "bias": [zeros(4), zeros(1), zeros(3, 1, 1), zeros()],
        "stride": [0, (1, -1), (1, 1, 1)],
        "padding": [-1, "full"],
        "dilation": [0],
        "groups": [0, 2, 3],
        "eta": [-0.2, np.nan],
    },
    "adder_conv2d_grad_input": {"grad_output": [zeros(2, 3, 5, 5), zeros(3, 5, 6)]},
    "adder_conv2d_grad_weight": {"grad_output": [zeros(1, 3, 5, 6)], "eta": [-0.2]},
    "l1_cdist": {"a": [zeros(7)], "b": [zeros(2, 3, 6), zeros(3, 3, 7)]},
    "l1_cdist_grad": {"grad_output": [zeros(2, 3, 5)]},
}
BAD_TYPES = {
    "lrn": {"size": [2.5, "5", None], "alpha": ["1", None, 1j], "axis": [1.0, None]},
    "logsigmoid": {"x": [None, "text", 1j]},
    "smooth_l1_loss": {"beta": ["1", None], "target": [None]},
    "adder_conv2d": {"stride": [1.5, (1, 1.5)], "padding": [None], "groups": [1.0], "eta": ["0.2"]},
}


def cases(table, error):
    return [
        pytest.param(name, {key: value}, error, id=f"{name}-{key}-{getattr(value, 'shape', value)}")
        for name, changes in table.items()
        for key, values in changes.items()
        for value in values
    ]


@pytest.mark.parametrize(
    ("name", "changes", "error"),
    [
        *cases(BAD_VALUES, ValueError),
        *cases(BAD_TYPES, TypeError),
        *cases({"adder_conv2d": {"bias": [1, 0.0, True]}}, (TypeError, ValueError)),
        pytest.param("adder_conv2d", {"padding": "same", "stride": 2}, ValueError, id="same-with-a-stride"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(backend, name, changes, error):
    function, arguments = getattr(cupyops, name), example(name)
    out = backend.put(zeros(*exact_results(function, arguments)[0].value.shape))
    with pytest.raises(error, match=rf"\b{next(iter(changes))}\b"):
        function(**place(backend.put, arguments | changes), **({"out": out} if name in WITH_OUT else {}))
    assert not backend.get(out).any()


@pytest.mark.parametrize("value", [2**31, 10**400], ids=["2**31", "10**400"])
@pytest.mark.parametrize(
    ("name", "key"),
    [
        *((name, key) for name in ("lrn", "lrn_grad") for key in ("size", "axis")),
        *(
            (name, key)
            for name in EXAMPLES
            if name.startswith("adder")
            for key in ("stride", "padding", "dilation", "groups")
        ),
    ],
)
def test_integers_past_32_bits_are_refused_at_once(name, key, value):
    arguments = example(name) | {key: value}

    def refuse():
        with pytest.raises(ValueError, match=rf"\b{key}\b.*{2**31 - 1}"):
            getattr(cupyops, name)(**arguments)

    assert peak_bytes(refuse) < 2**20


@pytest.mark.parametrize("value", [np.inf, -np.inf, 10**400], ids=["inf", "-inf", "10**400"])
@pytest.mark.parametrize(
    ("name", "key"),
    [
        *(("lrn", key) for key in ("alpha", "beta", "k")),
        ("smooth_l1_loss", "beta"),
        ("huber_loss", "delta"),
        ("adder_conv2d_grad_weight", "eta"),
    ],
)
def test_real_settings_must_be_finite(name, key, value):
    with pytest.raises(ValueError, match=rf"\b{key}\b.*finite"):
        getattr(cupyops, name)(**example(name) | {key: value})


@functions()
def test_complex_is_refused(backend, function):
    arguments = example(function.__name__)
    for key, array in arrays_of(arguments).items():
        with pytest.raises(TypeError, match=rf"\b{key}\b.*complex|complex.*\b{key}\b"):
            run(backend, function, **arguments | {key: array.astype(np.complex64)})


# The host


def run_python(code):
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        check=False,
    )
    return done.stdout + done.stderr


def test_numpy_calls_import_no_other_library():
    code = """if True:
        import sys, cupyops
        cupyops.lrn([[1.0, 2.0]])
        print(sorted({"cupy", "torch", "jax"} & set(sys.modules)))
    """
    assert run_python(code) == "[]\n"


def test_missing_cupy_is_told_with_the_command_that_installs_it():
    code = """if True:
        import sys, cupyops
        sys.modules["cupy"] = None
        class OnAGpu:
            def __dlpack__(self, **options): raise NotImplementedError
            def __dlpack_device__(self): return 2, 0
        cupyops.logsigmoid(OnAGpu())
    """
    assert "pip install" in run_python(code)


def peak_bytes(function, *args, **kwargs):
    tracemalloc.start()
    try:
        function(*args, **kwargs)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@functions(MEMORY_BOUND)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_numpy_path_stays_within_4x_its_input(function, dtype):
    x = np.ones((1, 64, 256, 256), dtype)
    arguments = place(lambda array: x if array.ndim else array, example(function.__name__, dtype))
    assert peak_bytes(function, **arguments) <= 4 * x.nbytes


@functions(["lrn", "lrn_grad"])
@pytest.mark.parametrize(
    ("shape", "size"), [((1, 2**22), 5), ((2**21, 2), 5), ((2**10, 2**12), 1001)], ids=str
)
def test_numpy_lrn_stays_within_4x_at_any_shape(function, shape, size):
    x = np.ones(shape, np.float16)
    assert peak_bytes(function, **place(lambda _: x, example(function.__name__)), size=size) <= 4 * x.nbytes


def test_numpy_adder_never_stores_the_padding():
    x, weight, far = np.ones((1, 1, 1, 1)), np.zeros((1, 1, 1, 1)), 2**31 - 1
    y = cupyops.adder_conv2d(x, weight, stride=far, padding=far)
    assert_close(y, [[[[0, 0, 0], [0, -1, 0], [0, 0, 0]]]])


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("l1_cdist", [(6, 10**6), (7, 10**6)]),
        ("adder_conv1d", [(1, 1, 22_000), (1, 1, 2000)]),
        ("adder_conv2d", [(1, 64, 34, 34), (64, 64, 3, 3)]),
        ("adder_conv2d_grad_input", [(1, 64, 32, 32), (1, 64, 34, 34), (64, 64, 3, 3)]),
        ("adder_conv2d_grad_weight", [(1, 64, 32, 32), (1, 64, 34, 34), (64, 64, 3, 3)]),
        ("l1_cdist", [(400, 256), (400, 256)]),
        ("l1_cdist_grad", [(400, 400), (400, 256), (400, 256)]),
    ],
    ids=str,
)
def test_numpy_path_never_holds_all_differences(name, shapes):
    """They would take 150 MB."""
    assert peak_bytes(getattr(cupyops, name), *map(normal, shapes)) <= 32 * 2**20
