import numpy as np
import pytest

import cupyops
from cupyops import huber_loss, huber_loss_and_grad, smooth_l1_loss, smooth_l1_loss_and_grad
from tests.oracles import assert_close, check, normal, run, shifted

REDUCTIONS = ["none", "mean", "sum"]


def check_family(backend, name, x, target, *, reduction="mean", **options):
    """The loss, its gradient and the two together."""
    g = normal(x.shape if reduction == "none" else (), x.dtype, seed=9)
    options["reduction"] = reduction
    check(backend, getattr(cupyops, name), x, target, **options)
    check(backend, getattr(cupyops, f"{name}_grad"), g, x, target, **options)
    check(backend, getattr(cupyops, f"{name}_and_grad"), x, target, grad_output=g, **options)


def test_huber_is_not_smooth_l1(backend):
    d, zeros = np.array([0.25, 2], np.float32), np.zeros(2, np.float32)
    assert_close(run(backend, smooth_l1_loss, d, zeros, beta=0.5, reduction="none"), [0.0625, 1.75])
    assert_close(run(backend, huber_loss, d, zeros, delta=0.5, reduction="none"), [0.03125, 0.875])


@pytest.mark.parametrize("beta", [0, 1e-320, 1e-50, 1e-40])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_vanishing_beta_is_the_l1_loss(backend, beta, dtype):
    d = np.array([0, 1, -1], dtype)
    loss, grad = run(backend, smooth_l1_loss_and_grad, d, np.zeros_like(d), beta=beta, reduction="sum")
    assert_close(loss, 2)
    assert_close(grad, [0, 1, -1])


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smooth_l1_loss", {}),
        ("smooth_l1_loss", {"beta": 0}),
        ("smooth_l1_loss", {"beta": 1 / 9}),
        ("huber_loss", {}),
        ("huber_loss", {"delta": 2.5}),
    ],
    ids=str,
)
def test_thresholds_and_reductions(backend, name, options, reduction):
    x, target = normal((7, 33), scale=2), normal((7, 33), seed=1)
    x[0, :7], target[0, :7] = [0, 1, -1, 1 / 9, -1 / 9, 2.5, -2.5], 0  # on each threshold
    check_family(backend, name, x, target, reduction=reduction, **options)


@pytest.mark.parametrize("threshold", [1e-12, 1.0, 1e12])
def test_extreme_magnitudes(backend, threshold):
    x = np.logspace(-10, 18, 1001, dtype=np.float32)
    target = x * normal(1001)
    check_family(backend, "smooth_l1_loss", x, target, beta=threshold, reduction="none")
    check_family(backend, "huber_loss", x, target, delta=threshold, reduction="none")


@pytest.mark.parametrize(("dtype", "shift"), [("float32", 0), ("float32", 1), ("bfloat16", 0)])
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_sizes_around_packs_and_tiles(backend, dtype, shift, reduction):
    for size in (edge + step for edge in (2, 8, 1024, 2048, 4096, 8192) for step in (-1, 0, 1)):
        x, target = shifted(normal(size, dtype), shift), shifted(normal(size, dtype, seed=1), 2 * shift)
        check_family(backend, "smooth_l1_loss", x, target, reduction=reduction)


def test_long_sums_do_not_drift(backend):
    size = 2**24 + 4099 if backend.name == "gpu" else 2**20 + 4099
    x = np.full(size, 1.1, np.float32)  # equal terms round the same way, so their errors add up
    check(backend, smooth_l1_loss, x, np.zeros_like(x), reduction="sum")


@pytest.mark.parametrize(("reduction", "expected"), [("mean", 3.5), ("sum", 114688)])
def test_float16_sums_do_not_overflow(backend, reduction, expected):
    d = np.full(32768, 4, np.float16)
    assert_close(run(backend, smooth_l1_loss, d, np.zeros_like(d), reduction=reduction), expected, np.float32)


def test_float16_differences_do_not_overflow(backend):
    x = np.array([60000, -60000], np.float16)
    check(backend, huber_loss_and_grad, x, -x)


def test_grad_output_scales_before_rounding(backend):
    x = normal(32768, "float16", scale=1e-4)  # the unscaled gradient of the mean is below float16's range
    _, grad = check(backend, smooth_l1_loss_and_grad, x, np.zeros_like(x), grad_output=2.0**20)
    assert grad.dtype == np.float16


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(
    ("target", "weight"), [((3, 5, 8), (3, 5, 8)), ((8,), (3, 1, 1)), ((3, 1, 8), (5, 1)), ((), ())], ids=str
)
def test_target_and_weight_broadcast(backend, target, weight, reduction):
    x, target, weight = normal((3, 5, 8)), normal(target, seed=1), normal(weight, seed=2)
    check_family(backend, "huber_loss", x, target, delta=0.7, weight=weight, reduction=reduction)


@pytest.mark.parametrize("dtype", ["float32", "bool"])
@pytest.mark.parametrize("missing", [np.nan, np.inf])
def test_zero_weight_masks_a_missing_target(backend, dtype, missing):
    x, target = np.zeros(2, np.float32), np.array([0.5, missing], np.float32)
    weight = np.array([1, 0], dtype)
    loss, grad = run(backend, smooth_l1_loss_and_grad, x, target, weight=weight, reduction="sum")
    assert_close(loss, 0.125, np.float32)
    assert_close(grad, [-0.5, 0], np.float32)


@pytest.mark.parametrize("beta", [0, 1])
def test_nan_and_infinity(backend, beta):
    x = np.array([np.inf, -np.inf, np.inf, np.nan, 0], np.float32)
    target = np.array([0, 0, np.inf, 0, 0], np.float32)
    loss, grad = run(backend, smooth_l1_loss_and_grad, x, target, beta=beta, reduction="none")
    assert_close(loss, [np.inf, np.inf, np.nan, np.nan, 0], equal_nan=True)
    assert_close(grad, [1, -1, np.nan, np.nan, 0], equal_nan=True)
    assert_close(run(backend, smooth_l1_loss, x[:2], target[:2], beta=beta), np.inf)


@pytest.mark.parametrize(
    ("reduction", "expected"), [("mean", np.nan), ("sum", 0), ("none", np.zeros((3, 0)))]
)
def test_empty(backend, reduction, expected):
    x = np.zeros((3, 0), np.float32)
    loss, grad = run(backend, huber_loss_and_grad, x, x, reduction=reduction)
    assert_close(loss, expected, np.float32, equal_nan=True)
    assert_close(grad, x, np.float32)


@pytest.mark.parametrize(
    ("x", "target"), [((2, 1), (2,)), ((2,), (2, 1)), ((2,), (1, 2)), ((), (2,))], ids=str
)
def test_x_never_broadcasts(backend, x, target):
    with pytest.raises(ValueError, match=r"target.*expand.*broadcast_to"):
        run(backend, smooth_l1_loss, normal(x), normal(target))


def test_quantiles_share_a_prediction_that_is_broadcast(backend):
    check_family(backend, "huber_loss", np.broadcast_to(normal((5, 1)), (5, 3)), normal((5, 3), seed=1))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_integers_have_a_float64_loss_beside_any_grad_output(backend, dtype, reduction):
    x = 2**25 + np.arange(-3, 4)  # float32 cannot tell these apart
    g = np.full(x.shape if reduction == "none" else (), 7, dtype)
    for target in (x[::-1].copy(), 2**25 + 0.5):
        loss, grad = check(
            backend, huber_loss_and_grad, x, target, delta=4, reduction=reduction, grad_output=g
        )
        assert (loss.dtype, grad.dtype) == (np.float64, dtype)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("name", "threshold"), [("smooth_l1_loss", "beta"), ("huber_loss", "delta")])
def test_against_pytorch(name, threshold, reduction):
    torch = pytest.importorskip("torch")
    x, target = normal((4, 9), "float64"), normal((4, 9), "float64", seed=1)
    options = {threshold: 0.7, "reduction": reduction}
    tensor = torch.tensor(x, requires_grad=True)
    expected = getattr(torch.nn.functional, name)(tensor, torch.tensor(target), **options)
    expected.sum().backward()
    loss, grad = getattr(cupyops, f"{name}_and_grad")(x, target, **options)
    assert_close(loss, expected.detach().numpy())
    assert_close(grad, tensor.grad.numpy())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_weighted_feature_maps(backend, dtype):
    shape = (9, 64, 55, 55)
    x, target = normal(shape, dtype), normal(shape, dtype, seed=1)
    check_family(backend, "smooth_l1_loss", x, target, weight=normal((64, 1, 1), dtype, seed=2))
