"""Arrays known only through `__cuda_array_interface__`."""

from types import SimpleNamespace

import numpy as np
import pytest

import cupyops
from cupyops import to_cupy, to_torch
from tests import oracles
from tests.oracles import EXAMPLES, assert_close, assert_right, each, example, normal, place
from tests.processes import run_python


class Exported:
    """Like Numba's arrays, it would let NumPy copy it to the host. Any field may be overridden."""

    def __init__(self, array=None, **fields):
        self.array = array
        unreadable = {"shape": (3,), "typestr": "<f4", "data": (256, False), "version": 3}
        self.__cuda_array_interface__ = (
            unreadable if array is None else array.__cuda_array_interface__
        ) | fields

    def __array__(self, *_, **__):
        raise AssertionError("copied to the host")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": Exported(mask=Exported())}, TypeError, "target is a masked"),
        ({"out": Exported(data=(256, True))}, ValueError, "out is read-only"),
        ({"target": Exported(typestr="|V2")}, TypeError, "target has dtype"),
        ({"target": np.zeros(3)}, TypeError, "target must be a tests array.*numpy"),
        ({"out": np.zeros(3)}, TypeError, "out must be a tests array.*numpy"),
        ({"x": np.zeros(3)}, TypeError, "target must be a NumPy array.*Exported"),
        ({"x": [Exported()] * 2, "target": 0.0}, TypeError, r"x\[0\] is a tests array"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        cupyops.huber_loss(**{"x": Exported(), "target": Exported()} | arguments, reduction="none")


def test_without_cupy_nothing_is_computed_on_the_host():
    code = """if True:
        import sys, types, cupyops
        sys.modules["cupy"] = None
        interface = {"shape": (3,), "typestr": "<f4", "data": (256, False), "version": 3}
        cupyops.logsigmoid(types.SimpleNamespace(__cuda_array_interface__=interface))
    """
    assert "GPU arrays need CuPy" in run_python(code)


def test_other_objects_are_still_host_data():
    x = normal(3)
    assert_close(
        cupyops.logsigmoid(SimpleNamespace(__array_interface__=x.__array_interface__)), oracles.logsigmoid(x)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXAMPLES)
def test_results_are_cupy_arrays(cupy, name):
    function, arguments = getattr(cupyops, name), example(name)
    results = each(function(**place(lambda array: Exported(cupy.asarray(array), strides=None), arguments)))
    assert all(type(result) is cupy.ndarray for result in results)
    assert_right(tuple(result.get() for result in results), function, **arguments)


@pytest.mark.gpu
def test_strides_out_and_read_only_inputs(cupy):
    x, view = normal((4, 9, 7)), np.s_[1:, ::-2, 2:5]
    source, buffer = cupy.asarray(x)[view], cupy.zeros(x.shape, x.dtype)
    out = Exported(buffer[view])
    assert cupyops.logsigmoid(Exported(source, data=(source.data.ptr, True)), out=out) is out
    found = buffer.get()
    assert_close(found[view], oracles.logsigmoid(x[view]))
    found[view] = 0
    assert not found.any()


@pytest.mark.gpu
def test_empty_arrays_have_no_pointer(cupy):
    empty = Exported(shape=(0, 3), data=(0, False))
    assert cupyops.logsigmoid(empty).shape == to_cupy(empty).shape == (0, 3)
    assert cupyops.l1_cdist(empty, Exported(cupy.ones((2, 3), np.float32))).shape == (0, 2)


@pytest.mark.gpu
def test_a_pointer_to_plain_host_memory_is_refused():
    x = np.zeros(3, np.float32)
    with pytest.raises(ValueError, match="no GPU can read"):
        cupyops.logsigmoid(Exported(data=(x.ctypes.data, False)))


@pytest.mark.gpu
@pytest.mark.parametrize("named", [True, False], ids=["its_own_stream", "no_stream"])
def test_a_call_takes_its_place_in_the_producers_stream(cupy, named):
    from tests.bridges.test_cupy import delay

    theirs = cupy.cuda.Stream(non_blocking=True) if named else cupy.cuda.Stream.null
    ours = cupy.cuda.Stream(non_blocking=True)
    x, y, seen = (cupy.zeros(1000, np.float32) for _ in range(3))
    exported, out = (Exported(array, stream=theirs.ptr or None) for array in (x, y))
    for value, slow in enumerate([theirs, theirs, ours]):  # the first round compiles, which would hide a race
        cupy.cuda.Device().synchronize()
        with slow:
            delay()
        with theirs:
            x.fill(value + 1)
        with ours:
            cupyops.logsigmoid(exported, out=out)
        with theirs:
            cupy.copyto(seen, y)
            x.fill(-9)
        cupy.cuda.Device().synchronize()
        assert_close(seen.get(), oracles.logsigmoid(np.full(1000, value + 1)))


@pytest.mark.gpu
def test_to_cupy_shares_memory_and_waits(cupy):
    from tests.bridges.test_cupy import delay

    x, theirs = cupy.zeros(1000, np.float32), cupy.cuda.Stream(non_blocking=True)
    for value in (1.0, 2.0):
        cupy.cuda.Device().synchronize()
        with theirs:
            delay()
            x.fill(value)
        with cupy.cuda.Stream(non_blocking=True):
            array = to_cupy(Exported(x, stream=theirs.ptr))
            assert array.data.ptr == x.data.ptr
            assert array.get().tolist() == [value] * 1000


@pytest.mark.gpu
def test_to_torch_shares_memory(cupy):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    x = cupy.arange(6, dtype=np.float32)[::2]
    tensor = to_torch(Exported(x))
    assert (tensor.data_ptr(), tensor.tolist()) == (x.data.ptr, [0, 2, 4])


@pytest.mark.gpu
def test_numba(cupy):
    cuda, x = pytest.importorskip("numba.cuda"), normal((3, 8))
    y = cupyops.lrn(cuda.to_device(x))
    assert type(y) is cupy.ndarray
    assert_close(y.get(), oracles.lrn(x))
    stream = cuda.stream()
    out = cuda.device_array(x.shape, x.dtype, stream=stream)
    assert cupyops.logsigmoid(cuda.to_device(x, stream), out=out) is out
    found = out.copy_to_host(stream=stream)
    stream.synchronize()
    assert_close(found, oracles.logsigmoid(x))
