"""`torch.fx.symbolic_trace` of layers and functions."""

import copy
import pickle

import pytest

import cupyops
from tests import oracles
from tests.bridges.calls import GRADIENTS, Call
from tests.bridges.tensors import get, gradients, put, torch
from tests.bridges.training import NETWORK_WEIGHTS, check_step, layers, network, nn

fx = pytest.importorskip("torch.fx")


def traced(call):
    count = len(call.keys)
    return fx.symbolic_trace(lambda arrays: call(*[arrays[index] for index in range(count)]))


@pytest.mark.parametrize("name", oracles.EXAMPLES)
def test_functions(name):
    call = Call(name)
    graph = pickle.loads(pickle.dumps(traced(call)))
    inputs = put(call.arrays, "cpu", requires_grad=name in GRADIENTS)
    results = graph(inputs)
    call.check(get(results))
    if name in GRADIENTS:
        call.check_gradients(gradients(call, results, inputs))


def test_an_argument_may_turn_out_to_be_a_number_or_none():
    graph = fx.symbolic_trace(layers.HuberLoss(reduction="sum"))
    assert graph(torch.tensor([1.0, 4.0]), 1.0) == 2.5
    assert graph(torch.tensor([1.0, 4.0]), torch.zeros(2), 2) == 8


def test_constants_and_out():
    def function(x, out):
        cupyops.huber_loss(torch.tensor([1.0, 4.0]), x, reduction="none", out=out)
        return out

    graph, out = fx.symbolic_trace(function), torch.zeros(2)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    assert graph(torch.ones(2), out).tolist() == [0, 2.5]


def test_layers_stay_whole_as_torchs_own_do():
    model, x, seen = network(), torch.randn(2, 3, 6, 6), []
    layers.calibrate(model, [x])
    model[0].register_forward_hook(lambda layer, args, y: seen.append(type(y)))
    graph = fx.symbolic_trace(model)
    assert [node.op for node in graph.graph.nodes] == ["placeholder", *["call_module"] * 6, "output"]
    assert list(graph.state_dict()) == list(model.state_dict())
    assert graph(x).equal(model(x)) and seen == [torch.Tensor] * 2

    twin = copy.deepcopy(graph)
    for _ in range(2):
        twin(x).mean().backward()
    check_step(twin, NETWORK_WEIGHTS)


def test_a_pickled_graph_keeps_its_layers():
    graph, x = fx.symbolic_trace(network()), torch.randn(2, 3, 6, 6)
    loaded = pickle.loads(pickle.dumps(graph))
    assert loaded.code == graph.code and loaded(x).equal(graph(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.AdderConv2d(3, 4, 3, padding=1, bias=True, padding_mode="circular", bits=4),
        lambda: layers.AdderLinear(6, 2),
        lambda: layers.LocalResponseNorm(3),
        lambda: layers.fuse(nn.Sequential(layers.AdderConv2d(3, 4, 3), nn.BatchNorm2d(4)).eval()),
    ],
)
def test_a_layer_alone(make):
    layer, x = make(), torch.randn(2, 3, 6, 6)
    assert fx.symbolic_trace(layer)(x).equal(layer(x))
