"""What the tests of the rules share."""

import tracemalloc

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.oracles import (
    EXAMPLES,
    each,
)

WITH_OUT = [name for name in EXAMPLES if not name.endswith(("and_grad", "cdist_grad", "knn"))]
MEMORY_BOUND = [name for name in EXAMPLES if not name.startswith(("adder", "l1_"))]


def functions(names=EXAMPLES):
    return pytest.mark.parametrize("function", [getattr(cupyops, name) for name in names], ids=list(names))


def arrays_of(arguments):
    return {key: value for key, value in arguments.items() if isinstance(value, np.ndarray)}


def exact_results(function, arguments):
    return each(getattr(oracles, function.__name__)(**arguments))


def peak_bytes(function, *args, **kwargs):
    tracemalloc.start()
    try:
        function(*args, **kwargs)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
