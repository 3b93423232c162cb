"""A gated sum runs only if an integer on the device says so."""

import numpy as np
import pytest

from cupyops._bridges.numpy import describe
from cupyops._kernels.l1.formulas import DISTANCE
from cupyops._kernels.l1.problem import Axis, Sliding, arrange
from cupyops._kernels.l1.sums import add_sums
from cupyops._plan.launches import Planner
from tests import emulator, oracles
from tests.oracles import assert_close, normal


def distance_plan(arrays, gated):
    a, b, gate, out = (describe(array)._replace(buffer=i) for i, array in enumerate(arrays))
    (a_rows, channels), b_rows = a.shape, b.shape[0]
    outputs, rows = Axis(a_rows, (0, channels, 0, b_rows)), Sliding.plain(b_rows, (channels, 0, 0, 1))
    problem = arrange((b, a, None, out), "float32", [], outputs, Axis(channels, (1, 1, 0, 0)), [rows])
    planner = Planner(emulator.H100, len(arrays))
    add_sums(planner, DISTANCE, problem, gate=gate if gated else None)
    return planner.finish()


@pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("gate", [0, 1, -5])
@pytest.mark.parametrize(("kernel", "a_rows", "channels"), [("tiled", 70, 2000), ("direct", 2, 20000)])
def test_a_gated_sum_is_one_launch_that_obeys_its_gate(backend, gate, kernel, a_rows, channels):
    a, b = normal((a_rows, channels)), normal((a_rows + 1, channels), seed=1)
    arrays = [backend.put(v) for v in (a, b, np.int32([gate]), np.full((len(a), len(b)), 7, np.float32))]
    described = (a, b, np.int32([gate]), np.empty((len(a), len(b)), np.float32))
    assert len(distance_plan(described, gated=False).launches) == 2  # it would be split
    plan = distance_plan(described, gated=True)
    (launch,) = plan.launches
    assert kernel in launch.kernel.file
    if backend.name == "gpu":
        from cupyops._runtime.program import Program

        Program(plan, 0).run(arrays, 0, None)
    else:
        emulator.run(emulator.load(launch.kernel), launch, arrays[:3], arrays[3:])
    assert_close(backend.get(arrays[3]), oracles.l1_cdist(a, b) if gate else np.full((len(a), len(b)), 7))
