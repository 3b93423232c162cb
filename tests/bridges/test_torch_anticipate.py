"""On a GPU, the forward pass of a reduced loss also writes the gradient."""

import numpy as np
import pytest

import cupyops
from cupyops._bridges import call
from cupyops._operator import NO_SETTINGS
from cupyops._ops.losses.operators import LOSS
from tests import oracles
from tests.bridges.tensors import get, on_cuda, on_each_device, put, torch
from tests.oracles import assert_close, normal, shifted


@pytest.fixture
def arrays(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("cupyops._bridges.torch.anticipate.pays", lambda arrays: True)
    x, target = put([normal((7, 301)), normal((7, 301), seed=1)], device)
    return x.requires_grad_(), target


def expected(g, x, target, **options):
    return oracles.smooth_l1_loss_grad(g, *get([x, target]), **options)


@on_each_device
@pytest.mark.parametrize("g", [1.0, -0.3])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_saved_gradient_becomes_the_arrays_own(arrays, g, reduction):
    x, target = arrays
    loss = cupyops.smooth_l1_loss(x, target, reduction=reduction)
    address = loss.grad_fn.saved_tensors[-1].data_ptr()
    (g * loss).backward()
    assert_close(*get([loss]), oracles.smooth_l1_loss(*get(arrays), reduction=reduction))
    assert_close(*get([x.grad]), expected(g, x, target, reduction=reduction))
    assert x.grad.data_ptr() == address


@on_each_device
def test_further_backward_passes_do_not_see_the_first(arrays):
    x, target = arrays
    loss = cupyops.smooth_l1_loss(x, target)
    for g in (3.0, 0.5, 1.0):
        (g * loss).backward(retain_graph=True)
    assert_close(*get([x.grad]), expected(4.5, x, target))


@on_cuda
def test_every_backward_pass_gives_the_same_bits(arrays):
    x, target = arrays
    loss = 0.3 * cupyops.smooth_l1_loss(x, target, beta=0.7, weight=target.abs())
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert first.equal(second)


@on_each_device
def test_higher_and_batched_derivatives(arrays):
    x, target = arrays
    (gradient,) = torch.autograd.grad(
        cupyops.smooth_l1_loss(x, target, reduction="sum"), x, create_graph=True
    )
    assert torch.autograd.grad(gradient.sum(), x)[0].equal(((x - target).abs() < 1).float())
    gs = x.new_tensor([1.0, 2.0])
    (both,) = torch.autograd.grad(cupyops.smooth_l1_loss(x, target), x, gs, is_grads_batched=True)
    assert_close(*get([both[1]]), expected(2.0, x, target))


@on_each_device
def test_under_checkpointing_and_offloading(arrays):
    x, target = arrays
    (2 * torch.utils.checkpoint.checkpoint(cupyops.smooth_l1_loss, x, target, use_reentrant=False)).backward()
    with torch.autograd.graph.save_on_cpu():
        loss = cupyops.smooth_l1_loss(x, target)
    (3 * loss).backward()
    assert_close(*get([x.grad]), expected(5.0, x, target))


@on_cuda
def test_a_graph_of_the_backward_pass_alone_can_be_replayed(arrays):
    x, target = arrays
    stream, graph, g = torch.cuda.Stream(), torch.cuda.CUDAGraph(), x.new_tensor(3.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        cupyops.smooth_l1_loss_grad(g, x.detach(), target)  # compiles
        loss = cupyops.smooth_l1_loss(x, target)
        with torch.cuda.graph(graph, stream=stream):
            (gradient,) = torch.autograd.grad(loss, x, g, retain_graph=True)
    graph.replay()
    graph.replay()
    assert_close(*get([gradient]), expected(3.0, x, target))


@on_cuda
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_gradients_are_scaled_before_they_are_rounded(device, dtype):
    x, target = put([normal(2**20, dtype), normal(2**20, dtype, seed=1)], device)
    (3000 * cupyops.smooth_l1_loss(x.requires_grad_(), target)).backward()
    assert_close(*get([x.grad]), expected(3000, x, target))


@pytest.mark.parametrize("layout", [np.asarray, shifted, np.transpose])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rescaling(backend, dtype, layout):
    x = layout(normal((211, 103), dtype))
    for factor in np.array([1, -0.3], dtype):
        result = call(
            LOSS.anticipation.rescale, (backend.put(np.asarray(factor)), backend.put(x)), NO_SETTINGS
        )
        assert_close(backend.get(result), factor * x)
