"""The registered ops, under `torch.compile`, `torch.export` and tracing."""

import io
import shutil
from pathlib import Path

import pytest

import cupyops
from tests import oracles
from tests.bridges.calls import GRADIENTS, Call
from tests.bridges.tensors import get, gradients, on_cuda, on_each_device, put, torch
from tests.oracles import EXAMPLES, assert_close, normal
from tests.processes import run_python


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def traced(function, **options):
    """Everything that `torch.compile` does, short of generating code."""
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


class Together(torch.nn.Module):
    """Many calls in one graph."""

    def __init__(self, names, seed=0):
        super().__init__()
        self.calls = [Call(name, seed=seed) for name in names]

    def forward(self, inputs):
        return [call(*arrays) for call, arrays in zip(self.calls, inputs, strict=True)]

    def inputs(self, device, requires_grad=False):
        return [put(call.arrays, device, requires_grad) for call in self.calls]

    def check(self, function, device, backward):
        inputs = self.inputs(device, backward)
        results = function(inputs)
        for call, own in zip(self.calls, results, strict=True):
            call.check(get(own))
        if backward:
            torch.autograd.backward(
                [y for y, *_ in results], put([c.grad_output() for c in self.calls], device)
            )
            for call, arrays in zip(self.calls, inputs, strict=True):
                call.check_gradients(get(x.grad for x in arrays))


@on_each_device
@pytest.mark.parametrize(
    "name", [name for name in EXAMPLES if not name.startswith(("smooth", "adder_conv1d"))]
)
def test_opcheck(device, name):
    class Capture(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if getattr(function, "namespace", None) == "cupyops":
                seen.append((function, args))
            return function(*args, **kwargs or {})

    call, seen = Call(name), []
    arrays = [oracles.channels_last(array) if array.ndim > 2 else array for array in call.arrays]
    inputs = put(arrays, device, name in GRADIENTS or not name.startswith(("adder", "l1_cdist")))
    with Capture():
        call(*inputs)
    torch.library.opcheck(*seen[-1])


@on_each_device
def test_a_first_call_compiles_to_one_graph(device):
    code = f"""if True:
        import torch, cupyops
        function = torch.compile(lambda x: cupyops.huber_loss(x, 0.0), fullgraph=True, backend="aot_eager")
        x = torch.full((2,), 3.0, device="{device}", requires_grad=True)
        function(x).backward()
        print(x.grad.tolist())
    """
    assert "[0.5, 0.5]" in run_python(code).splitlines()


def test_an_upgrade_does_not_run_the_graphs_in_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    package = shutil.copytree(Path(cupyops.__file__).parent, tmp_path / "cupyops")
    code = f"""if True:
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import torch._inductor.config, cupyops.torch
        torch.compiler.config.cache_key_tag = "the user's"
        torch._inductor.config.cpp.vec_isa_ok = False  # probing the CPU takes ten seconds
        x = torch.zeros(1, requires_grad=True)
        torch.compile(cupyops.logsigmoid, fullgraph=True)(x).backward()
        print("gradient", x.grad.item())
    """
    assert "gradient 0.5" in run_python(code)
    with (package / "_operator.py").open("a") as source:  # a release whose gradients are grad_output itself
        source.write("Operator.backward = lambda self, framework, wanted, grad_outputs, *_: grad_outputs\n")
    assert "gradient 1.0" in run_python(code)


@on_each_device
def test_every_function_compiles(device):
    model = Together(EXAMPLES)
    model.check(traced(model), device, backward=False)


@on_each_device
def test_inductor(device):
    model = Together(GRADIENTS)
    model.check(torch.compile(model, fullgraph=True), device, backward=True)


@on_cuda
def test_inductor_keeps_the_strides_that_it_traced(device):
    x = normal((2, 5, 7, 33))
    y = torch.compile(lambda x: cupyops.lrn((2 * x).permute(0, 3, 1, 2)) * 2, fullgraph=True)(
        *put([x], device)
    )
    assert_close(*get([y]), 2 * oracles.lrn(2 * x.transpose(0, 3, 1, 2)).value)


@on_cuda
def test_reduce_overhead(device):
    from torch._dynamo.utils import counters

    skips = counters["inductor"]["cudagraph_skips"]
    compiled = torch.compile(Together(GRADIENTS), fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # warm up, record, replay
        torch.compiler.cudagraph_mark_step_begin()
        Together(GRADIENTS, seed).check(compiled, device, backward=True)
    assert counters["inductor"]["cudagraph_skips"] == skips


def network(x, weight):
    y = cupyops.lrn(cupyops.adder_conv2d(x, weight, stride=2, padding=1, eta=0.2), 3)
    y = cupyops.l1_cdist(y.flatten(2), y.flatten(2).detach() / 2)
    return cupyops.huber_loss(cupyops.logsigmoid(y), 0.5)


@on_each_device
def test_dynamic_shapes_compile_once(device):
    compiled = traced(network, dynamic=True)
    for index, shape in enumerate([(5, 4, 9, 11), (6, 4, 13, 8)]):
        inputs = put([normal(shape), normal((7, 4, 3, 3))], device, True)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = torch.autograd.grad(compiled(*inputs), inputs)
        torch.testing.assert_close(found, torch.autograd.grad(network(*inputs), inputs))


@on_each_device
def test_scalars_may_change_between_calls(device):
    compiled, gradient, x = traced(cupyops.huber_loss), traced(cupyops.logsigmoid_grad), normal(5)
    for value in (0.5, 1.5, 2.5):
        assert_close(*get([gradient(value, *put([x], device))]), oracles.logsigmoid_grad(value, x))
        assert_close(
            *get([compiled(*put([x], device), value, delta=value)]), oracles.huber_loss(x, value, delta=value)
        )


@on_each_device
def test_out(device):
    values = normal((4, 9))
    (x,) = put([values], device)
    assert traced(cupyops.lrn, dynamic=True)(x, alpha=2.0, out=x) is x
    assert_close(*get([x]), oracles.lrn(values, alpha=2.0))
    with pytest.raises(ValueError, match="out must have"):
        torch.compile(cupyops.lrn, backend="aot_eager")(x, out=x[:2])


@on_each_device
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("route", ["function", "op"])
def test_planning_is_never_traced_where_the_compiler_gives_up(device, route, requires_grad, monkeypatch):
    from cupyops._bridges.torch import call, eager

    traced_calls, describe = [], eager.dtype_name
    monkeypatch.setattr(
        eager,
        "dtype_name",
        lambda t: traced_calls.append(torch.compiler.is_dynamo_compiling()) or describe(t),
    )
    eager._prepare.cache_clear()
    values = normal((3, 5))
    (x,) = put([values], device, requires_grad)
    for function in (cupyops.logsigmoid, cupyops._bridges.call, call):  # as after too many recompilations
        monkeypatch.setattr(function, "__code__", function.__code__.replace())
        torch._dynamo.eval_frame.skip_code(function.__code__)
    uncompiled = torch.compiler.disable(
        cupyops.logsigmoid if route == "function" else lambda x: torch.ops.cupyops.logsigmoid(x, None),
        recursive=False,
    )
    y = torch.compile(lambda x: uncompiled(x + 0), backend="eager")(x)
    assert_close(*get([y]), oracles.logsigmoid(values))
    assert traced_calls and not any(traced_calls)


@on_each_device
def test_transforms_compile(device):
    x = normal((3, 5))
    per_row = traced(torch.vmap(torch.func.grad(lambda row: cupyops.logsigmoid(row).sum())))
    assert_close(*get([per_row(*put([x], device))]), oracles.logsigmoid_grad(1, x))
    forward = traced(lambda x: torch.func.jvp(cupyops.logsigmoid, (x,), (2 * x,))[1])
    assert_close(*get([forward(*put([x], device))]), oracles.logsigmoid_grad(2 * x, x))


@on_each_device
def test_compiled_forward_mode_loses_no_tangent(device):
    (x,), dual = put([normal(4)], device), torch.autograd.forward_ad
    hessian = torch.func.hessian(lambda x: cupyops.logsigmoid(x).sum() + x.square().sum())
    torch.testing.assert_close(traced(hessian)(x), torch.diag(2 - x.sigmoid() * (-x).sigmoid()))

    def slope(x):
        with dual.dual_level():
            moving = dual.make_dual(x, torch.ones_like(x))
            return dual.unpack_dual(cupyops.logsigmoid(moving) + moving).tangent

    for backend in ("eager", "aot_eager"):
        torch.testing.assert_close(torch.compile(slope, backend=backend)(x), 1 + (-x).sigmoid())


@on_each_device
def test_mistakes_still_raise(device):
    call = Call("adder_conv2d", eta=0.2)
    inputs = put(call.arrays, device, True)
    compiled = traced(lambda x, weight, bias: call(x, 2 * weight, bias))
    compiled(*inputs)
    with pytest.raises(RuntimeError, match="GradScaler"), torch.autocast(device, torch.float16):
        compiled(*inputs)
    with pytest.raises(RuntimeError, match="forward-mode"):
        traced(lambda x: torch.func.jvp(cupyops.l1_cdist, (x, x), (x, x)))(inputs[0].detach())


@on_each_device
@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    model, file = Together(GRADIENTS), io.BytesIO()
    torch.export.save(torch.export.export(model, (model.inputs(device),), strict=strict), file)
    loaded = torch.export.load(file).module()
    Together(GRADIENTS, seed=1).check(loaded, device, backward=True)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(loaded, (model.inputs(device),), (model.inputs(device),))


@on_each_device
def test_export_with_any_batch_size(device):
    class Network(torch.nn.Module):
        def forward(self, x, weight):
            return network(x, weight)

    x, weight = put([normal((5, 4, 9, 11)), normal((7, 4, 3, 3))], device)
    program = torch.export.export(
        Network(), (x, weight), dynamic_shapes=({0: torch.export.Dim("batch")}, None)
    )
    for batch in (1, 3):
        torch.testing.assert_close(program.module()(x[:batch], weight), network(x[:batch], weight))


@on_each_device
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="newer PyTorch has no tracer")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_trace(device):
    call = Call("adder_conv2d", seed=1)
    function = torch.jit.trace(lambda *arrays: call(*arrays), put(Call(call.name).arrays, device, True))
    inputs = put(call.arrays, device, True)
    call.check_gradients(gradients(call, function(*inputs), inputs))
