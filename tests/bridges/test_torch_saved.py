"""Files that release 0.1.0 wrote, with PyTorch 2.8, open whole. Never write them again.

They hold `network()` in three forms. `results.pt` has an input, that release's output, and its gradients of
the output's mean square.
"""

from pathlib import Path

import pytest

from tests.bridges.tensors import torch
from tests.bridges.training import NETWORK_WEIGHTS, check_step, network, nn

FILES = Path(__file__).parent / "release_0_1_0"


def from_state_dict():
    model = network()
    model.load_state_dict(torch.load(FILES / "state_dict.pt"), strict=True)
    return model


def unpickled():
    return torch.load(FILES / "pickled.pt", weights_only=False)["model"]


def exported():
    return torch.export.load(FILES / "exported.pt2").module()


each_form = pytest.mark.parametrize("load", [from_state_dict, unpickled, exported])


@each_form
def test_results_and_gradients_are_that_releases(load):
    model, saved = load(), torch.load(FILES / "results.pt")
    y = model(saved["x"])
    y.square().mean().backward()
    torch.testing.assert_close(y, saved["y"])
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients, saved["gradients"], rtol=1e-4, atol=1e-4)


@each_form
@pytest.mark.parametrize("compiled", [False, True])
def test_the_step_rule_covers_them(load, compiled):
    torch.compiler.reset()
    model, x = load(), torch.load(FILES / "results.pt")["x"]
    call = torch.compile(model, backend="aot_eager") if compiled else model
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("cpu", 1024.0)
    with torch.autocast("cpu", torch.float16):
        loss = call(x).mean()
    scaler.scale(loss).backward()
    check_step(model, NETWORK_WEIGHTS, lambda: scaler.step(optimizer), 1024)


def test_pickled_layers_keep_their_settings():
    saved, inputs = torch.load(FILES / "pickled.pt", weights_only=False), torch.arange(8.0).view(4, 2).T
    assert repr(saved["model"]) == repr(network())
    expected = nn.SmoothL1Loss(reduction="sum", beta=0.5), nn.HuberLoss("none", 1.5)
    torch.testing.assert_close(*([loss(*inputs) for loss in each] for each in (saved["losses"], expected)))
