"""The demo, the ResNets and the training script, as far as a CPU can run them."""

import importlib
import os
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]


def script(name, *needs):
    """Import a module of scripts/; skips the test if a framework that it needs is missing."""
    for library in needs:
        pytest.importorskip(library)
    return importlib.import_module(name)


def run_without_gpu(name, *arguments, launcher=()):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    command = [sys.executable, *launcher, ROOT / "scripts" / name, *arguments]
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


@pytest.fixture
def train():
    return script("train_addernet", "torch", "torchvision")


@pytest.fixture
def options(tmp_path):
    """For a run on four random images in Fashion-MNIST's files, so that nothing is downloaded."""
    folder, random = tmp_path / "FashionMNIST/raw", np.random.default_rng(0)
    folder.mkdir(parents=True)
    for split in ("train", "t10k"):
        pixels, labels = random.bytes(4 * 28 * 28), bytes(range(4))
        (folder / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 4, 28, 28) + pixels)
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 4) + labels)
    return ["--data", str(tmp_path), "--output", str(tmp_path), "--device", "cpu", "--batch", "4"]


def test_training_moves_the_adder_weights_and_its_checkpoint_evaluates(train, options, tmp_path, capsys):
    torch, checkpoint = train.torch, tmp_path / "resnet20-adder-amp-fashion-mnist.pth"
    train.main([*options, "--epochs", "1", "--amp"])
    torch.manual_seed(0)
    before, after = train.resnets.resnet20(channels=1).state_dict(), torch.load(checkpoint)
    moved = (after["layer1.0.conv1.adder"] - before["layer1.0.conv1.adder"]).square().mean().sqrt()
    assert moved == pytest.approx(0.1 * 0.2, rel=0.01)
    assert checkpoint.with_suffix(".png").stat().st_size
    ((_, score),) = torch.load(checkpoint.with_suffix(".resume"))["history"]
    train.main([*options, "--amp", "--evaluate", str(checkpoint)])
    assert capsys.readouterr().out.endswith(f"test accuracy {score:.2%} on 4 images\n")


def test_a_resumed_run_ends_as_an_unbroken_one(train, options, tmp_path, monkeypatch):
    options += ["--layer", "conv", "--epochs", "3", "--batch", "2", "--augment"]
    saved, train_epoch = tmp_path / "resnet20-conv-fashion-mnist.resume", train.train_epoch
    with pytest.raises(SystemExit, match="cannot read"):
        train.main([*options, "--resume"])
    train.main(options)
    unbroken = train.torch.load(saved)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(train, "train_epoch", lambda *given: sys.exit() if given[3] else train_epoch(*given))
        train.main(options)
    assert len(train.torch.load(saved)["history"]) == 1
    with pytest.raises(SystemExit, match="epochs=3"):
        train.main([*options, "--resume", "--epochs", "4"])
    train.main([*options, "--resume"])
    train.torch.testing.assert_close(train.torch.load(saved), unbroken, atol=0, rtol=0)


def test_a_checkpoint_in_the_published_form_evaluates(train, options, tmp_path, monkeypatch, capsys):
    torch, path, seen = train.torch, tmp_path / "published.pth", []
    pixels = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    monkeypatch.setattr(
        "torchvision.datasets.CIFAR10", lambda *_, **__: SimpleNamespace(data=pixels, targets=[0, 1])
    )
    monkeypatch.setattr(train, "predict", lambda *given: seen.extend(given) or torch.eye(2)[[0, 0]])
    state = train.resnets.resnet20().state_dict()
    torch.save({f"module.{key}": state[key] for key in state}, path, _use_new_zipfile_serialization=False)
    options += ["--evaluate", str(path)]
    with pytest.raises(SystemExit, match="--dataset cifar10"):
        train.main([*options, "--trust"])
    train.main([*options, "--trust", "--dataset", "cifar10"])
    assert "test accuracy 50.00% on 2 images" in capsys.readouterr().out
    torch.testing.assert_close(seen[0].state_dict(), state)
    expected = (pixels / 255 - (0.4914, 0.4822, 0.4465)) / (0.2023, 0.1994, 0.2010)
    torch.testing.assert_close(seen[1].permute(0, 2, 3, 1), torch.tensor(expected).float())


@pytest.mark.parametrize(("zipped", "cause"), [(True, "more than tensors"), (False, "zip format")])
def test_a_checkpoint_is_unpickled_only_on_trust(train, tmp_path, zipped, cause):
    path = tmp_path / "object.pth"
    train.torch.save(SimpleNamespace(a=1), path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(SystemExit, match=f"{cause}.*--trust"):
        train.main(["--evaluate", str(path), "--device", "cpu"])
    assert train.read(path, trust=True).a == 1


def test_training_under_torchrun(train, options, tmp_path, monkeypatch):
    """One step on two ranks is the mean of their halves' gradients, which eta then rescales."""
    torch = train.torch
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launcher += " --local-addr 127.0.0.1"
    output = run_without_gpu("train_addernet.py", *options, "--epochs", "1", launcher=launcher.split())
    assert output.count("epoch") == output.count("saved") == 1

    torch.manual_seed(0)
    model = train.resnets.resnet20(channels=1).to(memory_format=torch.channels_last)
    split, _ = train.load("fashion-mnist", tmp_path, "cpu")
    torch.manual_seed(hash((0, 0)))
    for half in torch.randperm(4).view(2, 2):
        logits = train.predict(model, split.images[half], amp=False)
        (train.F.cross_entropy(logits, split.labels[half]) / 2).backward()
    torch.optim.SGD(model.parameters(), 0.1, weight_decay=5e-4).step()
    saved = torch.load(tmp_path / "resnet20-adder-fashion-mnist.pth")
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(saved[name], parameter, atol=1e-3, rtol=1e-3)
