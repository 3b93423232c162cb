"""The layers of `cupyops.torch`."""

import copy
import pickle

import numpy as np
import pytest

from tests import oracles
from tests.bridges.tensors import get, on_each_device, put, torch
from tests.oracles import assert_close, normal

layers = pytest.importorskip("cupyops.torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def network(eta=0.2):
    return nn.Sequential(
        layers.AdderConv2d(3, 4, 3, 2, 1, True, eta=eta),
        layers.LocalResponseNorm(3),
        nn.Flatten(2),
        layers.AdderConv1d(4, 2, 3, padding="same", groups=2, eta=eta),
        layers.LogSigmoid(),
        layers.AdderLinear(9, 5, eta=eta),
    )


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


@on_each_device
def test_scale_adder_gradients_does_what_eta_does_under_a_grad_scaler(device):
    plain, scaled = network().to(device), network(eta=None).to(device)
    scaled.load_state_dict(plain.state_dict())
    x = torch.randn(2, 3, 6, 6, device=device)
    plain(x).mean().backward()

    layers.scale_adder_gradients(scaled)  # there are no gradients yet
    scaler = torch.amp.GradScaler(device)
    with torch.autocast(device, torch.float16):
        loss = scaled(x).mean()
    scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD(scaled.parameters()))
    layers.scale_adder_gradients(scaled)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (scaled, plain)))


@pytest.mark.parametrize(
    ("value", "dtype"), [(0.0, torch.float32), (1e30, torch.float32), (1e-7, torch.float16)]
)
def test_scale_adder_gradients_at_extremes(value, dtype):
    layer = layers.AdderLinear(3, 2, dtype=dtype)
    layer.adder.grad = torch.full_like(layer.adder, value)
    layers.scale_adder_gradients(layer, 0.5)
    assert_close(*get([layer.adder.grad]), np.full((2, 3), 0.5 if value else 0))


def train_one_rank(rank, ranks, device, store):
    torch.manual_seed(0)
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)
    try:
        alone = network(eta=None).to(device)
        shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
        for x in torch.randn(2, 4, 3, 6, 6, device=device):
            for model, batch in ((alone, x), (shared, x.chunk(ranks)[rank])):
                model.zero_grad()
                model(batch).mean().backward()
                layers.scale_adder_gradients(model)
                with torch.no_grad():
                    for parameter in model.parameters():
                        parameter -= 0.1 * parameter.grad
        torch.testing.assert_close(list(shared.parameters()), list(alone.parameters()))
    finally:
        torch.distributed.destroy_process_group()


@on_each_device
def test_distributed_data_parallel_takes_the_steps_of_one_process(device, tmp_path):
    if device == "cuda":
        train_one_rank(0, 1, device, tmp_path / "store")
    else:
        torch.multiprocessing.spawn(train_one_rank, (2, device, tmp_path / "store"), nprocs=2)
