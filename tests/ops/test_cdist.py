import numpy as np
import pytest

from cupyops import l1_cdist, l1_cdist_grad
from tests.oracles import assert_close, check, normal, run
from tests.runtime.planning import array, plans


def check_both(backend, a, b):
    distances = check(backend, l1_cdist, a, b)
    check(backend, l1_cdist_grad, normal(distances.shape, distances.dtype, seed=2), a, b)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 1), (1, 1)),
        ((65, 17), (33, 17)),
        ((64, 32), (128, 32)),
        ((300, 3), (2, 3)),
        ((1, 40), (301, 40)),
        ((3, 2500), (2, 2500)),
        # Leading axes broadcast, and each gradient sums over those that its array lacks.
        ((3, 9, 5), (4, 5)),
        ((9, 5), (3, 4, 5)),
        ((2, 1, 9, 5), (3, 4, 5)),
        ((2, 1, 3, 9, 5), (1, 2, 3, 4, 5)),
        # Nothing to compare, or nothing to sum.
        ((0, 5), (4, 5)),
        ((9, 5), (0, 5)),
        ((9, 0), (4, 0)),
        ((0, 9, 5), (1, 4, 5)),
    ],
    ids=str,
)
def test_shapes(backend, a, b):
    check_both(backend, normal(a), normal(b, seed=1))


def test_ties_have_no_gradient(backend):
    a = np.round(normal((9, 5)))  # zeros of both signs among them
    check_both(backend, a, a)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_gradient_is_a_sign_at_any_scale(backend, scale):
    check_both(backend, normal((9, 5), scale=scale), normal((4, 5), seed=1, scale=scale))


def test_float16_distances_do_not_overflow(backend):
    a = np.full((5, 7), 60000, np.float16)
    assert_close(run(backend, l1_cdist, a, -a), np.full((5, 5), 840000), np.float32)


def test_infinity_reaches_only_its_row(backend):
    a = normal((9, 5))
    a[8, 4] = np.inf
    check(backend, l1_cdist, a, normal((4, 5), seed=1))


def test_more_pairs_than_a_grid_dimension(backend):
    shape = (4, 512, 32) if backend.name != "emulator" else (4, 130, 3)
    batch, rows, features = shape
    a, b, g = (
        np.zeros(shape, np.float32),
        np.ones(shape, np.float32),
        np.ones((batch, rows, rows), np.float32),
    )
    assert_close(run(backend, l1_cdist, a, b), features * g)
    grad_a, grad_b = run(backend, l1_cdist_grad, g, a, b)
    assert_close(grad_a, -rows * b)
    assert_close(grad_b, rows * b)


def test_against_pytorch():
    torch = pytest.importorskip("torch")
    a, b = normal((2, 1, 9, 5), "float64"), normal((3, 4, 5), "float64", seed=1)
    g = np.round(normal((2, 3, 9, 4), "float64", seed=2, scale=9))  # whole numbers, so both sums are exact
    tensors = [torch.tensor(v, requires_grad=True) for v in (a, b)]
    distances = torch.cdist(*tensors, p=1)
    distances.backward(torch.tensor(g))
    assert_close(l1_cdist(a, b), distances.detach().numpy())
    for grad, tensor in zip(l1_cdist_grad(g, a, b), tensors, strict=True):
        assert_close(grad, tensor.grad.numpy())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        ((515, 130), (701, 130), "float32"),
        ((512, 64), (1024, 64), "bfloat16"),
        ((100_003, 16), (3, 16), "float32"),
        ((5, 100_003), (7, 100_003), "float32"),
        ((70_001, 2, 3), (70_001, 3, 3), "float32"),
    ],
    ids=str,
)
def test_large(backend, a, b, dtype):
    check_both(backend, normal(a, dtype), normal(b, dtype, seed=1))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64"])
def test_integers_whose_leading_axes_broadcast_by_turns(backend, dtype):
    """More patterns of broadcasting than the kernels walk, so the operands are copied first."""
    a = np.abs(normal((2, 1, 2, 1, 2, 1, 3, 5), scale=9)).round().astype(dtype)
    b = np.abs(normal((1, 2, 1, 2, 1, 2, 4, 5), scale=9, seed=1)).round().astype(dtype)
    check_both(backend, a, b)


@pytest.mark.parametrize("axes", [4, 5, 6, 9])
def test_leading_axes_that_broadcast_by_turns(backend, axes):
    a, b = (2, 1, 3, 1, 2, 1, 2, 2, 1)[:axes], (1, 3, 1, 2, 1, 2, 2, 1, 2)[:axes]
    a, b = normal((*a, 3, 5)), normal((*b, 4, 5), seed=1)
    check_both(backend, a, b)
    check(backend, l1_cdist_grad, 0.5, a, b)


@pytest.mark.parametrize("seed", range(3))
def test_views_that_repeat_along_random_axes(backend, seed):
    rng = np.random.default_rng(seed)

    def view(shape):
        return np.broadcast_to(normal(np.where(rng.random(len(shape)) < 0.3, 1, shape), seed=rng), shape)

    for _ in range(30 if backend.name == "numpy" else 2):  # on the others each draw compiles many kernels
        lacking = rng.integers(0, 3, 8)
        a, b = (view((*np.where(lacking == side, 1, 2), 3 + side, 5)) for side in (0, 1))
        check(backend, l1_cdist_grad, view(check(backend, l1_cdist, a, b).shape), a, b)


@pytest.mark.parametrize(("axes", "extent"), [(4, 16), (5, 8), (6, 6), (16, 2)])
@pytest.mark.parametrize("expanded", [False, True])
def test_broadcasting_is_never_copied_out(axes, extent, expanded):
    a, b = (array(*(extent if axis % 2 == side else 1 for axis in range(axes)), 4, 4096) for side in (0, 1))
    g = array(*[extent] * axes, 4, 4)
    views = [m.broadcast_to(g.shape[:-2] + m.shape[-2:]) if expanded else m for m in (a, b)]
    (forward,) = plans(l1_cdist, *views)
    assert forward.workspace <= (a.nbytes + b.nbytes + g.nbytes if axes > 5 else 0) + 32 * 2**20
    for plan in (*plans(l1_cdist_grad, g, a, b), *plans(l1_cdist_grad, 1.0, a, b)):
        assert plan.workspace <= 2 * (a.nbytes + b.nbytes) + g.nbytes + 32 * 2**20
        assert len(plan.launches) <= 7
