"""The benchmark's cases, checks and processes, as far as a CPU can run them."""

import json
import os
import pickle
import threading
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import bench
import numpy as np
import pytest
from benchmarks import checks, libraries, peers, runner, suites, timing
from benchmarks.cases import Case
from benchmarks.data import Operand
from benchmarks.operators import Layer, cdist, elementwise, loss
from benchmarks.suites import deployed, networks, sweep
from benchmarks.suites.adder import resnet_layers
from benchmarks.worker import Lost, Worker

import cupyops

X, LAYER = Operand((2, 7, 3, 4)), Layer((2, 3, 6, 5), 4, stride=2)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_a_run_skips_what_needs_a_gpu_and_replaces_whole_cases(torch, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bench, "has_gpu", lambda: False)
    output, old = tmp_path / "results.json", {"machine": "a card", "timings": {"eager": {"seconds": 1}}}
    output.write_text(json.dumps({"numpy/logsigmoid": old, "numpy/lrn": old}))
    bench.main(["run", "numpy/logsigmoid", "adder", "--peers", "--output", str(output)])
    assert "skipping 10 cases" in capsys.readouterr().out
    saved = json.loads(output.read_text())
    assert saved["numpy/lrn"] == old
    assert list(saved["numpy/logsigmoid"]["timings"]) == ["ours"]
    assert saved["numpy/logsigmoid"]["timings"]["ours"]["seconds"] > 0


def test_a_name_that_matches_nothing_is_refused():
    with pytest.raises(SystemExit, match="no case matches 'lnr'"):
        bench.main(["list", "memory", "lnr"])


def test_a_contender_that_fails_or_is_wrong_leaves_the_others_timed(torch):
    check = partial(checks.compare, expected=torch.ones(10**5), bound=checks.FLOAT32)
    functions = {"bad": lambda: 1 / 0, "wrong": lambda: np.zeros(10**5), "good": lambda: np.ones(10**5)}
    timings = timing.measure(
        {
            name: timing.Contender(function, library="numpy", check=check)
            for name, function in functions.items()
        }
    )
    assert timings["bad"].error.startswith("ZeroDivisionError")
    assert timings["wrong"].error.startswith("WrongResult")
    assert timings["wrong"].seconds is None
    assert timings["good"].seconds > 0
    assert timings["good"].memory >= 8 * 10**5


@dataclass(frozen=True)
class Crashing(Case):
    def contenders(self):
        functions = {"before": int, "crash": partial(os._exit, 1), "after": int}
        return {name: partial(timing.Contender, f, library="numpy") for name, f in functions.items()}


def test_a_contender_that_kills_its_process_loses_only_its_cell(torch):
    case = Crashing("crashing", library="numpy")
    with closing(Worker({})) as worker:
        timings = runner.time_case(worker, case, list(case.contenders()), {})["timings"]
    assert timings["crash"] == {"error": "its process died"}
    assert timings["before"]["seconds"] > 0
    assert timings["after"]["seconds"] > 0


@dataclass(frozen=True)
class Compiling(Case):
    folder: Path

    def contenders(self):
        return dict.fromkeys(["ours", "eager", "compile", "xla"])

    def pieces(self):
        return [(self.folder / "piece").touch]

    def run_once(self, name):
        if name == "xla":
            threading.Event().wait()
        (self.folder / name).touch()


def test_everything_that_compiles_is_compiled_beforehand_or_given_up(torch, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "XLA_LIMIT", 0.01)
    too_slow = runner.compile_all([Compiling("case", tmp_path)], peers.LIBRARY, {}, jobs=1)
    assert list(too_slow) == [("case", "xla")]
    assert {path.name for path in tmp_path.iterdir()} == {"ours", "compile", "piece"}


def hang(announce):
    announce("waiting")
    threading.Event().wait()


def test_a_step_that_hangs_is_stopped_and_named():
    with closing(Worker({})) as worker, pytest.raises(Lost) as caught:
        worker.call(hang, limit=0.01)
    assert (caught.value.step, caught.value.timed_out) == ("waiting", True)


@pytest.mark.parametrize(
    ("work", "spoil"),
    [
        (elementwise("lrn", X, size=5), lambda y, x: x),
        (elementwise("logsigmoid", X), lambda y, x: np.where(y == y.max(), np.nan, y)),
        (Layer((2, 64, 8, 8), 4).work("forward"), lambda y, x: y[::-1].copy()),
        (LAYER.both_gradients(), lambda gradients, x: (gradients[0], 0 * gradients[1])),
    ],
)
def test_the_check_catches_a_plausible_wrong_result(torch, work, spoil):
    (arrays,) = work.sets(1, host=True)
    result, expected = work.bind(work.ours)(*arrays), work.expected(arrays)
    work.check(result, expected)
    with pytest.raises(checks.WrongResult):
        work.check(spoil(result, arrays[0]), expected, bits=8)


def test_the_sweep_follows_its_seed_and_reaches_every_operator():
    first, again, other = ([case.work for case in sweep.cases(seed)] for seed in (1, 1, 2))
    assert first == again != other
    assert len(first) >= 200
    operators = {name for name in cupyops.__all__ if not name.startswith(("to_", "_"))}
    assert {work.operator for work in first} == operators


def test_the_names_of_cases_are_distinct():
    names = [case.name for case in suites.all_cases(0)]
    assert len(set(names)) == len(names)


def assert_same_results(work, peer, convert):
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


def test_pytorch_peers_compute_what_we_do(torch, monkeypatch):
    monkeypatch.setattr("benchmarks.peers.eager.MAX_TEMPORARY", 5000)  # so that broadcasts are cut up
    monkeypatch.setattr(sweep.Draw, "dtype", lambda self: "float32")
    monkeypatch.setattr(sweep, "BYTES", dict.fromkeys(sweep.BYTES, (2**10, 2**14)))
    monkeypatch.setattr(sweep, "TERMS", dict.fromkeys(sweep.TERMS, (1e4, 5e4)))
    for case in sweep.cases(0):
        if case.name.startswith("sweep"):
            assert_same_results(case.work, peers.implementation("eager", case.work.operator), torch.tensor)
    assert_same_results(LAYER.work("forward"), peers.eager.adder_by_cdist, torch.tensor)


@pytest.mark.parametrize(
    "work",
    [
        elementwise("lrn", X, size=5),
        elementwise("logsigmoid", X),
        loss("smooth_l1_loss_and_grad", X),
        cdist("l1_cdist", Operand((5, 3)), 4),
        cdist("l1_cdist_grad", Operand((5, 3)), 4),
        LAYER.work("forward"),
        LAYER.both_gradients(),
    ],
    ids=lambda work: work.operator,
)
def test_xla_peers_compute_what_we_do(work):
    jax = pytest.importorskip("jax")
    with jax.default_matmul_precision("highest"):
        assert_same_results(work, peers.implementation("xla", work.operator), jax.numpy.asarray)


def test_xla_knows_the_option_that_stops_its_autotuning():
    jax = pytest.importorskip("jax")
    assert libraries.load("jax").jit(jax.numpy.negative, autotune=False)(2.0) == -2


@pytest.mark.parametrize(("depth", "shape"), networks.INPUTS.items())
def test_the_benchmarked_layers_are_the_networks(torch, depth, shape):
    import resnets

    with torch.device("meta"):
        model, images = getattr(resnets, f"resnet{depth}")("conv"), torch.empty(shape)
    seen = set()
    for module in resnets.inner_layers(model):
        module.register_forward_pre_hook(
            lambda m, x: seen.add(Layer(tuple(x[0].shape), m.out_channels, m.kernel_size[0], m.stride[0]))
        )
    model(images)
    assert seen == set(resnet_layers(depth))


def small_network(training):
    return replace(next(networks.cases()), shape=(8, 3, 8, 8), training=training, device="cpu").contenders()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["ours", "cudnn tf32", "cudnn bf16"])
def test_a_network_passes_its_checks(torch, name, training):
    contender = small_network(training)[name]()
    results = [contender.function() for _ in range(2)]
    contender.check(results[-1])
    with pytest.raises(checks.WrongResult):
        contender.check(results[0] * np.nan)


def test_a_network_with_a_wrong_layer_is_not_timed(torch, monkeypatch):
    from cupyops.torch import AdderConv2d

    forward = AdderConv2d.forward
    monkeypatch.setattr(AdderConv2d, "forward", lambda self, x: forward(self, x).flip(3))
    with pytest.raises(checks.WrongResult):
        small_network(training=True)["ours"]()


def small_deployment(batch):
    return replace(next(deployed.cases()), shape=(8, 3, 8, 8), batch=batch, device="cpu")


@pytest.mark.parametrize(
    ("name", "batch"), [("ours", 8), ("autocast", 1), ("cudnn tf32", 1), ("cudnn bf16", 1)], ids=str
)
def test_a_deployed_network_passes_its_checks(torch, name, batch):
    contender = small_deployment(batch).contenders()[name]()
    logits = contender.function()
    assert logits.shape == (batch, 10)
    contender.check(logits)
    with pytest.raises(checks.WrongResult):
        contender.check(logits * np.nan)


def test_a_deployed_network_with_a_wrong_call_is_not_timed(torch, monkeypatch):
    from cupyops.torch.fused import FusedAdder

    forward = FusedAdder.forward
    monkeypatch.setattr(FusedAdder, "forward", lambda self, x, residual=None: forward(self, x))
    with pytest.raises(checks.WrongResult):
        small_deployment(1).contenders()["ours"]()


def test_the_pieces_make_a_deployed_networks_calls(torch, monkeypatch):
    from cupyops.torch.fused import FusedAdder

    def noted(self, x, residual=None):
        calls.add((x.shape, x.stride(), x.dtype, self.weight.shape, self.stride, self.relu, residual is None))
        return forward(self, x, residual)

    case, calls, forward = small_deployment(1), set(), FusedAdder.forward
    monkeypatch.setattr(FusedAdder, "forward", noted)
    for piece in pickle.loads(pickle.dumps(case.pieces())):
        piece()
    compiled, calls = calls, set()
    for name in deployed.FUSED:
        case.contenders()[name]()
    assert calls == compiled
