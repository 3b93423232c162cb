"""The layers of `cupyops.torch`."""

import copy
import pickle
from itertools import product

import pytest

from tests import oracles
from tests.bridges.tensors import get, on_each_device, put, torch
from tests.bridges.training import network
from tests.oracles import assert_close, normal

layers = pytest.importorskip("cupyops.torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@on_each_device
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LocalResponseNorm", {"size": 4, "alpha": 2.0, "beta": 0.5, "k": 2.0}),
        ("LogSigmoid", {}),
        ("SmoothL1Loss", {"beta": 0.5, "reduction": "none"}),
        ("HuberLoss", {"delta": 0.5, "reduction": "sum"}),
    ],
)
def test_layers_replace_pytorchs(device, name, options):
    inputs = put([normal((2, 6, 5), seed=seed) for seed in range(1 + ("Loss" in name))], device)
    torch.testing.assert_close(
        getattr(layers, name)(**options)(*inputs), getattr(nn, name)(**options)(*inputs)
    )


@on_each_device
@pytest.mark.parametrize(
    ("layer", "shape"), [(layers.AdderConv1d, (2, 4, 9)), (layers.AdderConv2d, (2, 4, 9, 8))]
)
def test_adder_convolutions(device, layer, shape):
    geometry = {"stride": 2, "padding": 1, "dilation": 2, "groups": 2}
    layer, x = layer(4, 6, 3, bias=True, device=device, **geometry), normal(shape)
    weight, bias = get(layer.parameters())
    y = layer(*put([x], device))
    y.sum().backward()
    assert_close(*get([y]), oracles.adder_conv2d(x, weight, bias, **geometry))
    assert_close(
        *get([layer.adder.grad]), oracles.adder_conv2d_grad_weight(1, x, weight, eta=0.2, **geometry)
    )


@on_each_device
@pytest.mark.parametrize("leading", [(), (1,), (4,), (2, 3), (0,)], ids=str)
def test_adder_linear(device, leading):
    layer, x, g = layers.AdderLinear(7, 5, True, device=device), normal((*leading, 7)), normal((*leading, 5))
    (tensor,), (weight, bias) = put([x], device, True), get(layer.parameters())
    y = layer(tensor).mul_(1)
    assert y.shape == g.shape and y.is_contiguous()
    y.backward(*put([g], device))

    arrays, g = (x.reshape(-1, 7, 1), weight[..., None]), g.reshape(-1, 5, 1)
    y, by_x, by_weight = get([y, tensor.grad, layer.adder.grad])
    assert_close(y.reshape(g.shape), oracles.adder_conv1d(*arrays, bias))
    assert_close(by_x.reshape(-1, 7, 1), oracles.adder_conv1d_grad_input(g, *arrays))
    assert_close(by_weight[..., None], oracles.adder_conv1d_grad_weight(g, *arrays, eta=0.2))


def test_the_published_state_dict():
    shapes = {key: tuple(value.shape) for key, value in network().state_dict().items()}
    assert shapes == {"0.adder": (4, 3, 3, 3), "0.b": (4,), "3.adder": (2, 2, 3), "5.adder": (5, 9)}

    layer = layers.AdderConv2d(16, 256, 3, bias=True)
    assert abs(layer.adder.mean()) < 0.05 and abs(layer.adder.std() - 1) < 0.05
    assert 0 <= layer.b.min() < 0.1 and 0.9 < layer.b.max() < 1
    assert layer.weight is layer.adder and layer.bias is layer.b
    with pytest.raises((AttributeError, KeyError)):
        layer.weight = nn.Parameter(layer.adder.detach())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: layers.AdderConv2d(4, 4, 3, 1, 1, 1), "bias"),
        (lambda: layers.AdderConv2d(4, 6, 3, groups=3), "groups"),
        (lambda: layers.AdderConv1d(4, 4, (3, 3)), "kernel_size"),
        (lambda: layers.AdderConv2d(4, 4, 3, 2, "same"), "padding"),
        (lambda: layers.AdderLinear(4, 4, eta=-1), "eta"),
        (lambda: layers.AdderLinear(4, 4)(torch.ones(4, 2)), "x must"),
        (lambda: layers.LocalResponseNorm(0), "size"),
        (lambda: layers.SmoothL1Loss(reduction="average"), "reduction"),
        (lambda: layers.SmoothL1Loss("none"), "size_average"),
        (lambda: layers.HuberLoss(delta=0), "delta"),
        (lambda: layers.scale_adder_gradients(network().parameters()), "module"),
    ],
)
def test_bad_arguments(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


@on_each_device
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    ],
    ids=["deepcopy", "pickle", "compile"],
)
def test_copies_agree(device, duplicate):
    model, x = network().to(device), torch.randn(2, 3, 6, 6, device=device)
    expected = model(x)
    assert torch.equal(duplicate(model)(x), expected)


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("HuberLoss", ("none", 1.5)),
        ("LocalResponseNorm", (3, 2.0, 0.5, 2.0)),
        ("SmoothL1Loss", (None, None, "none", 0.5)),
        *(("SmoothL1Loss", (*old, "sum")) for old in product((None, False, True), repeat=2)),
    ],
    ids=str,
)
def test_pytorchs_positional_arguments(name, arguments):
    inputs = torch.randn(1 + ("Loss" in name), 2, 6, 5)
    torch.testing.assert_close(*(getattr(module, name)(*arguments)(*inputs) for module in (layers, nn)))


@on_each_device
@pytest.mark.parametrize(
    ("ours", "theirs", "sizes", "options", "shape"),
    [
        (layers.AdderConv2d, nn.Conv2d, (4, 6, 3, 2, 1), {}, (2, 4, 9, 8)),
        (layers.AdderConv2d, nn.Conv2d, (4, 6, 3), {"groups": 2, "dilation": 2}, (4, 9, 8)),
        (layers.AdderConv1d, nn.Conv1d, (4, 6, 5), {"padding": "same"}, (2, 4, 9)),
        (layers.AdderLinear, nn.Linear, (4, 6), {}, (2, 3, 4)),
    ],
)
def test_flops_are_those_of_the_ordinary_layer(device, ours, theirs, sizes, options, shape):
    from torch.utils.flop_counter import FlopCounterMode

    x = torch.ones(shape, device=device)
    with FlopCounterMode(display=False) as ordinary:
        theirs(*sizes, **options, device=device)(x)
    with FlopCounterMode(display=False) as counter:
        y = ours(*sizes, **options, device=device)(x.requires_grad_())
        assert counter.get_total_flops() == ordinary.get_total_flops() > 0
        y.sum().backward()
    assert counter.get_total_flops() == 3 * ordinary.get_total_flops()
