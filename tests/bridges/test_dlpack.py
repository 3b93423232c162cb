"""Arrays known only through DLPack, and the zero-copy bridges `to_cupy` and `to_torch`."""

import contextlib

import numpy as np
import pytest

import cupyops
from cupyops import to_cupy, to_torch
from tests import oracles
from tests.oracles import EXAMPLES, FLOATS, assert_close, assert_right, each, example, f64, normal, place


class Foreign:
    """An array of a library that cupyops has never heard of, with its work queued on `stream`."""

    def __init__(self, array, stream=None):
        self._array, self._stream = array, stream or contextlib.nullcontext()

    def __dlpack__(self, **options):
        with self._stream:
            return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class Legacy(Foreign):
    """A producer from before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cuda_torch(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def library(request):
    return pytest.importorskip(request.param)


def host(array):
    return array if isinstance(array, np.ndarray) else array.get()


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("producer", [Foreign, Legacy])
def test_foreign_arrays_get_numpy_or_cupy_back(library, producer, name):
    function, arguments = getattr(cupyops, name), example(name)
    results = each(function(**place(lambda array: producer(library.asarray(array)), arguments)))
    assert all(type(result) is library.ndarray for result in results)
    assert_right(tuple(map(host, results)), function, **arguments)


def test_foreign_strides_and_offsets(library):
    x, view = normal((4, 9, 7)), np.s_[1:, ::-2, 2:5]
    assert_close(host(cupyops.logsigmoid(Foreign(library.asarray(x)[view]))), oracles.logsigmoid(x[view]))


def test_foreign_out_is_written_and_returned(library):
    x, buffer = normal(5), library.zeros(10, np.float32)
    out = Foreign(buffer[::2])
    assert cupyops.logsigmoid(Foreign(library.asarray(x)), out=out) is out
    assert_close(host(buffer)[::2], oracles.logsigmoid(x))
    assert not host(buffer)[1::2].any()


def test_read_only_foreign_arrays_are_inputs_only():
    x = normal(5)
    x.flags.writeable = False
    assert_close(cupyops.logsigmoid(Foreign(x)), oracles.logsigmoid(x))
    with pytest.raises(ValueError, match=r"\bout\b"):
        cupyops.logsigmoid(Foreign(x), out=Foreign(x))


def test_libraries_do_not_mix(torch):
    with pytest.raises((TypeError, ValueError), match=r"(?is)torch.*numpy|numpy.*torch"):
        cupyops.smooth_l1_loss(torch.zeros(3), np.zeros(3, np.float32))


@pytest.mark.gpu
def test_foreign_host_and_device_arrays_do_not_mix(cupy):
    with pytest.raises((TypeError, ValueError), match="target"):
        cupyops.smooth_l1_loss(Foreign(cupy.zeros(3)), Foreign(np.zeros(3)))


@pytest.mark.gpu
def test_waits_for_the_stream_of_a_foreign_producer(cupy):
    from tests.bridges.test_cupy import delay

    values = normal(1000)
    x, fresh = cupy.zeros(1000, np.float32), cupy.asarray(values)
    cupyops.logsigmoid(x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as producing:
        delay()
        cupy.copyto(x, fresh)
    with cupy.cuda.Stream(non_blocking=True):
        assert_close(cupyops.logsigmoid(Foreign(x, producing)).get(), oracles.logsigmoid(values))


@pytest.mark.gpu
def test_a_foreign_producer_may_go_on_at_once(cupy):
    """It reads `out` and overwrites the input, on a stream that DLPack does not name."""
    from tests.bridges.test_cupy import delay

    theirs, ours = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    x, y, seen = (cupy.zeros(1000, np.float32) for _ in range(3))
    for value in (1, 2):  # the first round compiles, which would hide a race
        x.fill(value)
        cupy.cuda.Device().synchronize()
        with ours:
            delay()
            cupyops.logsigmoid(Foreign(x, theirs), out=Foreign(y, theirs))
        with theirs:
            cupy.copyto(seen, y)
            x.fill(-9)
        cupy.cuda.Device().synchronize()
        assert_close(seen.get(), oracles.logsigmoid(np.full(1000, value)))


@pytest.mark.gpu
def test_a_call_on_foreign_arrays_can_be_captured(cupy):
    values = normal(1000)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.zeros(1000, np.float32), cupy.zeros(1000, np.float32)
        cupyops.logsigmoid(Foreign(x), out=Foreign(y))
        stream.begin_capture()
        try:
            cupyops.logsigmoid(Foreign(x), out=Foreign(y))
        finally:
            graph = stream.end_capture()
        x.set(values)
        graph.launch(stream)
        assert_close(y.get(), oracles.logsigmoid(values))


@pytest.mark.parametrize("dtype", [*FLOATS, "int64"])
def test_to_torch_shares_numpy_memory(torch, dtype):
    x = normal((4, 6), dtype, scale=9)[1:, ::2].T
    tensor = to_torch(x)
    assert (tensor.dtype, tensor.data_ptr()) == (getattr(torch, dtype), x.ctypes.data)
    np.testing.assert_array_equal(tensor.double().numpy(), f64(x))


@pytest.mark.usefixtures("torch")
def test_to_torch_refuses_negative_strides(library):
    with pytest.raises(ValueError, match=r"copy|contiguous"):
        to_torch(library.zeros((3, 4))[:, ::-1])


@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_to_cupy_refuses_host_data(wrap):
    with pytest.raises(ValueError, match=r"copy|asarray"):
        to_cupy(wrap(np.zeros(3)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_round_trip_shares_device_memory(cupy, cuda_torch, dtype):
    tensor = cuda_torch.arange(24, device="cuda").to(getattr(cuda_torch, dtype)).view(4, 6)[1:, ::2].T
    array = to_cupy(tensor)
    assert type(array) is cupy.ndarray
    assert (array.dtype, array.shape, array.data.ptr) == (dtype, (3, 3), tensor.data_ptr())
    assert array.strides == (2 * array.itemsize, 6 * array.itemsize)
    back = to_torch(array)
    assert (back.dtype, back.stride(), back.data_ptr()) == (tensor.dtype, tensor.stride(), tensor.data_ptr())


@pytest.mark.gpu
def test_shared_memory_outlives_its_first_owner(cupy, cuda_torch):
    array, tensor = to_cupy(cuda_torch.ones(1000, device="cuda")), to_torch(cupy.ones(1000, np.float32))
    cuda_torch.zeros(1000, device="cuda"), cupy.zeros(1000, np.float32)  # would reuse blocks that were freed
    assert array.get().tolist() == tensor.tolist() == [1.0] * 1000


@pytest.mark.gpu
def test_to_cupy_refuses_a_lazily_negated_tensor(cuda_torch):
    negated = cuda_torch.ones(3, dtype=cuda_torch.complex64, device="cuda").conj().imag
    assert negated.is_neg()
    with pytest.raises(ValueError, match="neg"):
        to_cupy(negated)


@pytest.mark.gpu
def test_bridges_order_the_two_streams(cupy, cuda_torch):
    from tests.bridges.test_cupy import delay

    tensor = cuda_torch.zeros(1000, device="cuda")
    cuda_torch.cuda.synchronize()
    with cuda_torch.cuda.stream(cuda_torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        for value in (1.0, 2.0):  # the first round compiles, which would hide a race
            cuda_torch.cuda._sleep(20_000_000)
            tensor.fill_(value)
            array = to_cupy(tensor).copy()
            delay()
            array += 10
            assert to_torch(array).tolist() == [value + 10] * 1000


def test_a_numpy_scalar_may_come_first(library):
    x = normal(5)
    result = cupyops.logsigmoid_grad(np.float32(2), Foreign(library.asarray(x)))
    assert_close(host(result), oracles.logsigmoid_grad(2, x))
