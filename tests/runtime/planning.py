"""Plans of public calls on arrays that are only described, so that any size costs nothing."""

from unittest import mock

from cupyops._arrays import dense
from cupyops._ops.planning import make_plan
from tests.emulator import H100


def array(*shape, dtype="float32", last=False):
    return dense(shape, dtype, (0, *range(2, len(shape)), 1) if last else None)


def launches(function, *args, gpu=H100, **kwargs):
    return [launch for plan in plans(function, *args, gpu=gpu, **kwargs) for launch in plan.launches]


def plans(function, *args, gpu=H100, **kwargs):
    made = []

    def plan(operator, operands, settings, out=None):
        made.append(make_plan(operator, operands, settings, operator.resolve(operands, settings), gpu))

    with mock.patch(f"{function.__module__}.call", plan):
        function(*args, **kwargs)
    return made
