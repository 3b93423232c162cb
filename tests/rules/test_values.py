"""Inputs stay as they were, results repeat, and NaN is never lost."""

import numpy as np
import pytest

import cupyops
from tests.oracles import (
    EXAMPLES,
    assert_close,
    assert_same_bits,
    each,
    example,
    normal,
    place,
    run,
)
from tests.rules.common import arrays_of, exact_results, functions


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


@functions([name for name in EXAMPLES if name != "l1_knn"])  # there it comes last, which has its own test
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
