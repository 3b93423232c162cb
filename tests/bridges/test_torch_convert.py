"""`padding_mode`, `convert` and `calibrate`."""

import copy
import io

import numpy as np
import pytest

from tests import oracles
from tests.bridges.tensors import get, on_each_device, put, torch
from tests.oracles import assert_close, normal

layers = pytest.importorskip("cupyops.torch")
prune = pytest.importorskip("torch.nn.utils.prune")
nn = torch.nn
NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@on_each_device
@pytest.mark.parametrize("mode", NUMPY_MODES)
@pytest.mark.parametrize(
    ("shape", "kernel", "options", "margins"),
    [
        ((2, 4, 7, 6), (3, 2), {"padding": (2, 1), "stride": 2}, [(2, 2), (1, 1)]),
        ((4, 7, 6), (4, 2), {"padding": "same", "dilation": (1, 3)}, [(1, 2), (1, 2)]),
        ((2, 4, 7, 6), (3, 3), {"padding": "valid"}, [(0, 0), (0, 0)]),
        ((2, 4, 9), (4,), {"padding": "same", "groups": 2}, [(1, 2)]),
    ],
    ids=str,
)
def test_padding_modes(device, mode, shape, kernel, options, margins):
    cls = getattr(layers, f"AdderConv{len(kernel)}d")
    layer, x = cls(4, 6, kernel, padding_mode=mode, device=device, **options), normal(shape)
    (tensor,), (weight,) = put([x], device, True), get([layer.adder])
    y = layer(tensor)
    y.sum().backward()

    widths, geometry = [(0, 0)] * (x.ndim - len(kernel)) + margins, options | {"padding": 0}
    sources = np.pad(np.arange(x.size).reshape(shape), widths, NUMPY_MODES[mode])
    padded, name = x.ravel()[sources], f"adder_conv{len(kernel)}d"
    assert_close(*get([y]), getattr(oracles, name)(padded, weight, **geometry))
    by_padded = getattr(oracles, f"{name}_grad_input")(1, padded, weight, **geometry).value
    expected = np.bincount(sources.ravel(), by_padded.ravel()).reshape(shape)
    np.testing.assert_allclose(*get([tensor.grad]), expected, atol=1e-4, equal_nan=False)
    assert mode in repr(layer)


def test_an_unknown_padding_mode_is_refused():
    with pytest.raises(ValueError, match="padding_mode"):
        layers.AdderConv2d(1, 1, 1, padding_mode="edge")


# convert


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(
    "options", [{"stride": 2, "padding": 1, "bias": False}, {"padding": "same"}], ids=str
)
def test_convert_keeps_the_geometry(rank, options):
    options |= {"dilation": 2, "groups": 2, "padding_mode": "circular", "dtype": torch.float64}
    conv, x = getattr(nn, f"Conv{rank}d")(4, 6, 3, **options).eval(), torch.randn(2, 4, *[7] * rank).double()
    adder = layers.convert(conv, bits=16, eta=0.1)
    assert type(adder) is getattr(layers, f"AdderConv{rank}d")
    assert adder(x).shape == conv(x).shape and (adder.bias is None) == (conv.bias is None)
    assert (adder.bits, adder.eta, adder.training, adder.padding_mode) == (16, 0.1, False, "circular")
    assert adder.adder.dtype == torch.float64 and 0.5 < adder.adder.std() < 1.5


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("channels", "kernel"), [(4, 3), (1, 3), (4, 1)])
def test_convert_keeps_the_device_and_memory_format(form, channels, kernel):
    conv = nn.Conv2d(channels, 6, kernel, device="meta").to(memory_format=form)
    weight = layers.convert(conv).adder
    assert weight.is_meta and weight.stride() == conv.weight.stride()


def test_convert_keeps_sharing_and_skips_whole_modules():
    shared, kept, one, other = (nn.Conv2d(2, 2, 1) for _ in range(4))
    other.weight = one.weight
    others = nn.ConvTranspose2d(2, 2, 1), nn.Conv3d(2, 2, 1), nn.Linear(2, 2)
    model = nn.ModuleDict(
        {
            "a": nn.Sequential(kept),
            "ab": nn.Sequential(shared, shared, kept, one, other, *others),
            "c": shared,
        }
    )
    assert layers.convert(model, skip=iter(["a"])) is model
    assert model.ab[0] is model.ab[1] is model.c and type(model.c) is layers.AdderConv2d
    assert model.a[0] is model.ab[2] is kept and tuple(model.ab[5:]) == others
    assert model.ab[3].adder is model.ab[4].adder and model.ab[3].b is not model.ab[4].b


def test_convert_takes_wrapped_pruned_and_parametrized_convolutions():
    class Named(nn.Conv2d):
        pass

    pruned = prune.l1_unstructured(nn.Conv2d(2, 2, 1, bias=False), "weight", 0.5)
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 1))
    model = nn.Sequential(nn.Conv2d(2, 2, 1), pruned, normed, Named(2, 2, 1)).double()
    layers.convert(nn.ModuleDict({"module": model}), skip="module.0")
    assert [type(module) for module in model] == [nn.Conv2d, *[layers.AdderConv2d] * 3]
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float64}


class PaddedConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, [0, 1, 0, 1]))


@pytest.mark.parametrize(
    ("last", "options", "error", "message"),
    [
        (nn.ReLU, {"skip": ["2"]}, ValueError, "'2'.*0, 1"),
        (nn.ReLU, {"skip": ["0.weight"]}, ValueError, "0.weight"),
        (nn.ReLU, {"skip": [nn.ReLU()]}, TypeError, "skip"),
        (nn.ReLU, {"bits": 9, "skip": [""]}, ValueError, "bits"),
        (nn.ReLU, {"eta": -1}, ValueError, "eta"),
        (lambda: PaddedConv(2, 2, 2), {}, ValueError, "'1'.*PaddedConv.*skip"),
        (lambda: nn.LazyConv2d(2, 1), {}, ValueError, "'1'.*one batch"),
    ],
)
def test_a_refused_conversion_changes_nothing(last, options, error, message):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), last())
    before = list(model)
    with pytest.raises(error, match=message):
        layers.convert(model, **options)
    assert list(model) == before


def test_convert_refuses_a_distributed_model():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(ValueError, match="convert first"):
            layers.convert(nn.parallel.DistributedDataParallel(nn.Conv2d(2, 2, 1)))
    finally:
        torch.distributed.destroy_process_group()


# calibrate


def network(**options):
    return nn.Sequential(
        layers.AdderConv2d(2, 4, 3, padding=1, **options),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        layers.AdderConv2d(4, 3, 1, **options),
    )


def warmed(device="cpu"):
    model, x = network().to(device), torch.randn(6, 2, 4, 4)
    torch.optim.swa_utils.update_bn([x], model, device)
    return model, x


def grids(model):
    return [(module.bits, module.x_range) for module in model.modules() if hasattr(module, "x_range")]


@on_each_device
def test_calibrate_finds_the_exact_models_ranges_and_changes_nothing_else(device):
    model, x = warmed(device)
    hidden = copy.deepcopy(model).eval()[:4](x.to(device)).detach()
    model[3].eval()
    state, flags = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, torch.arange(6)), 4)
    for bits, batches in ((2, [x * 9]), (5, loader), (8, iter([x[:0], x[:1], x[1:]])), (3, [(x,)])):
        assert layers.calibrate(model, batches, bits) is model
        if bits != 2:
            assert grids(model)[0] == (bits, (x.min().item(), x.max().item()))
            assert grids(model)[1] == (bits, (0, pytest.approx(hidden.max().item(), rel=1e-5)))
    assert [module.training for module in model.modules()] == flags
    assert all(torch.equal(model.state_dict()[key], value) for key, value in state.items())
    x = x.to(device)
    torch.testing.assert_close(model.eval()(x[:1]), model(torch.cat([x[:1], 50 * x]))[:1])


def test_calibrate_sees_what_the_adder_sees():
    class Doubling(layers.AdderLinear):
        def forward(self, x):
            return super().forward(2 * x)

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.unused = Doubling(3, 1), layers.AdderLinear(3, 1, bits=16)

        def forward(self, x):
            return self.layer(x=x) + self.layer.forward(-3 * x)

    model, x = Twice(), torch.tensor([[1.0, np.nan, 2.0], [np.inf, -np.inf, 0.5]], dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="unused"), torch.autocast("cpu"):
        layers.calibrate(model, [x])
    assert grids(model) == [(8, (-12, 4)), (16, None)]


def test_calibrate_reaches_into_a_compiled_model():
    model, x = warmed()
    expected = grids(layers.calibrate(copy.deepcopy(model), [x]))
    compiled = torch.compile(model.eval(), backend="eager")
    with torch.no_grad():
        compiled(x)
        layers.calibrate(compiled, [x])
        assert grids(model) == expected
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize(
    ("batches", "bits", "message"),
    [
        ([], 8, "empty"),
        ([torch.ones(0, 2, 4, 4)], 8, "empty"),
        ([torch.full((1, 2, 4, 4), np.nan)], 8, "finite"),
        ([torch.ones(1, 2, 4, 4), torch.ones(1, 5, 4, 4)], 8, "channels"),
        ([torch.ones(1, 2, 4, 4)], 16, "bits"),
    ],
)
def test_a_failed_calibration_changes_nothing(batches, bits, message):
    model = network(bits=4, x_range=(-1, 2))
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        layers.calibrate(model, batches, bits)
    assert [vars(module) for module in model.modules()] == before


def test_calibrate_needs_an_adder():
    with pytest.raises(ValueError, match="no adder"):
        layers.calibrate(nn.Conv2d(1, 1, 1), [torch.ones(1, 1, 1, 1)])


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_dict_carries_the_calibration(assign):
    model, x = warmed()
    published, file = set(model.state_dict()), io.BytesIO()
    assert set(network(bits=8).state_dict()) == published
    torch.save(layers.calibrate(model.eval(), [x], 6).state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh = network().eval()
    fresh.load_state_dict(state, strict=True, assign=assign)
    assert set(state) - published == {"0.bits", "0.x_range", "4.bits", "4.x_range"}
    assert grids(fresh) == grids(model) and torch.equal(fresh(x), model(x))
    assert torch.equal(torch.export.export(fresh, (x,)).module()(x), model(x))

    fresh.half().load_state_dict(network().state_dict(), strict=True)
    assert grids(fresh) == grids(model)
    averaged = network()
    averaged.load_state_dict({key: (value + value) / 2 for key, value in state.items()})
    assert grids(averaged) == grids(model)


@pytest.mark.parametrize(
    "grid",
    [
        {"bits": 8},
        {"x_range": [0, 1]},
        {"bits": 16, "x_range": [0, 1]},
        {"bits": 7.5, "x_range": [0, 1]},
        {"bits": 8, "x_range": [0, np.nan]},
        {"bits": 8, "x_range": [0, 1, 2]},
    ],
    ids=str,
)
def test_a_broken_calibration_does_not_load(grid):
    layer = layers.AdderLinear(2, 2)
    with pytest.raises(RuntimeError, match=r"bits|x_range"):
        layer.load_state_dict(layer.state_dict() | {key: torch.tensor(value) for key, value in grid.items()})
    assert grids(layer) == [(None, None)]
