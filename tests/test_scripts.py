"""The demo, the ResNets and the training script, as far as a CPU can run them."""

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]


def script(name, *needs):
    """Import a module of scripts/; skips the test if a framework that it needs is missing."""
    for library in needs:
        pytest.importorskip(library)
    return importlib.import_module(name)


def run_without_gpu(name, *arguments):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    command = [sys.executable, ROOT / "scripts" / name, *arguments]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_demo_falls_back_to_numpy():
    output = run_without_gpu("demo.py")
    assert "using NumPy" in output
    assert all(name in output for name in ("lrn", "logsigmoid", "huber_loss", "adder_conv2d", "l1_cdist"))


def test_resnet20_has_the_published_names():
    state = script("resnets", "torch").resnet20().state_dict()
    assert len(state) == 132
    assert state["layer2.0.downsample.0.adder"].shape == (32, 16, 1, 1)
    assert state["fc.weight"].shape == (10, 64, 1, 1)


@pytest.mark.parametrize(("kind", "norms_left"), [("conv", 0), ("adder", 20)])
def test_folding_batch_norms_keeps_the_logits(kind, norms_left):
    resnets = script("resnets", "torch")
    torch = resnets.torch
    torch.manual_seed(0)
    model, images = resnets.resnet20(kind).double(), torch.randn(4, 3, 8, 8, dtype=torch.float64)
    torch.optim.swa_utils.update_bn([images], model)
    expected = model.eval()(images)
    torch.testing.assert_close(resnets.fold_batch_norms(model)(images), expected)
    assert sum(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules()) == norms_left


@pytest.mark.parametrize("amp", [False, True])
def test_training_moves_the_adder_weights_and_plots(tmp_path, amp):
    train = script("train_addernet", "torch")
    torch = train.torch
    torch.manual_seed(0)
    model = train.resnets.resnet20(channels=1)
    before = model.layer1[0].conv1.adder.detach().clone()
    split = train.Split(torch.randn(2, 1, 32, 32), torch.arange(2))
    args = argparse.Namespace(epochs=1, batch=2, lr=0.1, augment=True, amp=amp, device="cpu")
    history = train.fit(model, split, split, args)
    assert np.isfinite(history).all()
    assert not torch.equal(model.layer1[0].conv1.adder, before)
    train.plot(history, "a title", tmp_path / "curves.png")
    assert (tmp_path / "curves.png").stat().st_size
