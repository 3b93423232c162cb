"""The search against a stable sort of SciPy's distances, on data whose sums are exact and full of ties."""

import sys

import numpy as np
import pytest

from cupyops import l1_cdist, l1_knn
from cupyops._bridges import call
from cupyops._kernels.l1 import search
from cupyops._ops.knn.operators import KNN, KNN_GRAD
from cupyops._ops.knn.plan import Search, Side
from tests import oracles
from tests.emulator import H100, T4, compute
from tests.oracles import assert_close, assert_same_bits, normal, run, shifted
from tests.rules.common import peak_bytes
from tests.runtime.planning import array, plans


def tied(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).integers(0, 3, shape).astype(dtype)


def check(backend, queries, data, k):
    distances, indices = run(backend, l1_knn, queries, data, k)
    exact_distances, exact_indices = oracles.l1_knn(queries, data, k)
    np.testing.assert_array_equal(indices, exact_indices.value, strict=True)
    np.testing.assert_array_equal(distances, exact_distances.value)
    assert distances.dtype == l1_cdist(queries[:0], data[:0]).dtype


@pytest.fixture
def force(monkeypatch):
    """Give small arrays the methods of large ones: a length of run, or 1 for none, and the bytes of room."""

    def forget_plans():
        if cupy_bridge := sys.modules.get("cupyops._bridges.cupy"):
            cupy_bridge._prepare.cache_clear()

    def force(run, room=search.WORKSPACE_BYTES):
        methods = search._methods
        monkeypatch.setattr(search, "_methods", lambda *args: (m for m in methods(*args) if m[1].run == run))
        monkeypatch.setattr(search, "WORKSPACE_BYTES", room)
        monkeypatch.setattr("cupyops._ops.knn.reference._PAIRS", room // 4)
        forget_plans()

    yield force
    forget_plans()


@pytest.mark.parametrize(
    ("count", "rows", "columns", "k"),
    [(1, 1, 1, 1), (3, 33, 5, 1), (3, 33, 5, 33), (40, 300, 17, 10), (2, 9001, 3, 700), (2, 40, 3000, 5)],
    ids=str,
)
def test_shapes(backend, count, rows, columns, k):
    check(backend, tied((count, columns)), tied((rows, columns), seed=1), k)


def test_rows_of_no_length_all_tie(backend):
    check(backend, tied((3, 0)), tied((5, 0)), 4)


@pytest.mark.parametrize("k", [2048, 2049, 4097, 8200])
def test_k_past_one_sorted_tile(backend, k):
    check(backend, 7 * tied((2, 3)), np.round(normal((8200, 3), scale=99)), k)


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
@pytest.mark.parametrize("count", [1, 70])
@pytest.mark.parametrize("length", [8, 64])
def test_by_runs(backend, force, dtype, count, length):
    force(length)
    queries, data = tied((count, 36), dtype), tied((12 * length + 1, 36), dtype, seed=1)
    data[-1] = queries[-1]  # alone in the last run
    for k in (1, 12):
        check(backend, queries, data, k)
    check(backend, queries, data[:-1], 11)


@pytest.mark.parametrize("count", [1, 70])
def test_by_runs_with_64_bit_offsets(backend, force, monkeypatch, count):
    force(8)
    monkeypatch.setattr("cupyops._kernels.l1.problem.NARROW_OFFSET", 0)
    check(backend, tied((count, 36)), tied((97, 36), seed=1)[::-1], 5)


@pytest.mark.parametrize(("length", "room", "k"), [(1, 2000, 5), (1, 400, 150), (1, 400, 300), (8, 1000, 5)])
@pytest.mark.parametrize("layout", [np.asarray, np.flip])
def test_in_batches_and_chunks(backend, force, length, room, k, layout):
    force(length, room)
    check(backend, layout(tied((7, 5))), layout(tied((300, 5), seed=1)), k)


@pytest.mark.parametrize("length", [1, 8])
@pytest.mark.parametrize("order", ["ascending", "descending", "equal"])
def test_ordered_data(backend, force, length, order):
    force(length)
    steps = {"ascending": np.arange(999), "descending": np.arange(999)[::-1], "equal": np.ones(999)}[order]
    check(backend, -tied((7, 5)), np.outer(steps, np.ones(5)).astype("float32"), 20)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("length", [1, 8])
def test_nan_comes_last_and_infinity_before_it(backend, force, dtype, length):
    force(length)
    queries, data = tied((7, 5), dtype), tied((203, 5), dtype, seed=1)
    bits = data.view(f"u{data.itemsize}")
    bits[:190, 2] = ~np.arange(190, dtype=bits.dtype)[::-1]  # negative NaNs, each with its own payload
    data[5:100:9, 2], data[40:50, 2], data[195, 0] = np.nan, np.inf, -np.inf
    queries[1, 0], queries[2, 2] = np.nan, np.inf
    for k in (3, 25):
        with np.errstate(invalid="ignore"):
            check(backend, queries, data, k)


@pytest.mark.parametrize("count", [1, 70])
def test_both_passes_round_alike(backend, force, count):
    """Tenths tie on paper, and then differ by the order in which they are added."""
    force(8)
    queries, data = (tied((rows, 36), seed=rows) / np.float32(10) for rows in (count, 2000))
    distances, indices = run(backend, l1_knn, queries, data, 50)
    more_distances, more_indices = run(backend, l1_knn, queries, data, 249)  # all runs but one
    assert_same_bits(indices, more_indices[:, :50])
    assert_same_bits(distances, more_distances[:, :50])
    assert_close(distances, oracles.l1_knn(queries, data, 50)[0])


def any_bytes(shape, dtype, seed):
    values = np.random.default_rng(seed).choice([0, 1, 127, 128, 255], shape).astype(np.uint8)
    return values > 1 if dtype == "bool" else values.view(dtype)


@pytest.mark.parametrize(
    "dtypes", ["uint8 uint8", "int8 int8", "bool bool", "bool int8", "uint8 int8", "float16 uint8"]
)
@pytest.mark.parametrize("layout", [np.asarray, shifted], ids=["words", "misaligned"])
def test_bytes_are_summed_exactly(backend, force, dtypes, layout):
    force(8)
    first, second = dtypes.split()
    queries = tied((9, 12), first) if first == "float16" else any_bytes((9, 12), first, 0)
    data = layout(any_bytes((130, 12), second, 1))
    check(backend, queries, data, 7)
    np.testing.assert_array_equal(
        run(backend, l1_cdist, queries, data), oracles.l1_cdist(queries, data).value
    )


@pytest.mark.parametrize("columns", [70_000, 70_001])
def test_byte_sums_past_what_float32_holds(backend, columns):
    queries, data = np.zeros((1, columns), np.uint8), np.full((4, columns), 255, np.uint8)
    data[:, 0] = 3, 2, 1, 2
    check(backend, queries, data, 3)
    np.testing.assert_array_equal(
        run(backend, l1_cdist, queries, data), oracles.l1_cdist(queries, data).value
    )


@pytest.mark.parametrize("dtype", ["uint8", "int8", "bool"])
def test_aligned_bytes_are_read_as_words(dtype):
    queries, data = array(1000, 128, dtype=dtype), array(10**6, 128, dtype=dtype)
    for plan in (*plans(l1_cdist, queries, data), *plans(l1_knn, queries, data, 10)):
        names = [launch.kernel.name for launch in plan.launches if launch.kernel.name.startswith("l1_")]
        assert names
        assert all("ByteDifference" in name and "Stored<uint32" in name for name in names)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("count", "k"), [(0, 3), (9, 1), (70, 40)])
def test_gradient_kernels(backend, dtype, count, k):
    """PyTorch and JAX call this operator; many queries share a neighbour, and some rows are no one's."""
    queries, data = tied((count, 5), dtype), np.asfortranarray(tied((60, 5), dtype, seed=1))
    g, indices = np.round(normal((count, k), scale=3)), oracles.l1_knn(queries, data, k)[1].value
    for of_data, exact in enumerate(oracles.l1_knn_grad(g, queries, data, k)):
        found = call(KNN_GRAD, [backend.put(a) for a in (g, indices, queries, data)], Side(bool(of_data)))
        assert_close(backend.get(found), exact.value, dtype)


@pytest.mark.parametrize("gpu", [H100, T4], ids=["H100", "T4"])
@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
@pytest.mark.parametrize(
    ("count", "rows", "columns", "k"),
    [
        (1000, 10**6, 128, 10),
        (1000, 10**6, 128, 1000),
        (100, 10**6, 128, 10**6),
        (3, 2 * 10**9, 4, 10),
        (1, 10**8, 4, 10**7),
        (10**7, 16, 128, 1),
        (64, 4096, 10**6, 5),
    ],
    ids=str,
)
def test_workspace_is_at_most_64_mb(gpu, dtype, count, rows, columns, k):
    (plan,) = plans(l1_knn, array(count, columns, dtype=dtype), array(rows, columns, dtype=dtype), k, gpu=gpu)
    assert plan.workspace <= 64 * 10**6
    assert all(launch.shared <= gpu.shared_per_block for launch in plan.launches)


@pytest.mark.parametrize("shapes", [((2**31, 1), (1, 1)), ((1, 1), (2**31, 1)), ((1, 2**31), (1, 2**31))])
def test_axes_past_the_limit_are_refused(shapes):
    with pytest.raises(ValueError, match=r"2\*\*31"):
        plans(l1_knn, *(array(*shape) for shape in shapes), 1)


def test_the_host_never_holds_all_distances():
    """They would take 160 MB."""
    assert peak_bytes(l1_knn, tied((200, 2)), tied((200_000, 2)), 10) <= 32 * 2**20


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(("count", "k"), [(1, 10), (70, 10), (70, 1000), (60, 300_001)], ids=str)
def test_large(backend, dtype, count, k):
    check(backend, tied((count, 32), dtype), tied((300_001, 32), dtype, seed=1), k)


@pytest.mark.parametrize("length", [1, 8])
@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_kernels_write_the_32_bit_results_of_jax(force, length, dtype):
    force(length, 1000)
    queries, data = tied((7, 8), dtype), tied((300, 8), dtype, seed=1)
    results = np.empty((7, 5), np.float32), np.empty((7, 5), np.int32)
    compute(KNN, results, (queries, data), Search(5))
    oracles.assert_right(results, l1_knn, queries, data, 5)
