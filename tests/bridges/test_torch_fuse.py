"""`fuse`: the model that it was given is the oracle, and the graph shows what became one call."""

import copy
import io

import pytest

from tests.bridges.tensors import on_each_device, torch

layers = pytest.importorskip("cupyops.torch")
prune = pytest.importorskip("torch.nn.utils.prune")
nn, F = torch.nn, torch.nn.functional
SHAPE = (3, 4, 5, 5)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def take_statistics(norm, inputs):
    """Training's unbiased variance would, on so few pixels, starve a deep network's later layers."""
    norm.running_var, norm.running_mean = torch.var_mean(
        inputs[0].transpose(0, 1).flatten(1), 1, correction=0
    )


def settled(model, x):
    """With BatchNorms that fit the adders, so that a ReLU passes about half of its input."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)]
    for module in norms:
        if module.affine:
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, std=0.3)
            module.weight.data[0] *= -1
    hooks = [norm.register_forward_pre_hook(take_statistics) for norm in norms]
    with torch.no_grad():
        model.eval()(x.clone())
    for hook in hooks:
        hook.remove()
    return model


def steps(fused):
    """The name of what each node calls."""

    def name(node):
        target = type(fused.get_submodule(node.target)) if node.op == "call_module" else node.target
        return getattr(target, "__name__", target).replace("FoldedAdder", "fused")

    return [name(node) for node in fused.graph.nodes if node.op.startswith("call")]


def check(model, x, tolerance=1e-4, fused=None):
    fused, inputs = layers.fuse(model) if fused is None else fused, (x.clone(), x.clone())
    actual, expected = fused(inputs[0]), model(inputs[1])
    torch.testing.assert_close((actual, inputs[0]), (expected, inputs[1]), atol=tolerance, rtol=tolerance)
    return fused


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.a, self.b = layers.AdderConv2d(4, 4, 3, padding=1, bias=True), layers.AdderConv2d(4, 4, 1)
        self.m, self.n = nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False)
        self.relu, self.relu6, self.idle = nn.ReLU(inplace=True), nn.ReLU6(inplace=True), nn.Dropout()
        self.offset = nn.Parameter(torch.randn(4, 1, 1))

    def forward(self, x):
        return self.body(self, x)


def as_torchvision(s, x):
    y = s.m(s.a(x))
    y += s.n(s.b(x))
    return s.relu(y)


def statements(s, x):
    y = s.m(s.a(x))
    y.add_(x)
    s.relu(y)
    return y


def read_before_the_relu(s, x):
    y = s.m(s.a(x))
    before = y * 2
    return before, s.relu(y), y


def alias_of_the_sum(s, x):
    alias = y = s.m(s.a(x))
    y += x
    return alias, y.relu()


def view_of_the_sum(s, x):
    y = s.m(s.a(x))
    view = y.flatten(1)
    y += x
    return view, y


def added_into_the_input(s, x):
    alias = x
    x += s.m(s.a(x))
    return alias, x.relu()


def input_changes_before_the_addition(s, x):
    y = s.m(s.a(x))
    return (y + s.relu(x[:, :1])).relu()


@torch.fx.wrap
def halve(x):
    x /= 2


def input_changes_out_of_sight(s, x):
    y = s.m(s.a(x))
    halve(x)
    return y + x


def residual_changes_before_the_relu(s, x):
    y = s.m(s.a(x)) + x
    x *= 3
    return y.relu()


def numbers_have_no_aliases(s, x):
    size = count = x.size(1)
    count += 1
    return (s.m(s.a(x)) + size).relu() * count


BODIES = {
    "alone": (lambda s, x: s.a(x=x), "fused"),
    "no norm": (lambda s, x: torch.relu(s.b(x) + x * 9), "mul fused"),
    "no relu": (lambda s, x: torch.add(x, s.idle(s.m(s.a(x)))), "fused"),
    "functional": (lambda s, x: F.relu(s.n(s.b(x)).add(x), True), "fused"),
    "relu6": (lambda s, x: s.relu6(s.m(s.a(x))), "fused ReLU6"),
    "relu first": (lambda s, x: s.m(s.a(x)).relu_() + x, "fused add"),
    "relu's input is read": (lambda s, x: (F.relu(y := s.m(s.a(x))), y), "fused relu"),
    "shared": (lambda s, x: s.n(s.a(s.m(s.a(x)).relu())), "fused fused"),
    "weight is read": (lambda s, x: s.m(s.a(x)) * s.a.adder.mean(), "fused mean mul"),
    "adder is read": (lambda s, x: (y := s.a(x), s.m(y)), "fused BatchNorm2d"),
    "norm is read": (lambda s, x: (y := s.m(s.a(x))).relu() + y, "fused relu add"),
    "doubled": (lambda s, x: (y := s.m(s.a(x))) + y, "fused add"),
    "alpha": (lambda s, x: torch.add(s.m(s.a(x)), x, alpha=2), "fused add"),
    "constant": (lambda s, x: (s.m(s.a(x)) + 1).relu(), "fused add relu"),
    "small residual": (lambda s, x: (s.m(s.a(x)) + s.offset).relu(), "fused"),
    "large residual": (lambda s, x: (s.m(s.a(x[:, :, :1])) + x).relu(), "getitem fused"),
    "wide residual": (lambda s, x: (s.m(s.a(x)) + x.double()).relu(), "double fused"),
    "torchvision": (as_torchvision, "fused fused"),
    "statements": (statements, "fused"),
    "read before": (read_before_the_relu, "fused mul ReLU"),
    "alias": (alias_of_the_sum, "fused relu"),
    "view": (view_of_the_sum, "fused flatten in_place"),
    "into the input": (added_into_the_input, "fused in_place relu"),
    "input changes": (input_changes_before_the_addition, "fused getitem ReLU add relu"),
    "out of sight": (input_changes_out_of_sight, "fused halve add"),
    "residual changes": (residual_changes_before_the_relu, "fused in_place"),
    "numbers": (numbers_have_no_aliases, "size in_place fused mul"),
}


@pytest.mark.parametrize(("body", "expected"), BODIES.values(), ids=BODIES)
def test_what_is_fused_and_what_is_kept(body, expected):
    x = torch.randn(SHAPE)
    assert steps(check(settled(Block(body), x), x)) == expected.split()


class Residual(nn.Sequential):
    def forward(self, x):
        return (super().forward(x) + x).relu()


@on_each_device
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("Conv2d", {"kernel_size": (2, 3), "padding": "same", "dilation": (1, 2), "groups": 2}, SHAPE),
        ("Conv2d", {"kernel_size": 3, "padding": (3, 1), "stride": (2, 1), "padding_mode": "reflect"}, SHAPE),
        ("Conv1d", {"kernel_size": 3, "padding": 4, "stride": 2, "dilation": 2}, (3, 4, 4)),
        ("Conv1d", {"kernel_size": 2, "padding": "same", "padding_mode": "circular"}, (3, 4, 7)),
        ("Conv1d", {"kernel_size": 2, "padding": "same"}, (4, 4)),  # unbatched: BatchNorm1d takes the length
        ("Linear", {}, (6, 4)),
        ("Linear", {}, (3, 4, 4)),  # BatchNorm1d takes the middle axis
    ],
    ids=str,
)
def test_every_kind_of_adder(device, bits, name, options, shape):
    adder, x = getattr(layers, f"Adder{name}")(4, 4, bias=True, **options), torch.randn(shape, device=device)
    norm = nn.BatchNorm2d(4, eps=0.1) if name == "Conv2d" else nn.BatchNorm1d(4)
    for model in (Residual(adder, norm), nn.Sequential(adder, norm), adder):
        settled(model.to(device), x)
        fused = check(layers.calibrate(model, [x]) if bits else model, x)
        assert steps(fused) == ["fused"]
        check(model, x[None][:0] if (name, x.ndim) == ("Conv1d", 2) else x[:0], fused=fused)


def stack():
    return nn.Sequential(layers.AdderConv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())


def test_a_batch_norm_without_statistics_stays():
    model, x = stack(), torch.randn(SHAPE)
    model[1] = nn.BatchNorm2d(4, track_running_stats=False)
    assert steps(check(model.eval(), x)) == ["fused", "BatchNorm2d", "ReLU"]


def test_subclasses_are_fused_unless_they_compute_something_else():
    def subclass(base, **methods):
        return type("Mine", (base,), methods)

    x = torch.randn(SHAPE)
    for index, expected in enumerate(["Mine BatchNorm2d ReLU", "fused Mine ReLU", "fused neg"]):
        model = settled(stack(), x)
        base = type(model[index])
        model[index].__class__ = subclass(base)
        assert steps(check(model, x)) == ["fused"]
        model[index].__class__ = subclass(base, forward=lambda self, x, base=base: -base.forward(self, x))
        assert steps(check(model, x)) == expected.split()


@pytest.mark.parametrize("name", ["", "0", "0.0", "0.1", "0.2"])
def test_hooks_still_run(name):
    x, seen = torch.randn(SHAPE), []
    model = settled(nn.Sequential(stack(), stack()), x)
    module = model.get_submodule(name)
    module.register_forward_pre_hook(lambda _, args, kwargs: ((args[0] + 0.25,), kwargs), with_kwargs=True)
    module.register_forward_hook(lambda _, args, y: seen.append(type(y)) or y * 1.01)
    assert steps(check(model, x))[-1] == "fused"
    assert seen == [torch.Tensor] * 2


@pytest.mark.parametrize(
    "reparametrize",
    [
        lambda layer: prune.l1_unstructured(layer, "adder", 0.5),
        lambda layer: nn.utils.parametrizations.weight_norm(layer, "adder"),
        lambda layer: nn.utils.spectral_norm(layer, "adder"),
    ],
    ids=["pruned", "parametrized", "spectral_norm"],
)
def test_computed_weights_are_those_of_the_last_step(reparametrize):
    model, x = stack(), torch.randn(SHAPE)
    reparametrize(model[0])
    settled(model, x)(x).sum().backward()
    torch.optim.SGD(model[0].parameters(), 0.5).step()
    assert steps(check(model, x)) == ["fused"]


@on_each_device
@pytest.mark.parametrize("normalized", [False, True])
def test_types_and_memory_format(device, normalized):
    x = torch.randn(SHAPE, device=device).bfloat16().to(memory_format=torch.channels_last)
    model = settled(stack().to(device), x)[: 3 if normalized else 1].eval()
    fused = check(model, x)
    assert fused(x).is_contiguous(memory_format=torch.channels_last)
    check(model, (x * 2).to(torch.int8))
    check(model, x, fused=copy.deepcopy(fused).half())
    with torch.autocast(device, torch.bfloat16):
        y = fused(x)
    assert y.dtype == (torch.bfloat16 if normalized else torch.float32)
    torch.testing.assert_close(y.float(), model(x), atol=0.03, rtol=0.005)
    check(model.double(), x.double(), 1e-12)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_wrappers_come_off(wrap):
    x = torch.randn(SHAPE)
    model = settled(stack(), x)
    fused = layers.fuse(wrap(copy.deepcopy(model)).eval()).cpu()
    assert steps(check(model, x, fused=fused)) == ["fused"]


def test_the_copy_stands_alone():
    x = torch.randn(SHAPE)
    model = settled(
        nn.Sequential(Block(residual_changes_before_the_relu), Block(as_torchvision), nn.Conv2d(4, 2, 1)), x
    )
    state, fused, file = copy.deepcopy(model.state_dict()), check(model, x), io.BytesIO()
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not fused(x.clone()).requires_grad and not any(module.training for module in fused.modules())
    memory = [{tensor.data_ptr() for tensor in each.state_dict().values()} for each in (model, fused)]
    assert not set.intersection(*memory)

    torch.save(fused, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (loaded, copy.deepcopy(fused), layers.fuse(fused)):
        assert steps(check(model, x, fused=other)) == steps(fused)


def test_a_fused_model_compiles_and_exports_with_any_batch():
    x = torch.randn(SHAPE)
    model = layers.calibrate(settled(Block(as_torchvision), x), [x])
    fused = layers.fuse(model)
    check(model, x, fused=torch.compile(fused, backend="aot_eager", fullgraph=True))
    program = torch.export.export(fused, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    check(model, x[:2], fused=program.module())


def test_an_optional_argument_is_never_ignored():
    class Masked(nn.Sequential):
        def forward(self, x, mask=None):
            return super().forward(x if mask is None else x * mask)

    x = torch.randn(SHAPE)
    fused = check(settled(Masked(*stack()), x), x)
    with pytest.raises(AssertionError, match="mask"):
        fused(x, x)


def test_errors_say_where():
    def branching(s, x):
        return x if x.sum() > 0 else -x

    model = nn.Sequential(stack(), nn.Sequential(Block(branching)))
    with pytest.raises(ValueError, match=r"the model.*training.*eval\(\)"):
        layers.fuse(model)
    model.eval()[0][1].train()
    with pytest.raises(ValueError, match=r"'0.1' \(BatchNorm2d\).*training"):
        layers.fuse(model)
    with pytest.raises(ValueError, match=r"'1.0' \(Block\) at .*test_torch_fuse.py:\d+, `return x if x.sum"):
        layers.fuse(model.eval())


def torchvision_model(name):
    models = pytest.importorskip("torchvision.models")
    if name == "vgg":
        return models.vgg.make_layers([8, "M", 8, 8, "M"], batch_norm=True)
    if name == "mobilenet":
        return models.mobilenet_v2(num_classes=4, width_mult=0.1)
    block = getattr(models.resnet, name)
    model = models.ResNet(block, [2, 1, 1, 1], num_classes=4)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Identity()  # for speed
    return model


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("BasicBlock", {"MaxPool2d", "AdaptiveAvgPool2d", "flatten"}),
        ("Bottleneck", {"MaxPool2d", "AdaptiveAvgPool2d", "flatten"}),
        ("vgg", {"MaxPool2d"}),
        ("mobilenet", {"ReLU6", "adaptive_avg_pool2d", "flatten", "Linear"}),
    ],
)
def test_torchvisions_models(name, left):
    x = torch.randn(4, 3, 40 if name == "mobilenet" else 12, 12, dtype=torch.float64)
    model = settled(layers.convert(torchvision_model(name)).double(), x)
    assert model(x).std(0).mean() > 0.01
    found = steps(check(model, x, 1e-6))
    assert set(found) == {"fused", *left}
    assert found.count("fused") == sum(isinstance(module, layers.AdderConv2d) for module in model.modules())
