"""CuPy's streams, graphs, allocators and devices."""

import numpy as np
import pytest

import cupyops
from tests.oracles import EXAMPLES, assert_right, each, example, place

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

MB = 2**20


def delay():
    """Hold up the current stream, so that work which wrongly goes to another overtakes it."""
    source = """extern "C" __global__ void spin() {
        for (long long start = clock64(); clock64() - start < 20000000;) {}
    }"""
    cupy.RawKernel(source, "spin")((1,), (1,), ())


def upload(arguments):
    placed = place(cupy.asarray, arguments)
    cupy.cuda.Device().synchronize()
    return placed


def overwrite(arguments, replacements):
    for key, array in arguments.items():
        if isinstance(array, cupy.ndarray):
            cupy.copyto(array, replacements[key])


def download(results):
    assert all(type(result) is cupy.ndarray for result in each(results))
    return tuple(result.get() for result in each(results))


@pytest.fixture
def pool():
    """An empty pool that serves every allocation of the test."""
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        yield pool


def allocated_by(function, *args, **kwargs):
    """The bytes that a call takes from the allocator beyond its results, and the bytes of those."""
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        results = function(*args, **kwargs)
    size = 0 if "out" in kwargs else sum(result.nbytes for result in each(results))
    cupy.cuda.Device().synchronize()
    assert pool.used_bytes() >= size, "the results come from the caller's allocator"
    del results
    assert pool.used_bytes() == 0, "nothing outlives the call"
    return pool.total_bytes() - size, size


@pytest.mark.parametrize("name", EXAMPLES)
def test_runs_on_the_current_stream(name):
    function, fresh = getattr(cupyops, name), example(name, seed=1)
    arguments, replacements = upload(example(name)), upload(fresh)
    function(**arguments)  # a plan made on one stream must serve the next
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        delay()
        overwrite(arguments, replacements)
        assert_right(download(function(**arguments)), function, **fresh)


@pytest.mark.usefixtures("pool")
@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("layout", [np.s_[...], np.s_[..., ::-1]], ids=["dense", "reversed"])
def test_graph_capture(name, layout):
    """A capture also fails on any synchronisation, or copy from pageable memory."""

    def views(arguments):
        return {key: v[layout] if getattr(v, "ndim", 0) else v for key, v in arguments.items()}

    function, arguments = getattr(cupyops, name), upload(example(name))
    fresh = [example(name, seed=seed) for seed in (1, 2)]
    replacements = [upload(values) for values in fresh]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        function(**views(arguments))
        stream.begin_capture()
        try:
            results = function(**views(arguments))
        finally:
            graph = stream.end_capture()
        for values, replacement in zip(fresh, replacements, strict=True):
            overwrite(arguments, replacement)
            graph.launch(stream)
            assert_right(download(results), function, **views(values))


@pytest.mark.parametrize("name", [name for name in EXAMPLES if not name.startswith(("adder", "l1_"))])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["channels_first", "channels_last"])
def test_dense_input_costs_the_output_and_at_most_1_mb(name, axes):
    def large(array):
        return (
            cupy.zeros((32, 55, 55, 56), array.dtype).transpose(axes) if array.ndim else cupy.asarray(array)
        )

    extra, _ = allocated_by(getattr(cupyops, name), **place(large, example(name, "float16")))
    assert extra <= MB


@pytest.mark.parametrize("name", ["logsigmoid", "logsigmoid_grad", "smooth_l1_loss", "smooth_l1_loss_grad"])
def test_pointwise_operators_work_truly_in_place(name):
    arguments = place(lambda array: cupy.zeros(MB, array.dtype), example(name))
    assert allocated_by(getattr(cupyops, name), **arguments, out=arguments["x"]) == (0, 0)


@pytest.mark.parametrize(("batch", "channels", "size"), [(256, 16, 32), (32, 64, 56), (32, 512, 7)])
def test_adder_workspace_is_at_most_32_mb(batch, channels, size):
    x = cupy.zeros((batch, channels, size, size), np.float32)
    weight = cupy.zeros((channels, channels, 3, 3), np.float32)
    for function, arrays in (
        (cupyops.adder_conv2d, (x, weight)),
        (cupyops.adder_conv2d_grad_input, (x, x, weight)),
        (cupyops.adder_conv2d_grad_weight, (x, x, weight)),
    ):
        extra, _ = allocated_by(function, *arrays, padding=1)
        assert extra <= 32 * MB


@pytest.mark.parametrize("key", ["target", "weight", "out"])
def test_host_and_device_arrays_do_not_mix(key):
    arguments = {"target": cupy.zeros(3), key: np.zeros(3)}
    with pytest.raises((TypeError, ValueError), match=r"(?is)cupy.*numpy|numpy.*cupy"):
        cupyops.smooth_l1_loss(cupy.zeros(3), reduction="none", **arguments)


def test_lists_are_host_data():
    with pytest.raises((TypeError, ValueError), match=r"(?i)cupy"):
        cupyops.smooth_l1_loss(cupy.zeros(2), [1.0, 2.0])


def test_runs_on_the_device_of_its_arrays():
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        arguments = upload(example("lrn"))
    with cupy.cuda.Device(0):
        y = cupyops.lrn(**arguments)
        assert (y.device.id, cupy.cuda.Device().id) == (1, 0)
        with pytest.raises((TypeError, ValueError), match=r"(?s)0.*1|1.*0"):
            cupyops.smooth_l1_loss(y, cupy.zeros(y.shape, y.dtype))
    with cupy.cuda.Device(1):
        assert_right(download(y), cupyops.lrn, **example("lrn"))
