"""The scripts, as far as a CPU can run them."""

import argparse
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cupyops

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


def test_bench_runs_what_it_can_and_merges_runs(tmp_path):
    output = tmp_path / "results.json"
    assert "skipping" in run_without_gpu("bench.py", "run", "numpy/logsigmoid", "adder", "--output", output)
    run_without_gpu("bench.py", "run", "numpy/smooth*loss", "--peers", "--output", output)
    saved = json.loads(output.read_text())
    assert list(saved) == ["numpy/logsigmoid", "numpy/smooth_l1_loss"]
    assert all(timing["seconds"] > 0 for record in saved.values() for timing in record["timings"].values())


def test_bench_refuses_a_name_that_matches_nothing():
    with pytest.raises(SystemExit, match="no case matches 'lnr'"):
        script("bench").main(["list", "memory", "lnr"])


def test_a_failing_contender_leaves_the_others_timed():
    timing = script("benchmarks.timing")
    functions = {"bad": lambda: 1 / 0, "good": lambda: np.ones(10**5)}
    timings = timing.measure({name: timing.Contender(f, library="numpy") for name, f in functions.items()})
    assert timings["bad"].error.startswith("ZeroDivisionError")
    assert timings["good"].seconds > 0
    assert timings["good"].memory >= 8 * 10**5


def test_the_sweep_follows_its_seed_and_reaches_every_operator():
    sweep = script("benchmarks.suites.sweep")
    first, again, other = ([case.work for case in sweep.cases(seed)] for seed in (1, 1, 2))
    assert first == again != other
    assert len(first) >= 200
    operators = {name for name in cupyops.__all__ if not name.startswith(("to_", "_"))}
    assert {work.operator for work in first} == operators


def test_names_are_distinct_and_each_has_a_table():
    names = [case.name for case in script("benchmarks.suites").all_cases(0)]
    assert len(set(names)) == len(names)
    assert {name.split("/")[0] for name in names} <= set(script("benchmarks.tables").TABLES)
    assert set(script("benchmarks.chart").HEADLINE) <= set(names)


def assert_same_results(work, peer, convert=np.asarray):
    """Also checks the bytes that the case says are written, on which its limit rests."""
    (arrays,) = work.sets(1, host=True)
    results = work.bind(work.ours)(*arrays), work.bind(peer)(*map(convert, arrays))
    ours, theirs = (result if isinstance(result, tuple) else (result,) for result in results)
    assert sum(array.nbytes for array in ours) == work.written
    for expected, actual in zip(ours, theirs, strict=True):
        tolerance = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(
            np.asarray(actual).reshape(expected.shape), expected, rtol=0, atol=tolerance
        )


def test_pytorch_peers_compute_what_we_do(monkeypatch):
    eager, sweep = script("benchmarks.peers.eager", "torch"), script("benchmarks.suites.sweep")
    monkeypatch.setattr(eager, "MAX_TEMPORARY", 5000)  # so that broadcasts are cut into pieces
    monkeypatch.setattr(sweep.Draw, "dtype", lambda self: "float32")
    monkeypatch.setattr(sweep, "BYTES", dict.fromkeys(sweep.BYTES, (2**10, 2**14)))
    monkeypatch.setattr(sweep, "TERMS", dict.fromkeys(sweep.TERMS, (1e4, 5e4)))
    for case in sweep.cases(0):
        if case.name.startswith("sweep"):
            assert_same_results(case.work, getattr(eager, case.work.operator), eager.torch.tensor)


def test_array_expressions_compute_what_we_do():
    x = script("benchmarks.data").Operand((2, 7, 3, 4))
    both = script("benchmarks.operators").loss("smooth_l1_loss_and_grad", x)
    for work in (*script("benchmarks.suites.host").families(x), both):
        assert_same_results(work, script("benchmarks.peers").expression("numpy", work.operator))


@pytest.mark.parametrize("direction", ["forward", "grad_input", "grad_weight"])
def test_xla_peers_compute_what_we_do(direction):
    xla = script("benchmarks.peers.xla", "jax")
    work = script("benchmarks.operators").Layer((2, 3, 6, 5), 4, stride=2).work(direction)
    with xla.jax.default_matmul_precision("highest"):
        assert_same_results(work, getattr(xla, work.operator))


def test_report_fills_the_marked_tables_and_keeps_earlier_peers(tmp_path):
    bench = script("bench")
    page, runs = tmp_path / "performance.md", [tmp_path / "first.json", tmp_path / "second.json"]
    page.write_text("before\n<!-- table adder -->\nstale\n<!-- end -->\nafter\n")
    for path, times in zip(runs, ({"ours": 9e-3, "eager": 6e-3}, {"ours": 2e-4}), strict=True):
        timings = {name: {"seconds": seconds} for name, seconds in times.items()}
        path.write_text(
            json.dumps({"adder/C/forward": {"machine": "a card", "terms": 2e9, "timings": timings}})
        )
        bench.main(["report", str(path), "--docs", str(tmp_path)])
    before, _, _, _, row, _, caption, _, after = page.read_text(encoding="utf-8").splitlines()
    assert (before, caption, after) == ("before", "Measured on a card.", "after")
    assert [cell.strip() for cell in row.split("|")[1:-1]] == ["C forward", "200", "10.0", "6000", "30.00x"]
    assert "a card" in (tmp_path / "speed.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(("depth", "shape"), [(20, (256, 3, 32, 32)), (50, (32, 3, 224, 224))])
def test_the_benchmarked_layers_are_the_networks(depth, shape):
    torch = pytest.importorskip("torch")
    with torch.device("meta"):
        model, images = getattr(script("resnets"), f"resnet{depth}")("conv"), torch.empty(shape)
    layer, seen = script("benchmarks.operators").Layer, set()
    for name, module in model.named_modules():
        if name.startswith("layer") and isinstance(module, torch.nn.Conv2d):
            module.register_forward_pre_hook(
                lambda m, x: seen.add(layer(tuple(x[0].shape), m.out_channels, m.kernel_size[0], m.stride[0]))
            )
    model(images)
    assert seen == set(script("benchmarks.suites.adder").resnet_layers(depth))


def test_resnet20_has_the_published_names():
    state = script("resnets", "torch").resnet20().state_dict()
    assert len(state) == 132
    assert state["layer2.0.downsample.0.adder"].shape == (32, 16, 1, 1)
    assert state["fc.weight"].shape == (10, 64, 1, 1)


def test_training_moves_the_adder_weights_and_plots(tmp_path):
    train = script("train_addernet", "torch")
    torch = train.torch
    torch.manual_seed(0)
    model = train.resnets.resnet20(channels=1)
    before = model.layer1[0].conv1.adder.detach().clone()
    split = train.Split(torch.randn(2, 1, 32, 32), torch.arange(2))
    args = argparse.Namespace(epochs=1, batch=2, lr=0.1, augment=True, device="cpu")
    history = train.fit(model, split, split, args)
    assert np.isfinite(history).all()
    assert not torch.equal(model.layer1[0].conv1.adder, before)
    train.plot(history, "a title", tmp_path / "curves.png")
    assert (tmp_path / "curves.png").stat().st_size
