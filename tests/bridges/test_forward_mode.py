"""Forward-mode derivatives in PyTorch and JAX, against central differences of the oracles."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.bridges.calls import SMOOTH, Call
from tests.oracles import assert_close, normal

CASES = [
    *(Call(name, "float64") for name in SMOOTH),
    Call("lrn", "float64", size=4, axis=-1),
    Call("lrn_grad", "float64", grad_output=2.0, beta=0.0),
    Call("logsigmoid_grad", "float64", x=0.5, grad_output=normal((), "float64")),
    Call("huber_loss", "float64", target=normal((5, 1), "float64"), weight=0.5),
    Call("smooth_l1_loss", "float64", x=0.25, target=np.array(0.5)),
    Call("huber_loss_and_grad", "float64", target=normal(6, "float64"), grad_output=np.array(3.0)),
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["torch", "jax"])
def framework(request, device):
    library = pytest.importorskip(request.param)
    if request.param == "torch":
        if device == "cuda" and not library.cuda.is_available():
            pytest.skip("needs PyTorch with CUDA")
        from tests.bridges.tensors import get, put

        yield SimpleNamespace(func=library.func, put=lambda a: put([a], device)[0], get=lambda t: get([t])[0])
        return
    try:
        place = library.devices(device)[0]
    except RuntimeError:
        pytest.skip("needs JAX with CUDA")
    with library.enable_x64(), library.default_device(place):
        yield SimpleNamespace(func=library, put=library.numpy.asarray, get=np.asarray)


def differences(function, x, h=1e-6):
    """The Jacobian, with the axes of x last."""
    steps = h * np.eye(x.size).reshape(-1, *x.shape)
    columns = np.stack([(function(x + step) - function(x - step)) / (2 * h) for step in steps], -1)
    return columns.reshape(*columns.shape[:-1], *x.shape)


@pytest.mark.parametrize("call", CASES, ids=lambda call: call.name)
def test_tangents_of_each_array_and_of_all(framework, call):
    arrays = [framework.put(array) for array in call.arrays]
    for moving in call.mappings():
        steps = [
            flag * normal(a.shape, "float64", seed=[6, i])
            for i, (a, flag) in enumerate(zip(call.arrays, moving, strict=True))
        ]

        def function(*moved, moving=moving):
            moved = iter(moved)
            return call(*[next(moved) if flag else array for array, flag in zip(arrays, moving, strict=True)])

        primals, given = (
            tuple(itertools.compress(each, moving)) for each in (arrays, map(framework.put, steps))
        )
        results, tangents = framework.func.jvp(function, primals, given)
        call.check([framework.get(result) for result in results])
        above, below = (
            call.exact([a + h * s for a, s in zip(call.arrays, steps, strict=True)]) for h in (1e-6, -1e-6)
        )
        for tangent, high, low in zip(tangents, above, below, strict=True):
            slope = (high.value - low.value) / 2e-6
            np.testing.assert_allclose(
                framework.get(tangent), slope, 1e-6, 1e-7, equal_nan=False, strict=True
            )


@pytest.mark.parametrize(
    ("outer", "inner"), [("jacfwd", "jacrev"), ("jacfwd", "jacfwd"), ("jacrev", "jacfwd")]
)
def test_hessians_in_any_order(framework, outer, inner):
    x, weight = normal((2, 3), "float64"), np.array([1.0, 0.0, 2.0])

    def loss(library, value, x, weight):
        y = value(library.logsigmoid(value(library.lrn(x, 2, alpha=2.0))))
        return value(library.huber_loss(y, x, weight=weight))

    def exact(x):
        return loss(oracles, lambda exact: exact.value, x, weight)

    weights, func = framework.put(weight), framework.func
    hessian = getattr(func, outer)(getattr(func, inner)(lambda x: loss(cupyops, lambda y: y, x, weights)))
    expected = differences(lambda x: differences(exact, x, 1e-4), x, 1e-4)
    np.testing.assert_allclose(framework.get(hessian(framework.put(x))), expected, atol=1e-6, equal_nan=False)


def test_tails_masks_and_narrow_types(framework):
    put, func = framework.put, framework.func
    second = func.hessian(lambda x: cupyops.logsigmoid(x).sum())(put(np.float32([-40, 40])))
    assert_close(framework.get(second), np.diag([-4.2483542553e-18] * 2), "float32")

    target, weight = put(np.float32([0.5, np.nan])), put(np.float32([3, 0]))
    slopes = func.jacfwd(lambda x: cupyops.huber_loss(x, target, weight=weight))(put(np.float32([0, 0])))
    assert framework.get(slopes).tolist() == [-0.75, 0]

    # Each term's tangent overflows float16, and their mean is float32.
    x, step = put(np.full(4, 8, "float16")), put(np.full(4, 2**15, "float16"))
    _, slope = func.jvp(lambda x: cupyops.huber_loss(x, 0.0, delta=4.0), (x,), (step,))
    assert_close(framework.get(slope), 2.0**17, "float32")
    assert framework.get(func.jvp(lambda x: cupyops.lrn(x, axis=0), (x,), (x,))[1]).dtype == "float16"


def test_what_has_no_forward_mode_raises(framework):
    x = framework.put(normal((1, 3, 3)))
    for function in (cupyops.adder_conv1d, cupyops.l1_cdist):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            framework.func.jvp(function, (x, x), (x, x))
    with pytest.raises(ValueError, match="weight"):
        framework.func.jvp(lambda weight: cupyops.huber_loss(x, 0.0, weight=weight), (x,), (x,))
