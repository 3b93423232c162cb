"""Plans of public calls on arrays that are only described, so that any size costs nothing."""

from unittest import mock

import cupyops
from cupyops._arrays import dense
from cupyops._kernels.planning import make_plan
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


def layer_plans(shape, filters, kernel=3, stride=1, groups=1, gpu=H100, bits=None, **layout):
    """Forward, input gradient and weight gradient of a layer that is padded to keep its size."""
    x = array(*shape, **layout)
    weight = array(filters, shape[1] // groups, kernel, kernel, dtype=x.dtype)
    g = array(shape[0], filters, *(-(-n // stride) for n in shape[2:]), last=layout.get("last", False))
    options = {"stride": stride, "padding": kernel // 2, "groups": groups, "bits": bits, "gpu": gpu}
    return [
        *plans(cupyops.adder_conv2d, x, weight, **options),
        *plans(cupyops.adder_conv2d_grad_input, g, x, weight, **options),
        *plans(cupyops.adder_conv2d_grad_weight, g, x, weight, eta=0.2, **options),
    ]


def layer_launches(*args, **kwargs):
    return [launch for plan in layer_plans(*args, **kwargs) for launch in plan.launches]
