"""Endless new shapes, and no memory left."""

import sys

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.oracles import assert_close, assert_right, example, place
from tests.stress import FAMILIES

pytestmark = [pytest.mark.gpu, pytest.mark.stress]
cupy = pytest.importorskip("cupy")


def test_memory_stays_flat_over_10000_shapes():
    shapes = np.random.default_rng(0).permutation(list(np.ndindex(10, 25, 40))) + 1
    buffer, weight = cupy.zeros(10 * 8 * 25 * 40, np.float32), cupy.zeros((8, 8, 3, 3), np.float32)
    calls = [
        cupyops.lrn,
        cupyops.logsigmoid,
        lambda x: cupyops.huber_loss(x, x),
        lambda x: cupyops.adder_conv2d(x, weight, padding=1),
    ]
    pool, python_blocks = cupy.cuda.MemoryPool(), []
    with cupy.cuda.using_allocator(pool.malloc):
        for step, (batch, height, width) in enumerate(shapes.tolist()):
            calls[step % len(calls)](buffer[: batch * 8 * height * width].reshape(batch, 8, height, width))
            if step % 100 == 0:
                python_blocks.append(sys.getallocatedblocks())
    cupy.cuda.Device().synchronize()
    assert pool.used_bytes() == 0
    assert pool.total_bytes() < 50 * buffer.nbytes
    # The first half fills the bounded caches. Keeping every plan of the second would take far more than this.
    assert max(python_blocks[50:]) - max(python_blocks[:50]) < 20_000


@pytest.mark.parametrize("name", FAMILIES)
def test_cupy_runs_out_of_memory_and_recovers(name):
    function, arguments = getattr(cupyops, name), example(name)
    placed = place(cupy.asarray, arguments)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        pool.set_limit(size=1)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            function(**placed)
        pool.set_limit(size=0)
        assert_right(function(**placed).get(), function, **arguments)


def test_torch_runs_out_of_memory_and_recovers():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    x = torch.ones(3, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        cupyops.logsigmoid(x.expand(2**37, 3))
    assert_close(cupyops.logsigmoid(x).cpu().numpy(), oracles.logsigmoid(np.ones(3)))
