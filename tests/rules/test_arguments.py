"""Bad arguments are refused by name."""

import numpy as np
import pytest

import cupyops
from tests.oracles import (
    EXAMPLES,
    example,
    place,
    run,
)
from tests.rules.common import WITH_OUT, arrays_of, exact_results, functions, peak_bytes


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
    "l1_knn": {
        "queries": [zeros(7), zeros(2, 5, 7), 1.0],
        "data": [zeros(9, 6), zeros(0, 7)],
        "k": [0, -1, 10],
    },
}
BAD_TYPES = {
    "lrn": {"size": [2.5, "5", None], "alpha": ["1", None, 1j], "axis": [1.0, None]},
    "logsigmoid": {"x": [None, "text", 1j]},
    "l1_knn": {"k": [2.0, None, True], "data": [None]},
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
