"""`eta` as a rule for the optimizer's step, and `scale_adder_gradients`."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import cupyops
from tests.bridges.tensors import on_cuda, on_each_device, torch
from tests.bridges.training import NETWORK_WEIGHTS, check_step, layers, network, nn, values, with_rms

prune = pytest.importorskip("torch.nn.utils.prune")
SGD = torch.optim.SGD


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def images(device="cpu"):
    return torch.randn(2, 3, 6, 6, device=device)


def accumulate(model, device="cpu", batches=3):
    for _ in range(batches):
        model(images(device)).mean().backward()


def scaled_step(model, device, weights, *, call=None, dtype=torch.float16, scale=1024.0, fused=False):
    optimizer, scaler = SGD(model.parameters(), 1, fused=fused), torch.amp.GradScaler(device, scale)
    with torch.autocast(device, dtype, enabled=dtype is not None):
        loss = (call or model)(images(device)).mean()
    scaler.scale(loss).backward()
    check_step(model, weights, lambda: scaler.step(optimizer), scale)


def traced(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


class Functional(nn.Module):
    """A parameter that goes to the function, by way of `change`."""

    def __init__(self, change=lambda weight: weight, eta=0.3):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 3, 3, 3)), nn.Parameter(torch.randn(4))
        self.change, self.eta = change, eta

    def forward(self, x):
        return cupyops.adder_conv2d(x, self.change(self.weight), self.bias, eta=self.eta)


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Parameter(torch.randn(4, 1)), nn.Parameter(torch.randn(1, 27))

    def forward(self, weight):
        return weight + (self.left @ self.right).view_as(weight)


def low_rank(layer):
    nn.utils.parametrize.register_parametrization(layer, "adder", LowRank())


# Ways to compute the first layer's weight, and the parameters behind it.
COMPUTED = [
    pytest.param(lambda layer: prune.l1_unstructured(layer, "adder", 0.5), "0.adder_orig", id="prune"),
    pytest.param(lambda layer: nn.utils.spectral_norm(layer, "adder"), "0.adder_orig", id="spectral_norm"),
    pytest.param(
        lambda layer: nn.utils.weight_norm(layer, "adder"),
        "0.adder_g 0.adder_v",
        id="weight_norm",
        marks=pytest.mark.filterwarnings("ignore:.*weight_norm"),
    ),
    pytest.param(
        low_rank,
        " ".join(f"0.parametrizations.adder.{name}" for name in ("original", "0.left", "0.right")),
        id="parametrize",
    ),
]


@on_each_device
def test_a_plain_loop_takes_the_steps_of_its_backward_passes(device):
    model = network().to(device)
    optimizer = SGD(model.parameters(), 1)
    for _ in range(3):
        optimizer.zero_grad()
        accumulate(model, device, 1)
        check_step(model, {}, optimizer.step)


@on_each_device
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_grad_scaler(device, dtype, fused):
    scaled_step(network().to(device), device, NETWORK_WEIGHTS, dtype=dtype, fused=fused)


@on_each_device
@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scale_that_never_stopped_growing(device, fused):
    """eta times the scale overflows, and the squares of eta over it vanish."""
    layer = layers.AdderConv2d(3, 4, 3, eta=4.0, device=device)
    options = {"dtype": None, "scale": 2.0**126, "fused": fused}
    scaled_step(layer, device, {"adder": 4}, call=lambda x: layer(x) / 1e9, **options)


@on_each_device
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_stays_skipped(device, fused, unscale_first):
    layer = layers.AdderConv2d(3, 4, 3, device=device)
    optimizer, scaler = SGD(layer.parameters(), 1, fused=fused), torch.amp.GradScaler(device, 8.0)
    for factor in (np.inf, 1):
        before = layer.adder.detach().clone()
        optimizer.zero_grad()
        scaler.scale(layer(images(device)).mean() * factor).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        moved = (layer.adder - before).square().mean().sqrt().item()
        assert (moved, scaler.get_scale()) == (pytest.approx(0.2, 1e-5) if factor == 1 else 0, 4)


def test_a_fused_optimizer_keeps_a_scale_that_was_set_by_hand():
    model = network()
    optimizer = SGD(model.parameters(), 1, fused=True)
    optimizer.grad_scale = torch.tensor(4.0)
    for _ in range(2):
        accumulate(model)
        check_step(model, NETWORK_WEIGHTS, optimizer.step, 4)


@on_each_device
def test_accumulation_and_clipping_with_an_eta_for_each_layer(device):
    model = network().to(device)
    model[0].to(memory_format=torch.channels_last)
    model[3].eta, model[5].eta = 0.5, None
    accumulate(model, device, 8)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    check_step(model, {"0.adder": 0.2, "3.adder": 0.5})


@on_each_device
def test_shared_layers_and_weights(device):
    first, second = (layers.AdderConv2d(3, 3, 3, padding=1, device=device) for _ in range(2))
    second.adder = first.adder
    model = nn.Sequential(first, first, second, first)
    accumulate(model, device, 1)
    check_step(model, {"0.adder": 0.2})


@pytest.mark.parametrize("by_name", [False, True])
def test_a_closure_adds_to_the_gradients_before_the_rule(by_name):
    model, x = network(), images()
    twin, optimizer = copy.deepcopy(model), SGD(model.parameters(), 1)
    for each in (model, twin):
        for _ in range(3):
            each(2 * x).mean().backward()

    def closure():
        model(x).mean().backward()
        return "the loss"

    assert (optimizer.step(closure=closure) if by_name else optimizer.step(closure)) == "the loss"
    twin(x).mean().backward()
    check_step(twin, NETWORK_WEIGHTS)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_lbfgs_follows_the_rule_at_each_evaluation():
    def train(repeats):
        torch.manual_seed(0)
        model, x, calls = Functional().double(), images().double(), []
        optimizer = torch.optim.LBFGS([model.weight], max_iter=4)

        def closure():
            calls.append(optimizer.zero_grad())
            losses = [model(x).square().mean() for _ in range(repeats(len(calls)))]
            torch.autograd.backward(losses)
            return losses[0].detach()

        optimizer.step(closure)
        assert len(calls) > 2
        return model.weight

    torch.testing.assert_close(train(lambda call: call + 2), train(lambda call: 1))


def test_another_kind_of_argument_is_not_taken_for_a_closure():
    class Custom(SGD):
        def step(self, model):
            for parameter in model.parameters():
                parameter.data -= parameter.grad

    model = network()
    accumulate(model)
    check_step(model, NETWORK_WEIGHTS, lambda: Custom(model.parameters()).step(model))


@on_each_device
@pytest.mark.parametrize(("compute", "names"), COMPUTED)
def test_the_parameters_behind_a_weight(device, compute, names):
    model = network()
    compute(model[0])
    scaled_step(model.to(device), device, {names: 0.2, "3.adder": 0.2, "5.adder": 0.2})


@pytest.mark.parametrize(("compute", "names"), [COMPUTED[0].values, COMPUTED[-1].values])
def test_computed_weights_compile_under_float16(compute, names):
    model = network()[:1]
    compute(model[0])
    scaled_step(model, "cpu", {names: 0.2}, call=torch.compile(model, backend="aot_eager", fullgraph=True))


def test_a_copy_of_a_parametrized_layer():
    model = network()[:1]
    low_rank(model[0])
    model[0].parametrizations.adder.original.requires_grad_(False)
    names = "0.parametrizations.adder.0.left 0.parametrizations.adder.0.right"
    scaled_step(copy.deepcopy(model), "cpu", {names: 0.2})


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.to(torch.float64),
        lambda model: model.to("meta").to_empty(device="cpu"),
    ],
    ids=["deepcopy", "pickle", "to", "to_empty"],
)
def test_copies_are_covered_with_no_forward_pass(duplicate):
    model = duplicate(network())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(nn.init.normal_(parameter))
    check_step(model, NETWORK_WEIGHTS)


@on_each_device
@pytest.mark.parametrize("compiler", [traced, torch.compile], ids=["aot_eager", "inductor"])
def test_compiled_models(device, compiler):
    model = nn.Sequential(Functional(), layers.AdderConv2d(4, 2, 3), layers.AdderLinear(2, 3)).to(device)
    for _ in range(2):
        model.zero_grad()
        scaled_step(model, device, {"0.weight": 0.3, "1.adder": 0.2, "2.adder": 0.2}, call=compiler(model))


def test_a_compiled_step():
    model = network()
    optimizer = SGD(model.parameters(), 1)
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    for _ in range(2):
        accumulate(model)
        check_step(model, NETWORK_WEIGHTS, step)


@on_each_device
@pytest.mark.parametrize("change", [lambda w: w, lambda w: w.mT, lambda w: w.flatten().view_as(w)])
def test_a_parameter_passed_to_a_function(device, change):
    scaled_step(Functional(change).to(device), device, {"weight": 0.3})


def test_a_function_whose_saved_tensors_are_copies():
    model = Functional()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        accumulate(model)
    check_step(model, {"weight": 0.3})


@on_each_device
@pytest.mark.parametrize("change", [lambda w: 2 * w, lambda w: w[:, :, 1:]], ids=["computed", "a part"])
def test_float16_is_refused_for_a_weight_out_of_reach(device, change):
    model, x = Functional(change).to(device), images(device)
    with torch.autocast(device, torch.float16):
        with pytest.raises(ValueError, match="GradScaler"):
            model(x)
        with torch.no_grad():
            model(x)
        Functional(change, eta=None).to(device)(x)
    with torch.autocast(device, torch.bfloat16):
        accumulate(model, device)
    check_step(model, {})


def test_no_other_parameter_is_touched():
    model, elsewhere = Functional(), network()
    accumulate(elsewhere)
    untouched = values(p.grad for p in elsewhere.parameters())

    accumulate(model)
    model.eta = None
    accumulate(model)
    check_step(model, {})

    model.eta = 0.3
    accumulate(model)
    check_step(model, {"weight": 0.3})

    model.zero_grad()
    with torch.no_grad():
        model(images())
    nn.functional.conv2d(images(), model.weight).mean().backward()
    check_step(model, {})
    np.testing.assert_equal(values(p.grad for p in elsewhere.parameters()), untouched)


def test_a_neighbour_in_one_buffer_is_not_touched():
    model = Functional()
    model.weight.data, model.other = (nn.Parameter(half) for half in torch.randn(2, 4, 3, 3, 3))
    model.other.grad = torch.randn(4, 3, 3, 3)
    accumulate(model)
    check_step(model, {"weight": 0.3})


def test_nothing_is_kept_alive():
    def train():
        model = nn.Sequential(Functional(), layers.AdderConv2d(4, 2, 3))
        scaled_step(model, "cpu", {"0.weight": 0.3, "1.adder": 0.2}, fused=True)
        tensors = [tensor for p in model.parameters() for tensor in (p, p.grad)]
        return [*map(weakref.ref, (*model, *tensors, *(tensor.untyped_storage() for tensor in tensors)))]

    train()  # a first optimizer imports the compiler, which keeps the frames that were running
    references = train()
    gc.collect()
    assert not [reference for reference in references if reference() is not None]


@on_each_device
@pytest.mark.parametrize("by_hand", [False, True], ids=["step", "scale_adder_gradients"])
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        *((size, torch.float32) for size in (1e-36, 1e-25, 1e30, 1e38)),
        *((size, torch.float16) for size in (1e-6, 2e4)),
        *((size, torch.bfloat16) for size in (1e-30, 3.0, 1e30)),
        (1e100, torch.float64),
    ],
    ids=str,
)
def test_gradients_of_any_size(device, size, dtype, by_hand):
    model = nn.ModuleList(layers.AdderLinear(7, 5, eta=0.5, device=device, dtype=dtype) for _ in range(2))
    model[0].adder.grad = (torch.rand(5, 7, dtype=torch.float64) * size).to(device, dtype)
    model[1].adder.grad = torch.zeros_like(model[1].adder)
    (before,) = values([model[0].adder.grad])
    if by_hand:
        layers.scale_adder_gradients(model, 0.5)
        exact = 0.5 * np.sqrt(35) * before / max(np.linalg.norm(before), 1e-12)
    else:
        SGD(model.parameters(), 0).step()
        (exact,) = with_rms([before], 0.5)
    found, zeros = values(layer.adder.grad for layer in model)
    np.testing.assert_allclose(found, exact, max(torch.finfo(dtype).eps / 2, 1e-6), equal_nan=False)
    assert not zeros.any()


@on_each_device
def test_nan_is_not_lost_and_an_eta_of_zero_gives_zeros(device):
    model = nn.ModuleList(layers.AdderLinear(2, 1, eta=eta, device=device) for eta in (1, 1, 1, 0, 0))
    for layer, value in zip(model, (np.nan, np.inf, 3, 3, 0), strict=True):
        layer.adder.grad = torch.tensor([[value, 0.0]], device=device)
    SGD(model.parameters()).step()
    found = [grad[0, 0] for grad in values(layer.adder.grad for layer in model)]
    np.testing.assert_allclose(found, [np.nan, np.nan, np.sqrt(2), 0, 0], 1e-6)


def many_layers(count, device):
    model = nn.ModuleList(layers.AdderConv2d(4, 4 + i, 1 + i % 3, device=device) for i in range(count))
    for parameter in model.to(memory_format=torch.channels_last).parameters():
        parameter.grad = torch.randn_like(parameter)
    return model


class Idle(torch.optim.Optimizer):
    """All that its step does is the rule."""

    def step(self):
        pass


def test_the_operations_do_not_grow_with_the_layers_and_read_no_value():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "aten" and not function.is_view:
                self.seen.append(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    def operations(count):
        model, watch = many_layers(count, "cpu"), Watch()
        optimizer, watch.seen = Idle(model.parameters(), {}), []
        with watch:
            optimizer.step()
        return watch.seen

    assert operations(2) == operations(20)
    assert 0 < len(operations(20)) < 10 and "_local_scalar_dense" not in operations(20)


@on_cuda
def test_a_few_launches_and_no_synchronisation(device, request):
    model = many_layers(20, device)
    optimizer = Idle(model.parameters(), {})
    optimizer.step()
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        optimizer.step()
        torch.cuda.synchronize()
    launches = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert 0 < len([name for name in launches if "Idle.step" not in name]) <= 12, launches


@on_cuda
@pytest.mark.parametrize("step_inside", [False, True])
def test_cuda_graphs(device, step_inside):
    model = nn.Sequential(Functional(), layers.AdderConv2d(4, 2, 3)).to(device)
    optimizer, x = SGD(model.parameters(), 1), images(device)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def backward(model):
        for factor in (1, 2, 3):
            model(factor * x).mean().backward()

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        backward(model)
        optimizer.step()
    torch.cuda.current_stream().wait_stream(stream)
    optimizer.zero_grad()
    twin = copy.deepcopy(model)
    with torch.cuda.graph(graph, stream=stream):
        backward(model)
        if step_inside:
            optimizer.step()
    for _ in range(2):
        x.normal_()
        graph.replay()
        if not step_inside:
            optimizer.step()
        twin.zero_grad()
        backward(twin)
        check_step(twin, {"0.weight": 0.3, "1.adder": 0.2})
        torch.testing.assert_close(model.state_dict(), twin.state_dict())


# scale_adder_gradients


@on_each_device
def test_eta_none_leaves_scaling_and_clipping_to_the_user(device):
    plain, scaled = network().to(device), network(eta=None).to(device)
    scaled.load_state_dict(plain.state_dict())
    x = images(device)
    plain(x).mean().backward()

    layers.scale_adder_gradients(scaled)  # there are no gradients yet
    optimizer, scaler = SGD(scaled.parameters(), 1), torch.amp.GradScaler(device)
    with torch.autocast(device, torch.float16):
        loss = scaled(x).mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    layers.scale_adder_gradients(scaled)
    expected = [p.grad for p in plain.parameters()]
    # On a GPU, autocast allows cheaper arithmetic.
    tolerance = {"rtol": 0.1, "atol": 0.05} if device == "cuda" else {}
    torch.testing.assert_close([p.grad for p in scaled.parameters()], expected, **tolerance)
    nn.utils.clip_grad_norm_(scaled.parameters(), 0.1)
    check_step(scaled, {}, lambda: scaler.step(optimizer))


@pytest.mark.parametrize(("compute", "names"), COMPUTED)
def test_scale_adder_gradients_finds_the_same_parameters(compute, names):
    model = nn.Sequential(layers.AdderConv2d(3, 4, 3, bias=True, eta=None), nn.Conv2d(4, 3, 1))
    model.append(Functional(eta=None))
    compute(model[0])
    accumulate(model, batches=1)

    def step():
        layers.scale_adder_gradients(model, 0.4)
        SGD(model.parameters(), 1).step()

    check_step(model, {names: 0.4, "2.weight": 0.4}, step)


def test_scale_adder_gradients_raises_for_a_weight_out_of_reach():
    model = network(eta=None)
    source = model[3].adder
    del model[3].adder
    model[3].adder = 2 * source
    accumulate(model, batches=1)
    before = model[0].adder.grad.clone()
    with pytest.raises(ValueError, match=r"module\.3\.adder"):
        layers.scale_adder_gradients(model)
    assert torch.equal(model[0].adder.grad, before)
