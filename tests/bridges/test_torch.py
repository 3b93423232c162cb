"""Tensors in eager PyTorch: memory, streams, autograd and `torch.func`."""

import re
from pathlib import Path

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.bridges.calls import GRADIENTS, SMOOTH, Call, batching_cases
from tests.bridges.tensors import get, gradients, on_cuda, on_each_device, put, torch
from tests.oracles import EXAMPLES, FLOATS, assert_close, normal
from tests.processes import run_python


@pytest.fixture
def launched(monkeypatch):
    """The names of the operators that have run."""
    from cupyops._bridges.torch import eager

    names, prepare = [], eager._prepare
    monkeypatch.setattr(eager, "_prepare", lambda op, *rest: names.append(op.name) or prepare(op, *rest))
    return names


@pytest.fixture(params=["direct", "dispatched"])
def route(request):
    """Any function mode sends a call through the dispatcher."""
    with torch.device("cpu") if request.param == "dispatched" else torch.enable_grad():
        yield


def negated(tensor):
    """The same values, stored with the other sign."""
    return torch.complex(tensor, -tensor).conj().imag


@on_each_device
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_function(device, dtype):
    for name in EXAMPLES:
        call = Call(name, dtype)
        results = call(*put(call.arrays, device))
        assert all(type(r) is torch.Tensor and r.device.type == device and not r._is_view() for r in results)
        call.check(get(results))


@on_each_device
@pytest.mark.usefixtures("route")
def test_views(device):
    call = Call("lrn")
    (x,) = put(call.arrays, device)
    last = x.contiguous(memory_format=torch.channels_last)
    assert call(last)[0].stride() == last.stride()
    for view in (last, x[1:, :, 1::2], x.flatten()[1:61].view(3, 4, 5), x[:1].expand(3, -1, -1, -1), x[:0]):
        call.check(get(call(view)), get([view]))
    call.check(get(call(negated(x))))


@on_each_device
@pytest.mark.usefixtures("route")
def test_scalars_and_integers(device):
    x = torch.full((2,), 2048, dtype=torch.float16, device=device)
    loss = cupyops.smooth_l1_loss(x, 2049, weight=np.float64(2), reduction="none")
    assert (loss.dtype, loss.tolist()) == (torch.float16, [1, 1])
    assert cupyops.logsigmoid(x.int()).dtype == torch.float64
    assert cupyops.logsigmoid_grad(np.float32(2), 0 * x).tolist() == [1, 1]


@on_each_device
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_plain_calls_skip_the_dispatcher(device, mode, monkeypatch):
    monkeypatch.setattr("cupyops._bridges.torch.library.call", None)
    with mode():
        cupyops.logsigmoid(torch.ones(3, device=device))
        cupyops.logsigmoid(torch.nn.Parameter(torch.ones(3, device=device)))


def test_modes_and_subclasses_see_the_op():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Tagged(torch.Tensor):
        pass

    seen, x = [], torch.ones(3)
    with Watch():
        cupyops.logsigmoid(x)
    assert seen == [torch.ops.cupyops.logsigmoid.default]
    assert type(cupyops.logsigmoid(x.as_subclass(Tagged))) is Tagged


def test_meta_tensors():
    for name in EXAMPLES:
        call = Call(name, "float16")
        for meta, real in zip(*(call(*put(call.arrays, device)) for device in ("meta", "cpu")), strict=True):
            assert (meta.is_meta, meta.shape, meta.dtype) == (True, real.shape, real.dtype)


@on_each_device
@pytest.mark.usefixtures("route")
def test_bad_tensors(device):
    x = torch.ones(3, 3, device=device)
    for wrong, words in (
        (x.to_sparse(), "sparse"),
        (torch.nested.nested_tensor([x, x], layout=torch.jagged), "nested"),
        (x.cfloat(), "complex"),
        ([1.0], "list"),
        (None, "None"),
    ):
        with pytest.raises(TypeError, match=f"target.*{words}"):
            cupyops.huber_loss(x, wrong)
    other = "meta" if device == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"{device}.*target.*{other}"):
        cupyops.huber_loss(x, torch.ones((), device=other))


@on_each_device
@pytest.mark.usefixtures("route")
def test_out(device):
    values = normal((4, 9))
    for view in (lambda x: x, lambda x: x.view(9, 4).T, negated, lambda x: x.repeat(1, 2)[:, ::2]):
        (x,) = put([values], device)
        out = view(x)
        version = out._version
        assert cupyops.lrn(x, alpha=2.0, out=out) is out
        assert out._version > version
        assert_close(*get([out]), oracles.lrn(values, alpha=2.0))
    out = torch.empty((), dtype=torch.float64, device=device)
    assert_close(*get([cupyops.logsigmoid(10, out=out)]), oracles.logsigmoid(10))


@on_each_device
@pytest.mark.usefixtures("route")
def test_bad_out(device):
    x = torch.ones(3, device=device)
    learned = x.clone().requires_grad_()
    with torch.inference_mode():
        frozen = x.clone()
    for out in (x[:2], x.double(), x[:1].expand(3), x.to("meta"), np.ones(3), learned, frozen):
        with pytest.raises((TypeError, ValueError), match=r"\bout\b"):
            cupyops.logsigmoid(x, out=out)
    with pytest.raises(ValueError, match="no_grad"):
        cupyops.logsigmoid(learned, out=x)
    assert x.tolist() == [1, 1, 1]
    with torch.no_grad():
        cupyops.logsigmoid(learned, out=learned)


@on_each_device
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("bytes_left", [0, 4 * 60 - 1])
def test_freed_storage_is_an_error(device, bytes_left):
    base, whole = torch.ones(60, device=device), torch.ones(2, 5, 5, device=device)
    views = base[10:].view(2, 5, 5), base.view(2, 6, 5)[:, 1:]
    y = cupyops.lrn(views[0].detach().requires_grad_())
    base.untyped_storage().resize_(bytes_left)
    for view in views:
        with pytest.raises(ValueError, match="storage of target was freed"):
            cupyops.huber_loss(whole, view)
        with pytest.raises(ValueError, match="storage of out was freed"):
            cupyops.logsigmoid(whole, out=view)
    with pytest.raises(ValueError, match="storage of x was freed"):
        y.backward(whole)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            "torch.__version__ = type(torch.__version__)('2.7.1+cu126')",
            "needs PyTorch 2.8 or later, not 2.7.1",
        ),
        ("del torch._C._dispatch_keys", "does not work with PyTorch"),
    ],
    ids=["too old", "a private name is gone"],
)
def test_an_unfit_pytorch_is_named(change, words):
    code = f"""if True:
        import torch, cupyops
        {change}
        for use in ("cupyops.logsigmoid(torch.ones(1))", "import cupyops.torch"):
            try:
                exec(use)
            except ImportError as error:
                print(error)
    """
    assert run_python(code).count(words) == 2


def test_private_names_are_in_one_file():
    root = Path(cupyops.__file__).parent
    private = re.compile(r"\btorch[\w.]*\._[a-zA-Z]|from torch[\w.]* import _")
    users = [path.name for path in root.rglob("*.py") if private.search(path.read_text(encoding="utf-8"))]
    assert users == ["private.py"]


# Streams


@on_cuda
def test_runs_on_the_current_stream(device):
    for name in GRADIENTS:
        call = Call(name, seed=1)
        inputs, fresh = put(Call(name).arrays, device), put(call.arrays, device)
        gradients(call, call(*[x.requires_grad_() for x in fresh]), fresh)  # compiling would hide a race
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            inputs = [
                x.copy_(values.detach()).requires_grad_() for x, values in zip(inputs, fresh, strict=True)
            ]
            results = call(*inputs)
            call.check_gradients(gradients(call, results, inputs))
            call.check(get(results))


@on_cuda
@pytest.mark.parametrize("name", GRADIENTS)
def test_cuda_graph_of_forward_and_backward(device, name):
    call, graph, stream = Call(name, seed=1), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    inputs, (g,) = put(Call(name).arrays, device, True), put([call.grad_output()], device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.autograd.grad(call(*inputs)[0], inputs, g)
    with torch.cuda.graph(graph, stream=stream):
        results = call(*inputs)
        found = torch.autograd.grad(results[0], inputs, g)
    for x, values in zip(inputs, put(call.arrays, device), strict=True):
        x.detach().copy_(values)
    graph.replay()
    call.check(get(results))
    call.check_gradients(get(found))


@on_cuda
def test_memory_is_torchs(device):
    cupy = pytest.importorskip("cupy")
    x, pool = torch.ones(3_000_000, device=device), cupy.cuda.MemoryPool()
    before = torch.cuda.memory_allocated()
    with cupy.cuda.using_allocator(pool.malloc):
        assert cupyops.huber_loss(x, 0.0).item() == pytest.approx(0.5)
    assert pool.total_bytes() == 0 and torch.cuda.memory_allocated() <= before


@on_cuda
def test_runs_on_the_device_of_its_tensors(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    call = Call("adder_conv2d")
    inputs = put(call.arrays, "cuda:1", True)
    call.check_gradients(gradients(call, call(*inputs), inputs))
    assert torch.cuda.current_device() == 0


# Autograd


@on_each_device
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(device, name, dtype):
    call = Call(name, dtype)
    inputs = put(call.arrays, device, True)
    y, *_ = call(*inputs)
    assert list(map(id, y.grad_fn.saved_tensors[: len(inputs)])) == list(map(id, inputs))
    call.check_gradients(gradients(call, [y.mul_(1)], inputs))


@on_each_device
def test_a_broadcast_target_of_another_type_gets_its_gradient(device):
    x, target = normal((50, 6), "float16"), normal((1, 6))
    inputs = put([x, target], device, True)
    found = get(torch.autograd.grad(cupyops.huber_loss(*inputs), inputs))
    terms = oracles.huber_loss_grad(1, x, target).value
    assert_close(found[0], terms, np.float16)
    assert_close(found[1], oracles.Exact(-terms.sum(0)[None], abs(terms).sum(0)[None]), np.float32)


@on_each_device
@pytest.mark.parametrize(
    ("position", "backward"), [(0, ["adder_conv_grad_input"]), (1, ["adder_conv_grad_weight"]), (2, [])]
)
def test_only_wanted_gradients_are_computed(device, launched, position, backward):
    call = Call("adder_conv2d")
    inputs = put(call.arrays, device)
    inputs[position].requires_grad_()
    call(*inputs)[0].sum().backward()
    assert launched == ["adder_conv", *backward]


def small(name, **changes):
    shrunk = {
        key: a[0, :, 0, :2].T if a.ndim else a
        for key, a in Call(name, "float64").arguments.items()
        if hasattr(a, "ndim")
    }
    return Call(name, **shrunk | changes)


@on_each_device
@pytest.mark.parametrize(
    "call",
    [
        *map(small, SMOOTH),
        small("lrn_grad", size=2, axis=-1, grad_output=np.array(0.5)),
        small("lrn_grad", size=12, convention="onnx", grad_output=2.0),
        small("logsigmoid_grad", grad_output=np.array(0.5)),
        small("huber_loss_and_grad", target=normal(4, "float64"), weight=2.0, grad_output=np.array(3.0)),
        small("smooth_l1_loss_and_grad", beta=0.0, target=0.25),
        small("smooth_l1_loss", x=0.25, target=np.array(0.5)),
    ],
    ids=lambda call: call.name,
)
def test_first_and_second_derivatives(device, call):
    inputs = put(call.arrays, device, True)
    assert torch.autograd.gradcheck(call, inputs, check_batched_grad=call.name != "lrn_grad", fast_mode=True)
    assert torch.autograd.gradcheck(call, [inputs[0], *(x.detach() for x in inputs[1:])], fast_mode=True)
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)


@on_each_device
@pytest.mark.parametrize("name", ["lrn", "logsigmoid", "huber_loss"])
def test_hessians_by_reverse_mode(device, name):
    call = small(name)
    x, *rest = put(call.arrays, device)

    def total(x):
        return call(x, *rest)[0].square().sum()

    found = torch.func.jacrev(torch.func.grad(total))(x)
    torch.testing.assert_close(found, torch.autograd.functional.hessian(total, x))


@on_each_device
def test_second_derivatives_keep_tails_and_masks(device):
    x = torch.tensor([-40.0, 40.0], device=device)
    second = torch.func.grad(lambda x: torch.func.grad(lambda x: cupyops.logsigmoid(x).sum())(x).sum())(x)
    assert_close(*get([second]), [-4.2483542553e-18] * 2)

    target, weight = put([[-40.5, np.nan], [3.0, 0.0]], device)
    hessian = torch.autograd.functional.hessian(
        lambda x: cupyops.smooth_l1_loss(x, target, weight=weight, reduction="sum"), x
    )
    assert hessian.tolist() == [[3, 0], [0, 0]]


@on_each_device
@pytest.mark.usefixtures("route")
def test_missing_derivatives_raise(device):
    x, dual = torch.ones(1, 3, 3, device=device), torch.autograd.forward_ad
    with pytest.raises(NotImplementedError, match="forward"):
        torch.func.hessian(lambda x: cupyops.l1_cdist(x, x).sum())(x)
    with pytest.raises(NotImplementedError, match="forward"), dual.dual_level(), torch.no_grad():
        cupyops.adder_conv1d(dual.make_dual(x, x), x)

    x.requires_grad_()
    with pytest.raises(ValueError, match="weight"):
        cupyops.huber_loss(x, 0.0, weight=x)
    (gradient,) = torch.autograd.grad(cupyops.adder_conv1d(x, x.detach()).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="adder_conv_grad_input"):
        gradient.sum().backward()


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    from torch.utils.checkpoint import checkpoint

    for name in GRADIENTS:
        call = Call(name)
        inputs = put(call.arrays, device, True)
        checkpoint(call, *inputs, use_reentrant=reentrant)[0].backward(*put([call.grad_output()], device))
        call.check_gradients(get(x.grad for x in inputs))


@on_each_device
def test_deterministic_mode(device, request):
    """It also fills new tensors with NaN, which shows any element that is read before it is written."""
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    for name in GRADIENTS:
        call = Call(name)
        inputs = put(call.arrays, device, True)
        call.check_gradients(gradients(call, call(*inputs), inputs))


@on_each_device
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_narrows_nothing(device, dtype):
    for name in GRADIENTS:
        call = Call(name)
        inputs = put(call.arrays, device, True)
        with torch.autocast(device, dtype):
            results = call(*inputs)
            call.check_gradients(gradients(call, results, inputs))
        assert results[0].dtype == torch.float32
        call.check(get(results))


# torch.func


@on_each_device
@pytest.mark.parametrize("name", GRADIENTS)
def test_func_grad_and_vjp(device, name):
    call = Call(name)
    inputs, (g,) = put(call.arrays, device), put([call.grad_output()], device)
    call.check_gradients(get(torch.func.grad(lambda arrays: (call(*arrays)[0] * g).sum())(inputs)))
    call.check_gradients(get(torch.func.vjp(lambda *arrays: call(*arrays)[0], *inputs)[1](g)))


@on_each_device
@pytest.mark.parametrize("call", batching_cases(), ids=lambda call: call.name)
def test_vmap(device, call):
    for mapped in call.mappings():
        arrays, items = call.batch(mapped)
        function = torch.vmap(call, tuple(-1 if flag else None for flag in mapped))
        inputs = put(arrays, device)
        results = function(*inputs)
        for index, item in enumerate(items):
            call.check(get(result[index] for result in results), item)
        assert [r.dtype for r in results] == [r.dtype for r in call(*put(call.arrays, device))]


@pytest.mark.parametrize("name", [name for name in EXAMPLES if "grad_weight" not in name])
def test_vmap_over_activations_takes_one_call(launched, name):
    call = Call(name)
    mapped = [key not in ("data", "weight", "bias", "scale", "shift") for key in call.keys]
    torch.vmap(call, tuple(-1 if flag else None for flag in mapped))(*put(call.batch(mapped)[0], "cpu"))
    assert len(launched) == (1 if name == "l1_knn" else len(call.exact()))


@on_each_device
def test_vmap_with_gradients(device):
    call = Call("adder_conv2d", eta=0.2)
    x, weight, bias = inputs = put(call.arrays, device, True)
    call.check_gradients(gradients(call, torch.vmap(call, (0, None, None))(*inputs), inputs))

    per_example = torch.vmap(torch.func.grad(lambda weight, x: call(x, weight, bias)[0].sum()), (None, 0))
    for item, found in zip(call.arrays[0], get(per_example(weight, x)), strict=True):
        assert_close(found, oracles.adder_conv2d_grad_weight(1, item, call.arrays[1], padding=1, eta=0.2))
