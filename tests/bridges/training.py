"""What the tests of training share."""

import numpy as np
import pytest

from tests.bridges.tensors import torch

layers = pytest.importorskip("cupyops.torch")
nn = torch.nn


def network(eta=0.2):
    """For input of shape (batch, 3, 6, 6)."""
    return nn.Sequential(
        layers.AdderConv2d(3, 4, 3, 2, 1, True, eta=eta),
        layers.LocalResponseNorm(3),
        nn.Flatten(2),
        layers.AdderConv1d(4, 2, 3, padding="same", groups=2, eta=eta),
        layers.LogSigmoid(),
        layers.AdderLinear(9, 5, eta=eta),
    )


def values(tensors):
    """As float64 arrays of their own, gathered from all ranks."""
    whole = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
    return [t.detach().double().cpu().numpy().copy() for t in whole]


def with_rms(arrays, rms):
    factor = rms / np.sqrt(np.mean(np.concatenate([array.ravel() for array in arrays]) ** 2))
    return [array * factor for array in arrays]


def check_step(model, weights, step=None, loss_scale=1):
    """A step of SGD at rate 1 must subtract the present gradients, with those of `weights` rescaled.

    `weights` maps the names of the parameters behind a weight, joined by spaces, to its eta.
    """
    named = {name: p for name, p in model.named_parameters() if p.grad is not None}
    before = dict(zip(named, values(named.values()), strict=True))
    used = {name: values([p.grad])[0] / loss_scale for name, p in named.items()}
    for names, eta in weights.items():
        used.update(zip(names.split(), with_rms([used[name] for name in names.split()], eta), strict=True))
    (step or torch.optim.SGD(model.parameters(), 1).step)()
    for name, after in zip(named, values(named.values()), strict=True):
        np.testing.assert_allclose(after, before[name] - used[name], 2e-6, 2e-6, False, name)


NETWORK_WEIGHTS = dict.fromkeys(("0.adder", "3.adder", "5.adder"), 0.2)
