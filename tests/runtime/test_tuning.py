"""Each architecture gets plans that suit it, and scripts/tune.py sees every choice."""

import pytest
import tune
from benchmarks.operators import Layer
from benchmarks.suites.adder import resnet_layers

from cupyops._kernels.l1.loaders import THREADS
from tests.emulator import H100, T4
from tests.runtime.planning import layer_launches, layer_plans


@pytest.mark.parametrize(
    ("architecture", "tensor_cores"),
    [(75, False), (80, True), (86, False), (89, False), (90, True), (100, True), (120, False), (121, False)],
)
def test_the_weight_gradient_takes_tensor_cores_only_where_tf32_is_fast(architecture, tensor_cores):
    gpu = H100._replace(architecture=architecture)
    case = tune.layer_cases(gpu, [Layer((32, 64, 56, 56), 64)])[-1]
    assert all(f", {str(tensor_cores).lower()}, 3>, float32" in choice.name for choice in case.choices)


def test_two_tiles_of_a_resnet_fit_on_a_t4s_multiprocessor():
    """But for the input gradient of a strided 1x1 layer, where the tile of results alone takes half."""
    for layer in (*resnet_layers(20), *resnet_layers(50)):
        if layer.kernel < layer.stride:
            continue
        launches = layer_launches(layer.shape, layer.filters, layer.kernel, layer.stride, gpu=T4)
        shared = [launch.shared for launch in launches if launch.kernel.file == "l1/tiled.cu"]
        assert 2 * max(shared) <= T4.shared_per_multiprocessor
    assert T4.most_blocks(THREADS) == 8 * T4.multiprocessors


def test_tune_lists_the_planners_own_choice_first_and_then_the_others():
    forward, grad_input, *_ = tune.layer_cases(H100, [Layer((8, 64, 14, 14), 64)])
    for case, plan in zip((forward, grad_input), layer_plans((8, 64, 14, 14), 64), strict=False):
        assert case.choices[0].plan == plan
        assert len({choice.plan for choice in case.choices}) == len(case.choices) > 5
