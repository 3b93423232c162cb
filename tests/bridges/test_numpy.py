"""What counts as host data, and what NumPy would convert only at a loss."""

from collections import deque

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.bridges.test_dlpack import Foreign
from tests.oracles import assert_close

MASKED = np.ma.array([1.0, 2.0], mask=[False, True])


class Variable:
    """As netCDF's, which convert to masked arrays."""

    def __array__(self, dtype=None, copy=None):
        return MASKED


@pytest.mark.parametrize(
    "x",
    [MASKED, [MASKED, MASKED], ([[1.0, 2.0]], (MASKED,)), deque([MASKED]), [1.0, np.ma.masked], Variable()],
    ids=["alone", "list", "nested", "deque", "constant", "converted"],
)
def test_masks_are_never_dropped(x):
    with pytest.raises(TypeError, match=r"^x\S* is a masked array"):
        cupyops.logsigmoid(x)
    with pytest.raises(TypeError, match=r"^target\S* is a masked array"):
        cupyops.huber_loss(np.zeros((2, 1, 2)), x)


def test_to_torch_drops_no_mask():
    pytest.importorskip("torch")
    with pytest.raises(TypeError, match="masked"):
        cupyops.to_torch(MASKED)


@pytest.mark.parametrize("library", ["torch", "jax.numpy", None])
def test_lists_hold_no_arrays_of_other_libraries(library):
    item = pytest.importorskip(library).ones(2) if library else Foreign(np.ones(2))
    with pytest.raises(TypeError, match=r"x\[0\]\[1\] is a \w+ array.*stack"):
        cupyops.logsigmoid([[np.ones(2), item]])


def test_lists_may_hold_numpy_arrays_and_scalars():
    x = [np.arange(2), (np.float32(2), True), range(2)]
    assert_close(cupyops.logsigmoid(x), oracles.logsigmoid(x), np.float64)


def test_a_list_that_holds_itself_is_refused():
    x = []
    x += [x, x]
    with pytest.raises(ValueError, match="x is not an array"):
        cupyops.logsigmoid(x)
