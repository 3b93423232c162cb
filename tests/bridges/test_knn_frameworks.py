"""What the search's indices and bytes ask of PyTorch and JAX, beyond the examples."""

import numpy as np
import pytest

from cupyops import l1_cdist, l1_knn
from tests import oracles
from tests.oracles import assert_close, normal

QUERIES, DATA = normal((3, 5, 7)), normal((9, 7), seed=1)


def check_per_item(gradients):
    for queries, *found in zip(QUERIES, *gradients, strict=True):
        for gradient, exact in zip(found, oracles.l1_knn_grad(1, queries, DATA, 4), strict=True):
            assert_close(gradient, exact)


def total(queries, data):
    return l1_knn(queries, data, 4)[0].sum()


def test_torch_gradients_for_each_item():
    torch = pytest.importorskip("torch")
    per_item = torch.vmap(torch.func.grad(total, (0, 1)), (0, None))
    check_per_item([g.numpy() for g in per_item(torch.tensor(QUERIES), torch.tensor(DATA))])


def test_torch_indices_have_no_gradient_and_may_not_change_before_it():
    torch = pytest.importorskip("torch")
    distances, indices = l1_knn(torch.tensor(QUERIES[0], requires_grad=True), torch.tensor(DATA), 4)
    assert (indices.dtype, indices.requires_grad) == (torch.int64, False)
    indices += 1
    with pytest.raises(RuntimeError, match="inplace"):
        distances.sum().backward()


def test_torch_compiles_for_any_number_of_rows():
    torch = pytest.importorskip("torch")
    compiled = torch.compile(l1_knn, fullgraph=True, dynamic=True, backend="aot_eager")
    for count, rows, k in ((5, 9, 4), (3, 6, 6)):
        arrays = QUERIES[0, :count], DATA[:rows]
        results = compiled(*map(torch.tensor, arrays), k)
        oracles.assert_right(tuple(result.numpy() for result in results), l1_knn, *arrays, k)


def test_jax_gradients_for_each_item_and_through_vmap():
    jax = pytest.importorskip("jax")
    arrays = [jax.numpy.asarray(array) for array in (QUERIES, DATA)]
    check_per_item(jax.vmap(jax.grad(total, (0, 1)), (0, None))(*arrays))
    whole = jax.jit(jax.grad(lambda data: jax.vmap(total, (0, None))(arrays[0], data).sum()))(arrays[1])
    assert_close(whole, oracles.l1_knn_grad(1, QUERIES.reshape(-1, 7), DATA, 4)[1])


def test_jax_gradient_inside_a_scan_and_no_forward_mode():
    jax = pytest.importorskip("jax")
    queries, data = (jax.numpy.asarray(array) for array in (QUERIES, DATA))

    def scanned(data):
        return jax.lax.map(jax.checkpoint(lambda rows: l1_knn(rows, data, 4)), queries)[0].sum()

    assert_close(jax.grad(scanned)(data), oracles.l1_knn_grad(1, QUERIES.reshape(-1, 7), DATA, 4)[1])
    with pytest.raises(NotImplementedError, match=r"forward-mode.*l1_knn"):
        jax.jvp(total, (queries[0], data), (queries[0], data))


@pytest.mark.parametrize(("x64", "dtypes"), [(False, ["float32", "int32"]), (True, ["float64", "int64"])])
def test_jax_reads_bytes_as_they_are_and_gives_its_default_types(x64, dtypes):
    jax = pytest.importorskip("jax")
    queries, data = (np.abs(50 * array).astype(np.uint8) for array in (QUERIES[0], DATA))
    with jax.enable_x64(x64):
        arrays = [jax.numpy.asarray(array) for array in (queries, data)]
        results = l1_knn(*arrays, 4)
        assert [result.dtype for result in results] == dtypes
        oracles.assert_right(results, l1_knn, queries, data, 4)
        assert_close(l1_cdist(*arrays), oracles.l1_cdist(queries, data), dtypes[0])
        traced = jax.make_jaxpr(lambda *both: (l1_knn(*both, 4), l1_cdist(*both)))(*arrays)
        assert "convert_element_type" not in str(traced)
