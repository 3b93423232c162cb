"""Arrays of more than 2**31 elements.

A huge array repeats one sample, so the oracle only has to compute that one. Its size is odd, so an index that
wraps reads other values.
"""

import fcntl

import pytest

import cupyops
from tests import oracles
from tests.oracles import assert_close, normal

pytestmark = [pytest.mark.gpu, pytest.mark.stress]
cupy = pytest.importorskip("cupy")


@pytest.fixture
def whole_gpu(tmp_path_factory):
    """Let tests that need tens of gigabytes take turns, also across pytest-xdist's workers."""
    if cupy.cuda.Device().mem_info[1] < 60e9:
        pytest.skip("needs 60 GB of GPU memory")
    with open(tmp_path_factory.getbasetemp().parent / "whole_gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        cupy.get_default_memory_pool().free_all_blocks()


def pieces(array):
    step = 2**29 // array[0].size
    return (array[start : start + step] for start in range(0, len(array), step))


def repeated(sample, layout="dense"):
    """A batch of copies of a (1, C, L) sample, with 1% of its elements beyond 2**31."""
    _, channels, length = sample.shape
    batch = int(1.01 * 2**31 / sample.size)
    if layout == "channels_outermost":
        array = cupy.empty((channels, batch, length), sample.dtype).swapaxes(0, 1)
    else:
        array = cupy.empty((batch, channels, length), sample.dtype)[:: -1 if layout == "reversed" else 1]
    for piece in pieces(array):
        piece[...] = cupy.asarray(sample)
    return array


def assert_repeats(array, exact):
    """Every element lies between the least and the greatest of its copies, and both pass NaN on."""
    assert array.size > 2**31
    for extreme in (cupy.min, cupy.max):
        extremes = cupy.stack([extreme(piece, axis=0) for piece in pieces(array)])
        assert_close(extreme(extremes, axis=0, keepdims=True).get(), exact)


def keep_last(array):
    """Zero all samples but the last, whose part in a sum over the batch would otherwise be lost."""
    for piece in pieces(array[:-1]):
        piece[...] = 0
    return array


X, G = (normal((1, 7, 9001), "float16", seed=seed) for seed in (0, 1))


@pytest.mark.usefixtures("whole_gpu")
@pytest.mark.parametrize(
    ("name", "options", "shape", "layout"),
    [
        ("logsigmoid", {}, X.shape, "dense"),
        ("logsigmoid", {}, X.shape, "reversed"),
        ("lrn", {"alpha": 2.0}, X.shape, "dense"),
        ("lrn", {"alpha": 2.0}, X.shape, "channels_outermost"),
        ("lrn", {"alpha": 2.0, "axis": 2}, (1, 9001, 7), "dense"),
    ],
    ids=str,
)
def test_huge_logsigmoid_and_lrn(name, options, shape, layout):
    samples = G.reshape(shape), X.reshape(shape)
    g, x = (repeated(sample, layout) for sample in samples)
    assert_repeats(getattr(cupyops, name)(x, **options), getattr(oracles, name)(samples[1], **options))
    name += "_grad"
    assert_repeats(getattr(cupyops, name)(g, x, **options), getattr(oracles, name)(*samples, **options))


@pytest.mark.usefixtures("whole_gpu")
def test_huge_losses():
    x, target = repeated(X), repeated(G)
    assert_close(cupyops.huber_loss(x, target).get(), oracles.huber_loss(X, G))
    loss, grad = cupyops.smooth_l1_loss_and_grad(x, target, reduction="sum")
    exact_loss, exact_grad = oracles.smooth_l1_loss_and_grad(X, G, reduction="sum")
    assert_close(loss.get(), len(x) * exact_loss.value)
    assert_repeats(grad, exact_grad)


@pytest.mark.usefixtures("whole_gpu")
@pytest.mark.parametrize("layout", ["dense", "channels_outermost"], ids=["many_images", "one_image"])
def test_huge_adder(layout):
    """The samples are a batch of one-row images, or the rows of one image."""
    weight = normal((7, 7, 3), "float16", seed=2)
    x, g, w = repeated(X, layout), repeated(G, layout), cupy.asarray(weight)[:, :, None]

    def images(array):
        return array[:, :, None] if layout == "dense" else array.swapaxes(0, 1)[None]

    def samples(array):
        return array[:, :, 0] if layout == "dense" else array[0].swapaxes(0, 1)

    y = cupyops.adder_conv2d(images(x), w, padding=(0, 1))
    assert_repeats(samples(y), oracles.adder_conv1d(X, weight, padding=1))
    del y
    grad = cupyops.adder_conv2d_grad_input(images(g), images(x), w, padding=(0, 1))
    assert_repeats(samples(grad), oracles.adder_conv1d_grad_input(G, X, weight, padding=1))
    grad = cupyops.adder_conv2d_grad_weight(images(keep_last(g)), images(x), w, padding=(0, 1))
    assert_close(grad.get()[:, :, 0], oracles.adder_conv1d_grad_weight(G, X, weight, padding=1))


@pytest.mark.usefixtures("whole_gpu")
@pytest.mark.parametrize("bits", [8, 16])
def test_huge_adder_in_fewer_bits(bits):
    sample, weight = abs(normal((1, 61, 33), "float16")), normal((61, 61, 3), seed=1, scale=3)
    grads = normal(sample.shape, "float16", seed=2)
    x, g, w = repeated(sample), repeated(grads), cupy.asarray(weight)

    def assert_near(array, exact, share):
        """Every element, within a share of the results' standard deviation."""
        expected = cupy.asarray(exact.value, "float32")
        assert all(abs(piece - expected).max() <= share * exact.value.std() for piece in pieces(array))

    assert_near(
        cupyops.adder_conv1d(x, w, padding=1, bits=bits),
        oracles.adder_conv1d(sample, weight, padding=1),
        0.03,
    )
    exact = oracles.adder_conv1d_grad_input(grads, sample, weight, padding=1)
    assert_near(
        cupyops.adder_conv1d_grad_input(g, x, w, padding=1, bits=bits), exact, 0.9 if bits == 8 else 0.02
    )
    exact = oracles.adder_conv1d_grad_weight(grads, sample, weight, padding=1)
    assert_near(cupyops.adder_conv1d_grad_weight(keep_last(g), x, w, padding=1, bits=bits)[None], exact, 0.02)


@pytest.mark.usefixtures("whole_gpu")
def test_huge_cdist():
    rows, grads, others = X.reshape(1, -1, 7), G.reshape(1, -1, 7), normal((7, 7), "float16", seed=2)
    a, g, b = repeated(rows), repeated(grads), cupy.asarray(others)
    exact_a, exact_b = oracles.l1_cdist_grad(grads, rows, others)
    assert_repeats(cupyops.l1_cdist(a, b), oracles.l1_cdist(rows, others))
    assert_repeats(cupyops.l1_cdist_grad(g, a, b)[0], exact_a)
    assert_close(cupyops.l1_cdist_grad(keep_last(g), a, b)[1].get(), exact_b)
