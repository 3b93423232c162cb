"""What the PyTorch tests share. Importing it skips them where PyTorch is missing."""

import numpy as np
import pytest

from cupyops import to_torch

torch = pytest.importorskip("torch")

CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with CUDA")]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])
on_cuda = pytest.mark.parametrize("device", [pytest.param("cuda", marks=CUDA)])


def put(arrays, device, requires_grad=False):
    return [to_torch(np.asarray(a)).to(device, copy=True).requires_grad_(requires_grad) for a in arrays]


def get(tensors):
    return [t.detach().double().cpu().numpy().astype(str(t.dtype).removeprefix("torch.")) for t in tensors]


def gradients(call, results, inputs):
    (y, *_), (g,) = results, put([call.grad_output()], inputs[0].device)
    return get(torch.autograd.grad(y, inputs, g.to(y.dtype)))
