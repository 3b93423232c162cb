"""`bits` and `x_range` through PyTorch and JAX, and what CUDA autocast makes of `bits=None`."""

import contextlib
import io

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.bridges.tensors import get, on_cuda, on_each_device, put, torch
from tests.ops.precision import check_grid, layer, rms
from tests.oracles import assert_close

layers = pytest.importorskip("cupyops.torch")
GRID = {"bits": 3, "x_range": (-1.0, 2.5)}


class Through:
    """A library as the `backend` of a check."""

    def __init__(self, put, get):
        self.put, self.get = put, get


@on_each_device
@pytest.mark.parametrize("grid", [GRID, {"bits": 8}], ids=str)
def test_tensors(device, grid):
    _, x, weight = layer((2, 8, 6, 5), (4, 8, 3, 3))
    check_grid(Through(lambda array: put([array], device)[0], lambda y: get([y])[0]), x, weight, **grid)


def test_jax():
    jax = pytest.importorskip("jax")
    g, x, weight = layer((2, 8, 6, 5), (4, 8, 3, 3))
    y = check_grid(Through(jax.numpy.asarray, np.asarray), x, weight, **GRID)
    found, pull = jax.vjp(jax.jit(lambda x, weight: cupyops.adder_conv2d(x, weight, **GRID)), x, weight)
    np.testing.assert_array_equal(found, y)
    exact = oracles.adder_conv2d_grad_input(g, x, weight), oracles.adder_conv2d_grad_weight(g, x, weight)
    for gradient, (value, *_), bound in zip(pull(g), exact, (0.15, 0.01), strict=True):
        assert rms(gradient - value) <= bound * rms(value)


def exported(module, x):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (x,)), file)
    return torch.export.load(file).module()


@on_each_device
@pytest.mark.parametrize(
    "wrap",
    [
        lambda module, x: module,
        lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
        exported,
    ],
    ids=["eager", "compile", "export"],
)
@pytest.mark.parametrize(
    ("kind", "sizes", "shape"),
    [
        ("AdderConv2d", (8, 4, 3), (2, 8, 6, 5)),
        ("AdderConv1d", (8, 4, 3), (2, 8, 6)),
        ("AdderLinear", (8, 4), (5, 8)),
    ],
)
def test_layers(device, kind, sizes, shape, wrap):
    torch.manual_seed(0)
    torch.compiler.reset()
    module, x = getattr(layers, kind)(*sizes, **GRID, device=device), torch.randn(shape, device=device)
    assert "bits=3, x_range=(-1.0, 2.5)" in repr(module)
    arrays = [array if array.ndim > 2 else array[..., None] for array in get([x, module.adder])]
    expected = check_grid(Through(np.asarray, np.asarray), *arrays, **GRID)
    for tensor, array in zip((x, module.adder), arrays, strict=True):  # without the ties
        tensor.detach().copy_(torch.from_numpy(array).view(tensor.shape))
    assert_close(get([wrap(module, x)(x)])[0].reshape(expected.shape), expected)


@pytest.fixture
def bits_used(monkeypatch):
    """Of each operator that has run."""
    from cupyops._bridges.torch import eager

    used, prepare = [], eager._prepare
    monkeypatch.setattr(
        eager,
        "_prepare",
        lambda op, settings, *rest: used.append(settings.bits) or prepare(op, settings, *rest),
    )
    return used


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_means_16_bits_on_cuda_alone(device, dtype, compiled, bits_used):
    torch.compiler.reset()
    module, x = (
        layers.AdderConv2d(3, 4, 3, device=device),
        torch.randn(2, 3, 5, 5, device=device, requires_grad=True),
    )
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    for bits, autocast, expected in (
        (None, True, 16 if device == "cuda" else None),
        (None, False, None),
        (8, True, 8),
    ):
        module.bits = bits
        bits_used.clear()
        with torch.autocast(device, dtype, autocast):
            y = run(x)
        y.sum().backward()
        assert y.dtype == torch.float32
        assert bits_used == [expected] * 3


@on_cuda
def test_a_region_with_autocast_off_is_exact_backward_too(device, bits_used):
    module, x = (
        layers.AdderConv2d(3, 4, 3, device=device),
        torch.randn(2, 3, 5, 5, device=device, requires_grad=True),
    )
    with torch.autocast(device, torch.bfloat16):
        with torch.autocast(device, enabled=False):
            y = module(x)
        y.sum().backward()
    assert bits_used == [None] * 3


@on_cuda
@pytest.mark.parametrize("bits", [None, 8])
def test_a_graph_follows_new_values(device, bits):
    """The layer is large enough to be packed. At 16 bits, the second values need the exact gradient."""
    g, x, weight = layer((16, 64, 28, 28), (64, 64, 3, 3), oracles.channels_last, padding=1)
    (g,), inputs = put([g], device), put([x, weight], device, True)

    def step(fewer_bits=True):
        with (
            torch.autocast(device, torch.bfloat16, cache_enabled=False)
            if fewer_bits
            else contextlib.nullcontext()
        ):
            y = cupyops.adder_conv2d(*inputs, padding=1, bits=bits if fewer_bits else None)
        return y.detach(), *torch.autograd.grad(y, inputs, g)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    for factor in (1.5, 1.5 if bits else 1e-3):
        for tensor in inputs:
            tensor.detach().mul_(factor)
        graph.replay()
        assert all(map(torch.equal, results, step()))
        y, by_x, by_weight = step(fewer_bits=False)
        assert (
            (results[0] - y).square().mean((0, 2, 3)).sqrt() <= (0.03 if bits else 0.005) * y.std((0, 2, 3))
        ).all()
        counted = inputs[0] != 0
        assert (results[1] - by_x)[counted].norm() <= (0.1 if bits else 0.01) * by_x[counted].norm()
        assert (results[2] - by_weight).norm() <= 0.01 * by_weight.norm()
