"""The GPU under strain: huge arrays, threads, processes, endless new shapes and no memory left."""

import fcntl
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.oracles import assert_close, assert_right, each, example, normal, place

pytestmark = [pytest.mark.gpu, pytest.mark.stress]
cupy = pytest.importorskip("cupy")

# One function of each family, and one that needs workspace.
FAMILIES = ["lrn", "logsigmoid", "huber_loss", "adder_conv2d_grad_weight", "l1_cdist"]


# More than 2**31 elements. A huge array repeats one sample, so the oracle only has to compute that one. Its
# size is odd, so an index that wraps reads other values.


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
def test_huge_cdist():
    rows, grads, others = X.reshape(1, -1, 7), G.reshape(1, -1, 7), normal((7, 7), "float16", seed=2)
    a, g, b = repeated(rows), repeated(grads), cupy.asarray(others)
    exact_a, exact_b = oracles.l1_cdist_grad(grads, rows, others)
    assert_repeats(cupyops.l1_cdist(a, b), oracles.l1_cdist(rows, others))
    assert_repeats(cupyops.l1_cdist_grad(g, a, b)[0], exact_a)
    assert_close(cupyops.l1_cdist_grad(keep_last(g), a, b)[1].get(), exact_b)


# Threads and processes, each starting with nothing compiled.


def call_every_family(seed, rounds=1):
    with cupy.cuda.Stream(non_blocking=True):
        for name in FAMILIES[seed % 2 :] + FAMILIES[: seed % 2]:  # some wait for one kernel, some for another
            function, arguments = getattr(cupyops, name), example(name, seed=seed)
            placed = place(cupy.asarray, arguments)
            for results in [function(**placed) for _ in range(rounds)]:
                assert_right(tuple(result.get() for result in each(results)), function, **arguments)


def call_from_eight_threads():
    barrier = threading.Barrier(8)

    def work(seed):
        barrier.wait()
        call_every_family(seed, rounds=20)

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def run_at_once(calls, cache):
    """Make each call of this module in a process of its own, with one kernel cache for all."""

    def run(call):
        return subprocess.run(
            [sys.executable, "-c", f"from tests import test_stress; test_stress.{call}"],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"CUPY_CACHE_DIR": str(cache)},
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )

    with ThreadPoolExecutor(len(calls)) as threads:
        for done in threads.map(run, calls):
            assert done.returncode == 0, done.stderr


def test_eight_threads_on_eight_streams(tmp_path):
    run_at_once(["call_from_eight_threads()"], tmp_path)


def test_processes_fill_one_cold_cache(tmp_path):
    run_at_once([f"call_every_family({seed})" for seed in range(4)], tmp_path)
    cached = set(tmp_path.iterdir())
    assert cached
    run_at_once(["call_every_family(4)"], tmp_path)
    assert set(tmp_path.iterdir()) == cached


# Memory


def test_memory_stays_flat_over_10000_shapes():
    shapes = np.random.default_rng(0).permutation(list(np.ndindex(10, 25, 40))) + 1
    buffer, weight = cupy.zeros(10 * 8 * 25 * 40, np.float32), cupy.zeros((8, 8, 3, 3), np.float32)
    calls = [
        cupyops.lrn,
        cupyops.logsigmoid,
        lambda x: cupyops.huber_loss(x, x),
        lambda x: cupyops.adder_conv2d(x, weight, padding=1),
    ]
    pool, python_blocks = cupy.cuda.MemoryPool(), []
    with cupy.cuda.using_allocator(pool.malloc):
        for step, (batch, height, width) in enumerate(shapes.tolist()):
            calls[step % len(calls)](buffer[: batch * 8 * height * width].reshape(batch, 8, height, width))
            if step % 100 == 0:
                python_blocks.append(sys.getallocatedblocks())
    cupy.cuda.Device().synchronize()
    assert pool.used_bytes() == 0
    assert pool.total_bytes() < 50 * buffer.nbytes
    # The first half fills the bounded caches. Keeping every plan of the second would take far more than this.
    assert max(python_blocks[50:]) - max(python_blocks[:50]) < 20_000


@pytest.mark.parametrize("name", FAMILIES)
def test_cupy_runs_out_of_memory_and_recovers(name):
    function, arguments = getattr(cupyops, name), example(name)
    placed = place(cupy.asarray, arguments)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        pool.set_limit(size=1)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            function(**placed)
        pool.set_limit(size=0)
        assert_right(function(**placed).get(), function, **arguments)


def test_torch_runs_out_of_memory_and_recovers():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    x = torch.ones(3, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        cupyops.logsigmoid(x.expand(2**37, 3))
    assert_close(cupyops.logsigmoid(x).cpu().numpy(), oracles.logsigmoid(np.ones(3)))
