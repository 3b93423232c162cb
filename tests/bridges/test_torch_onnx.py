"""`torch.onnx.export` with both exporters, run by ONNX Runtime on other sizes than were traced."""

import math
from functools import partial

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.bridges.tensors import get, on_each_device, put, torch
from tests.bridges.training import layers, network, nn
from tests.oracles import assert_close, normal

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Calls(nn.Module):
    """Many calls in one graph, since an export takes a second."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, *arrays):
        return tuple(function(*arrays) for function in self.functions)


class Exported:
    def __init__(self, path):
        self.model = onnx.load(path)
        onnx.checker.check_model(self.model, full_check=True)
        assert not self.model.functions and {node.domain for node in self.model.graph.node} == {""}
        self.operators = [node.op_type for node in self.model.graph.node]
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def __call__(self, *arrays):
        names = [given.name for given in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, arrays, strict=True)))


@pytest.fixture(params=["torch.export", "TorchScript"])
def export(request, tmp_path):
    def export(model, *arrays, dynamic=(0,), device="cpu"):
        """The first array has the `dynamic` axes."""
        if request.param == "TorchScript":
            options = {
                "dynamo": False,
                "output_names": ["y"],
                "dynamic_axes": {"x": {axis: f"n{axis}" for axis in dynamic}},
            }
        else:
            shapes = (dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC), *[None] * (len(arrays) - 1))
            options = {"dynamo": True, "dynamic_shapes": (shapes,) if type(model) is Calls else shapes}
        path = tmp_path / "model.onnx"
        torch.onnx.export(model.eval(), tuple(put(arrays, device)), path, input_names=["x"], **options)
        return Exported(path)

    return export


def on(library, cases):
    return [partial(getattr(library, name), **options) for name, options in cases]


def check(exported, cases, *arrays, dtype=None):
    for result, oracle in zip(exported(*arrays), on(oracles, cases), strict=True):
        assert_close(result, oracle(*arrays), dtype or arrays[0].dtype, equal_nan=True)


@on_each_device
def test_every_layer_with_a_dynamic_batch(export, device):
    torch.manual_seed(0)
    model = network().to(device)
    exported = export(model, normal((2, 3, 6, 6)), device=device)
    for batch in (1, 5):
        x = normal((batch, 3, 6, 6), seed=batch)
        np.testing.assert_allclose(exported(x), get([model(*put([x], device))]), 1e-5, equal_nan=False)


def test_a_batch_of_one_stays_dynamic(tmp_path):
    class Model(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            return cupyops.huber_loss(cupyops.l1_cdist(y, y[0]), y.new_ones(1, 1, 2), reduction="none")

    model, path, x = Model(*network()).eval(), tmp_path / "model.onnx", torch.randn(4, 3, 6, 6)
    torch.onnx.export(model, (x[:1].clone(),), path, dynamo=True, dynamic_shapes=[{0: "batch"}])
    np.testing.assert_allclose(Exported(path)(x.numpy()), get([model(x)]), 1e-3, 1e-3, equal_nan=False)


@pytest.mark.parametrize("captured", [False, True])
def test_a_plain_call_and_a_program_that_was_captured_before(captured, tmp_path):
    model, x = network().eval(), torch.randn(2, 3, 6, 6)
    torch.onnx.export(torch.export.export(model, (x,)) if captured else model, (x,), tmp_path / "model.onnx")
    np.testing.assert_allclose(Exported(tmp_path / "model.onnx")(x.numpy()), get([model(x)]), 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_lrn_is_the_standard_operator_where_that_is_the_same(export, dtype):
    standard = [{}, {"size": 3, "convention": "alexnet", "k": 2.0}, {"axis": -1}, {"axis": 0, "size": 9}]
    others = [{"size": 4}, {"size": 2, "convention": "onnx"}, {"size": 2**31 - 2, "axis": 0}, {"beta": -0.3}]
    others += [{"k": 0.0}, {"alpha": 0.0, "k": 3.0}]
    cases = [("lrn", {"alpha": 0.7} | options) for options in standard + others]
    exported = export(Calls(on(cupyops, cases)), normal((2, 7, 3, 4), dtype))
    assert exported.operators.count("LRN") == (0 if dtype == "float64" else len(standard))
    check(exported, cases, normal((5, 7, 3, 4), dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logsigmoid_keeps_both_tails(export, dtype):
    x = np.array([-np.inf, -1e30, *np.linspace(-80, 80, 321), 1e30, np.inf, np.nan], dtype)
    (y,) = export(layers.LogSigmoid(), x[:4])(x)
    assert_close(y, oracles.logsigmoid(x), dtype, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_losses(export, dtype):
    settings = [
        ("smooth_l1_loss", {"beta": 0.3}),
        ("smooth_l1_loss", {"beta": 0.0}),
        ("huber_loss", {"delta": 0.7}),
    ]
    cases = [
        (name, options | {"reduction": r}) for name, options in settings for r in ("none", "sum", "mean")
    ]
    target, weight = np.array([0.1, np.nan, -1], dtype), np.array([2, 0, 0.3], dtype)

    def weighted(library):
        calls = [lambda x, t, w, f=f: f(x, t, weight=w) for f in on(library, cases)]
        return [*calls, lambda x, t, w: library.huber_loss(x, 0.1, weight=0.3)]

    x = normal((6, 3), dtype)
    results = export(Calls(weighted(cupyops)), x[:2], target, weight)(x, target, weight)
    for result, oracle in zip(results, weighted(oracles), strict=True):
        assert_close(result, oracle(x, target, weight), dtype)


def test_adders_of_any_geometry_on_images_of_any_size(export):
    options = [
        {"stride": (2, 3), "padding": (1, 4), "dilation": (2, 1)},
        {"padding": "same", "dilation": (1, 3)},
    ]
    cases = [("adder_conv2d", each | {"groups": 2}) for each in options]
    weight, bias = normal((6, 2, 3, 2), seed=1), normal(6, seed=2)
    exported = export(Calls(on(cupyops, cases)), normal((2, 4, 9, 8)), weight, bias, dynamic=(0, 2, 3))
    for shape in ((3, 4, 12, 7), (1, 4, 3, 1)):
        check(exported, cases, normal(shape), weight, bias)


@pytest.mark.parametrize(("dtype", "wide"), [("float16", "float32"), ("int8", "float64")])
def test_unbatched_signals_and_distances(export, dtype, wide):
    cases = [("adder_conv1d", {"bias": None, "stride": 2, "padding": 1}), ("l1_cdist", {})]
    a, b = normal((3, 4), dtype, scale=9), normal((2, 3, 4), dtype, seed=1, scale=9)
    check(export(Calls(on(cupyops, cases)), a, b, dynamic=()), cases, a, b, dtype=wide)


def test_distances_of_any_number_of_rows(export):
    cases, b = [("l1_cdist", {})], normal((3, 1, 6, 4), seed=1)
    check(
        export(Calls(on(cupyops, cases)), normal((2, 5, 4)), b, dynamic=(0, 1)), cases, normal((7, 1, 4)), b
    )


def on_grid(x, weight, bias, bits, x_range):
    x, weight, levels = oracles.f64(x), oracles.f64(weight), 2**bits - 1
    lowest, highest = x_range or (min(x.min(), 0), max(x.max(), 0))
    step = (highest - lowest) / levels
    points = step * (round(lowest / step if step else 0) + np.arange(levels + 1))
    x_points, weight_points = (points[abs(v[..., None] - points).argmin(-1)] for v in (x, weight))
    lost = (abs(weight) - abs(weight_points)).sum((1, 2, 3))
    return oracles.adder_conv2d(x_points, weight_points, bias - lost, padding=1)


def test_grids_keep_their_rounding(export):
    grids = [(8, None), (3, None), (4, (-1.0, 1.0)), (8, (0.0, 2.5)), (2, (0.0, 0.0))]
    cases = [("adder_conv2d", {"padding": 1, "bits": bits, "x_range": x_range}) for bits, x_range in grids]
    weight, bias = normal((4, 3, 3, 3), seed=1), normal(4, seed=2)
    exported = export(Calls(on(cupyops, cases)), normal((2, 3, 5, 5)), weight, bias)
    x = normal((3, 3, 5, 5), seed=3, scale=2)
    for images in (x, abs(x) + 1, 0 * x):
        for result, grid in zip(exported(images, weight, bias), grids, strict=True):
            assert_close(result, on_grid(images, weight, bias, *grid), "float32")

    x[0, 0, 0, 0], x[1, 0, 0, 0] = np.nan, np.inf
    for result in exported(x, weight, bias):
        assert np.isnan(result[0, :, :2, :2]).all() and not np.isfinite(result[1, :, :2, :2]).any()
        assert np.isfinite(result[2]).all()


def test_a_calibrated_and_fused_model_keeps_its_rounding(export):
    torch.manual_seed(0)
    adder = layers.AdderConv2d(4, 4, 3, padding=1, padding_mode="reflect")
    model, x = nn.Sequential(adder, nn.BatchNorm2d(4, momentum=1), nn.ReLU()), torch.randn(5, 4, 6, 6)
    exact = model(x).detach()
    rounded = layers.calibrate(model.eval(), [x], bits=3)(x).detach()
    assert (rounded - exact).abs().max() > 0.1
    x[4], rounded[4] = math.nan, math.nan
    for each in (model, layers.fuse(model)):
        (y,) = export(each, x[:2].numpy())(x.numpy())
        np.testing.assert_allclose(y, rounded, atol=1e-4)


def test_the_fused_function(export):
    def calls(library):
        return [
            lambda *a, relu=relu: library.adder_conv2d_fused(*a[:4], 1, 1, residual=a[4], relu=relu)
            for relu in (False, True)
        ]

    arrays = list(oracles.example("adder_conv2d_fused", "float16").values())
    arrays = [array for array in arrays if isinstance(array, np.ndarray)]
    results = export(Calls(calls(cupyops)), *arrays, dynamic=())(*arrays)
    for result, oracle in zip(results, calls(oracles), strict=True):
        assert_close(result, oracle(*arrays), "float16")


def test_no_value_in_the_graph_is_near_the_size_of_the_differences(export):
    x, layer = normal((2, 32, 8, 8)), layers.AdderConv2d(32, 64, 3, padding=1)
    exported = export(layer, x, dynamic=())
    assert len(exported.operators) < 200

    model = exported.model
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name)
        for name in {name for node in model.graph.node for name in node.output} - {model.graph.output[0].name}
    )
    values = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    assert max(value.size for value in values) == x.size * math.prod(layer.kernel_size)


def test_errors(export):
    x = normal((2, 3))
    with pytest.raises(Exception, match="cannot export logsigmoid_grad to ONNX"):
        export(Calls([lambda x: cupyops.logsigmoid_grad(1.0, x)]), x)
    with pytest.raises(Exception, match="x has 2 channels"):
        export(layers.AdderConv1d(5, 1, 1), x, dynamic=())
