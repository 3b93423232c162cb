"""LRN on feature maps of real photographs, at AlexNet's sizes, against PyTorch and ONNX Runtime."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_sample_images

from cupyops import lrn, lrn_grad
from tests import oracles
from tests.oracles import assert_close, channels_last, normal, run

ALEXNET = {"size": 5, "alpha": 1e-4, "beta": 0.75, "k": 2.0}


def patches(x, size, stride):
    return sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]


def convolve(x, filters, size, stride):
    """A convolution with random filters that keep the scale of the pixels, then a ReLU."""
    weight = normal((filters, x.shape[1], size, size), scale=(2 / x.shape[1]) ** 0.5 / size)
    y = np.tensordot(patches(x, size, stride), weight, ((1, 4, 5), (1, 2, 3)))
    return np.maximum(y, 0).transpose(0, 3, 1, 2).copy()


@pytest.fixture(scope="module", params=[(2, 96, 55, 55), (2, 256, 27, 27)], ids=["conv1", "conv2"])
def features(request):
    photographs = np.stack(load_sample_images().images)[:, 100:327, 200:427].astype(np.float32)
    x = convolve((photographs - photographs.mean()).transpose(0, 3, 1, 2), 96, 11, 4)
    if x.shape != request.param:
        pooled = patches(x, 3, 2).max((4, 5))
        x = convolve(np.pad(pooled, [(0, 0), (0, 0), (2, 2), (2, 2)]), 256, 5, 1)
    assert x.shape == request.param
    return x


@pytest.mark.parametrize("layout", [np.asarray, channels_last], ids=["channels_first", "channels_last"])
def test_against_pytorch(backend, features, layout):
    torch = pytest.importorskip("torch")
    g = normal(features.shape, seed=1)
    tensor = torch.tensor(features, dtype=torch.float64, requires_grad=True)
    expected = torch.nn.functional.local_response_norm(tensor, **ALEXNET)
    expected.backward(torch.tensor(g, dtype=torch.float64))
    assert_close(run(backend, lrn, layout(features), **ALEXNET), expected.detach().numpy(), np.float32)
    exact = oracles.lrn_grad(g, features, **ALEXNET)._replace(value=tensor.grad.numpy())
    assert_close(run(backend, lrn_grad, layout(g), layout(features), **ALEXNET), exact, np.float32)


def test_against_onnx_runtime(backend, features):
    onnxruntime, parser = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.parser")
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 13]>
        normalise (float[N, C, H, W] x) => (float[N, C, H, W] y) {
            y = LRN <size = 5, alpha = 0.0001, beta = 0.75, bias = 2.0> (x)
        }
    """)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (expected,) = session.run(None, {"x": features})
    assert_close(run(backend, lrn, features, **ALEXNET, convention="onnx"), expected, np.float32)
