"""JAX arrays, under JAX's transformations."""

import functools

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.bridges.calls import GRADIENTS, SMOOTH, Call, batching_cases
from tests.oracles import EXAMPLES, assert_close, normal
from tests.processes import run_python

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    try:
        device = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("needs JAX with CUDA")
    with jax.default_device(device):
        yield device


def put(arrays):
    return [jnp.asarray(array) for array in arrays]


def gradients(call, function):
    y, pull = jax.vjp(lambda *arrays: function(*arrays)[0], *put(call.arrays))
    return pull(jnp.asarray(call.grad_output(), y.dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_function_under_jit(device, dtype):
    calls = [Call(name, dtype) for name in EXAMPLES]
    everything = jax.jit(lambda inputs: [call(*arrays) for call, arrays in zip(calls, inputs, strict=True)])
    for call, results in zip(calls, everything([put(call.arrays) for call in calls]), strict=True):
        assert all(result.devices() == {device} for result in results)
        call.check(results)


def test_eager_calls_compile_once(caplog):
    call = Call("smooth_l1_loss_and_grad")
    arrays = put(call.arrays)
    call(*arrays)
    with jax.log_compiles():
        call.check(call(*arrays))
    assert "Compiling" not in caplog.text
    with jax.disable_jit():
        call.check(call(*arrays))


def test_a_new_scalar_compiles_nothing(caplog):
    x = normal((2, 6), "float16")
    array = jnp.asarray(x)

    def step(value):
        options = {"weight": value, "grad_output": value, "reduction": "none"}
        results = cupyops.huber_loss_and_grad(array, value, **options)
        oracles.assert_right(results, cupyops.huber_loss_and_grad, x, value, **options)
        assert [result.dtype for result in results] == [np.float16] * 2
        assert_close(jax.grad(cupyops.huber_loss)(array, value), oracles.huber_loss_grad(1, x, value))
        assert_close(cupyops.lrn_grad(value, array), oracles.lrn_grad(value, x), np.float16)

    step(0.5)
    with jax.log_compiles():
        for value in (0.25, 3, True, np.float64(1.5)):
            step(value)
    assert "Compiling" not in caplog.text
    with jax.disable_jit():
        step(0.75)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_an_old_jax_is_told_the_version_needed():
    code = """if True:
        import jax, cupyops
        jax.__version__, jax.__version_info__ = "0.9.2", (0, 9, 2)
        cupyops.logsigmoid(jax.numpy.zeros(3))
    """
    assert "ImportError: cupyops needs JAX 0.10 or later, not 0.9.2" in run_python(code)


def test_calls_wait_for_the_work_before_them():
    def chain(x):
        for _ in range(3):
            x = cupyops.logsigmoid(jnp.cumsum(x[::-1], 0).T / -512)
        return x

    x = normal((512, 512))
    expected = x
    for _ in range(3):
        expected = oracles.logsigmoid(np.cumsum(expected[::-1], 0).T / -512).value
    np.testing.assert_allclose(jax.jit(chain)(x), expected, rtol=1e-4)


def test_long_sums_get_their_workspace():
    call = Call("huber_loss", x=normal(1_000_003), target=0.5)
    call.check(call(*put(call.arrays)))


def test_empty_arrays():
    assert cupyops.lrn(jnp.zeros((0, 3))).shape == (0, 3)
    assert cupyops.huber_loss(jnp.zeros(0), 0.0, reduction="sum") == 0


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name):
    call = Call(name)
    call.check_gradients(gradients(call, call))
    call.check_gradients(jax.jit(lambda: gradients(call, jax.checkpoint(call)))())


def test_a_broadcast_target_of_another_type_gets_its_gradient():
    x, target = normal((50, 6), "float16"), normal((1, 6))
    gradient = jax.grad(cupyops.huber_loss, 1)(*put([x, target]))
    terms = oracles.huber_loss_grad(-1, x, target).value
    assert_close(gradient, oracles.Exact(terms.sum(0)[None], abs(terms).sum(0)[None]), np.float32)


def test_only_wanted_gradients_are_computed():
    call = Call("adder_conv2d")
    text = str(jax.make_jaxpr(jax.grad(lambda *arrays: call(*arrays)[0].sum(), 1))(*put(call.arrays)))
    assert "grad_weight" in text and "grad_input" not in text


@pytest.mark.parametrize("name", [name for name in SMOOTH if "grad" in name and "smooth" not in name])
def test_second_derivatives(name):
    """Those of the gradient functions, against central differences of the oracle."""
    call = Call(name, "float64")
    weights = [normal(np.shape(exact.value), "float64", seed=5) for exact in call.exact()]
    steps = [normal(array.shape, "float64", seed=[6, i]) for i, array in enumerate(call.arrays)]

    def total(shift):
        results = call.exact([array + shift * step for array, step in zip(call.arrays, steps, strict=True)])
        return sum((exact.value * weight).sum() for exact, weight in zip(results, weights, strict=True))

    with jax.enable_x64():
        found = jax.jit(lambda arrays: jax.vjp(call, *arrays)[1](tuple(weights)))(call.arrays)
    slope = sum((np.asarray(gradient) * step).sum() for gradient, step in zip(found, steps, strict=True))
    assert slope == pytest.approx((total(1e-6) - total(-1e-6)) / 2e-6, rel=1e-6)


def test_grad_of_grad():
    assert jax.grad(jax.grad(cupyops.logsigmoid))(40.0) == pytest.approx(-4.2483542553e-18, rel=1e-5, abs=0)


def test_forward_mode_under_jit_scan_and_checkpoint():
    def twice(x):
        return jax.lax.scan(jax.checkpoint(lambda y, _: (cupyops.logsigmoid(y), None)), x, length=2)[0]

    x = normal(5)
    slopes = oracles.logsigmoid_grad(oracles.logsigmoid_grad(1, x).value, oracles.logsigmoid(x).value)
    assert_close(jax.jit(jax.jacfwd(twice))(x), np.diag(slopes.value))
    assert_close(jax.linearize(twice, x)[1](np.ones_like(x)), slopes)


@pytest.mark.parametrize("shape", ["2, 4, 5, 6", "batch, 4, 5, 6"])
@pytest.mark.parametrize("name", ["lrn", "huber_loss", "adder_conv2d"])
def test_export_is_refused_clearly(name, shape):
    call = Call(name, **({"target": 0.0} if name == "huber_loss" else {}))
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32")
    with pytest.raises(NotImplementedError, match=r"jax\.export cannot serialize"):
        jax.export.export(jax.jit(call))(x, *call.arrays[1:])


def test_other_derivatives_raise():
    x = jnp.ones((3, 2))
    for transform in (jax.jacfwd, jax.hessian, lambda f: jax.jit(lambda x: jax.jvp(f, (x,), (x,)))):
        with pytest.raises(NotImplementedError, match="forward"):
            transform(lambda a: cupyops.l1_cdist(a, x))(x)
    with pytest.raises(NotImplementedError, match="l1_cdist_grad"):
        jax.grad(lambda a: cupyops.l1_cdist_grad(1.0, a, x)[0].sum())(x)
    with pytest.raises(ValueError, match="weight"):
        jax.grad(lambda weight: cupyops.huber_loss(x, 0.0, weight=weight))(x)


@pytest.mark.parametrize("call", batching_cases(), ids=lambda call: call.name)
def test_vmap(call):
    batches = {mapped: call.batch(mapped) for mapped in call.mappings()}

    def everything(inputs):
        return {m: jax.vmap(call, [-1 if flag else None for flag in m])(*inputs[m]) for m in inputs}

    for mapped, results in jax.jit(everything)({m: arrays for m, (arrays, _) in batches.items()}).items():
        for index, item in enumerate(batches[mapped][1]):
            call.check([np.asarray(result)[index] for result in results], item)


def test_a_model_of_one_example_trains_as_a_batch():
    call = Call("adder_conv2d", eta=0.2)
    mapped = jax.vmap(call, (0, None, None))
    call.check_gradients(gradients(call, mapped))
    assert "scan" not in str(jax.make_jaxpr(lambda: gradients(call, mapped))())


def test_per_example_gradients():
    x, weight = normal((3, 4, 6)), normal((2, 4, 3), seed=1)
    gradient = jax.grad(lambda x, weight: cupyops.adder_conv1d(x, weight).sum(), 1)
    for item, found in zip(x, jax.vmap(gradient, (0, None))(*put([x, weight])), strict=True):
        assert_close(found, oracles.adder_conv1d_grad_weight(1, item, weight))


def test_scan():
    def total(x):
        return jax.lax.scan(lambda total, row: (total + cupyops.logsigmoid(row).sum(), None), 0.0, x)[0]

    x = normal((4, 5))
    assert_close(jax.grad(total)(jnp.asarray(x)), oracles.logsigmoid_grad(1, x))


def check_shard_map(devices):
    call, spec = Call("adder_conv2d"), jax.sharding.PartitionSpec
    mesh = jax.sharding.Mesh(devices, "batch")
    for check_vma in (True, False):
        sharded = jax.shard_map(
            call,
            mesh=mesh,
            in_specs=(spec("batch"), spec(), spec()),
            out_specs=spec("batch"),
            check_vma=check_vma,
        )
        call.check(sharded(*put(call.arrays)))
        scaled = jax.shard_map(
            functools.partial(cupyops.logsigmoid_grad, 2.0),
            mesh=mesh,
            in_specs=spec("batch"),
            out_specs=spec("batch"),
            check_vma=check_vma,
        )
        assert_close(scaled(jnp.asarray(call.arrays[0])), oracles.logsigmoid_grad(2.0, call.arrays[0]))
        call.check_gradients(jax.jit(functools.partial(gradients, call, sharded))())


def test_shard_map(device):
    check_shard_map(jax.devices(device.platform)[:2])


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_two_devices():
    code = """if True:
        import jax, pytest
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        from tests.bridges.test_jax import Call, assert_close, check_shard_map, cupyops, oracles
        check_shard_map(jax.devices())

        def sharded(kind):
            mesh = jax.make_mesh((2,), ("batch",), (kind,))
            return jax.device_put(call.arrays[0], jax.NamedSharding(mesh, jax.P("batch")))

        call = Call("lrn")
        call.check(call(sharded(jax.sharding.AxisType.Auto)))
        with_scalar = cupyops.lrn_grad(2.0, sharded(jax.sharding.AxisType.Auto))
        assert_close(with_scalar, oracles.lrn_grad(2.0, call.arrays[0]))
        with pytest.raises(ValueError, match="shard_map"):
            call(sharded(jax.sharding.AxisType.Explicit))
        print("passed")
    """
    assert "passed" in run_python(code).splitlines()


def test_weak_scalars_neither_promote_nor_round():
    x = np.full(2, 2048, np.float16)
    loss = jax.jit(functools.partial(cupyops.smooth_l1_loss, reduction="none"))(x, 2049.0)
    assert_close(loss, [0.5, 0.5], np.float16)


@pytest.mark.parametrize("x64", [False, True])
def test_integers_compute_as_the_widest_float(x64):
    x = np.arange(3, dtype=np.int32)
    with jax.enable_x64(x64):
        assert_close(
            cupyops.logsigmoid(jnp.asarray(x)), oracles.logsigmoid(x), "float64" if x64 else "float32"
        )


@pytest.mark.parametrize("x64", [False, True])
def test_integers_beside_a_float_grad_output(x64):
    x, g = np.arange(4, dtype=np.int32), np.array(2, np.float16)
    with jax.enable_x64(x64):
        loss, grad = cupyops.huber_loss_and_grad(jnp.asarray(x), 0.1, grad_output=jnp.asarray(g))
    assert_close(loss, oracles.huber_loss(x, 0.1), "float64" if x64 else "float32")
    assert_close(grad, oracles.huber_loss_grad(g, x, 0.1), np.float16)


def test_lrn_with_no_window_has_finite_second_derivatives():
    x = jnp.asarray([[1.0, np.inf, np.nan]])
    _, pull = jax.vjp(lambda g, x: cupyops.lrn_grad(g, x, 3, 0.0, 0.5, 4.0), jnp.ones_like(x), x)
    assert [found.tolist() for found in pull(jnp.ones_like(x))] == [[[0.5] * 3], [[0.0] * 3]]


def test_bad_arguments():
    x = jnp.zeros(3)
    with pytest.raises(TypeError, match=r"\bout\b"):
        cupyops.logsigmoid(x, out=x)
    with pytest.raises(TypeError, match=r"target.*JAX.*numpy"):
        cupyops.huber_loss(x, np.zeros(3))
    with pytest.raises(TypeError, match="complex"):
        cupyops.logsigmoid(jnp.asarray(1j))
    with pytest.raises(ValueError, match="axis 1"):
        jax.vmap(cupyops.lrn)(jnp.zeros((2, 3)))
