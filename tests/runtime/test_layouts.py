"""What both Python and C++ describe is compared by name: g++ checks the planner's view of each kernel."""

import struct
from unittest import mock

import pytest

import cupyops
from cupyops._kernels.l1 import costs, formulas
from cupyops._kernels.l1.tiled import ORIGIN_BYTES, Tiled
from cupyops._kernels.l1.weight_direct import choose
from cupyops._kernels.planning import make_plan
from cupyops._operator import NO_SETTINGS
from cupyops._ops.knn.operators import KNN_GRAD
from cupyops._ops.knn.plan import Side
from cupyops._ops.losses.operators import LOSS
from cupyops._plan import structs
from cupyops._plan.launches import Kernel, Planner
from cupyops._runtime.source import CUDA, source
from tests import emulator
from tests.runtime.planning import array, launches, layer_launches


def assert_in_cpp(kernel, conditions, aliases=""):
    asserts = "".join(f'static_assert({condition}, "{condition}");\n' for condition in conditions)
    emulator.build(f'#include "cuda.h"\n{source(kernel, 0)}\n{aliases}\n{asserts}', "-c", "-O0")


def launch_every_file(batch):
    x, last = array(batch, 64, 55, 55), array(batch, 64, 55, 55, last=True)
    launches(cupyops.logsigmoid, x)
    launches(cupyops.smooth_l1_loss, x, last)
    for images, size in ((x, 5), (last, 5), (x, 31), (array(batch, 256, 28, 28), 301)):
        launches(cupyops.lrn, images, size)
    for groups in (1, 64):
        layer_launches(x.shape, 64, groups=groups)
    weight = array(64, 64, 3, 3)
    for bits in (16, 8):
        launches(cupyops.adder_conv2d, last, weight, padding=1, bits=bits)
        launches(cupyops.adder_conv2d_grad_weight, last, last, weight, padding=1, bits=bits)
    launches(cupyops.adder_conv2d, x, array(64, 1, 3, 3), groups=64, bits=8)
    make_plan(LOSS.anticipation.rescale, (array(), x), NO_SETTINGS, [x], emulator.H100)
    rows, indices = array(batch, 64), array(batch, 5, dtype="int64")
    launches(cupyops.l1_knn, rows, rows, 5)
    make_plan(KNN_GRAD, (array(batch, 5), indices, rows, rows), Side(of_data=True), [rows], emulator.H100)


def named_parameters():
    """For a kernel of each name, the fields that were packed for it."""
    found, members, flatten = {}, [], structs.flatten

    def record_member(member, path=""):
        members.extend([] if path else [member])
        return flatten(member, path)

    def record_launch(planner, kernel, *_):
        found[kernel.file, kernel.name.split("<")[0], kernel.wide] = kernel, members.copy()
        members.clear()

    with (
        mock.patch.object(structs, "flatten", record_member),
        mock.patch.object(Planner, "launch", record_launch),
    ):
        launch_every_file(batch=32)
        launch_every_file(batch=2**13)  # for 64-bit offsets
    return {"-".join(map(str, key)): value for key, value in found.items()}


PARAMETERS = named_parameters()


def test_every_kernel_file_is_compared():
    files = {path.relative_to(CUDA).as_posix() for path in CUDA.rglob("*.cu")}
    assert {kernel.file for kernel, _ in PARAMETERS.values()} == files


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_have_the_same_names_and_places(name):
    kernel, members = PARAMETERS[name]
    conditions, layout = [], ""
    for path, (code, values) in (field for member in members for field in structs.flatten(member)):
        conditions += [
            f"__builtin_offsetof(Parameters, {path[1:]}) == {struct.calcsize(f'{layout}0{code}')}",
            f"sizeof(Parameters{{}}{path}) == {len(values) * struct.calcsize(code)}",
        ]
        layout += f"{len(values)}{code}"
    aliases = f"""template <class First, class... Rest> First first_of(void (*)(First, Rest...));
        using Parameters = decltype(first_of({kernel.name}));"""
    assert_in_cpp(kernel, [*conditions, f"sizeof(Parameters) == {struct.calcsize(f'{layout}0q')}"], aliases)


def members_of(policy, name):
    for field, value in policy._asdict().items():
        if field == "strip":
            yield from members_of(value, f"{name}::Strip")
            yield f"{name}::Strip::INPUTS == {value.inputs}"
        elif field != "source_step":
            yield f"{name}::{field.upper()} == {int(value) if isinstance(value, bool) else value}"


def sizes_of(choice):
    """Of shared memory, which the planner works out for itself."""
    policy = choice.policy.name
    if isinstance(choice, Tiled):
        yield f"{policy}::STAGE_SIZE == {choice.stage_size} && sizeof(Origin) == {ORIGIN_BYTES}"
        results = (choice.shared() - ORIGIN_BYTES * choice.strips) // choice.problem.itemsize
        yield f"greatest(2 * {policy}::STAGE_SIZE, {policy}::Results::SIZE) == {results}"
    elif policy.startswith("WeightTile"):
        yield f"Buffer<{policy}, {choice.problem.types()}>::SIZE <= {choice.stage_size}"
        yield f"{policy}::SLICES == {choice.slices} && {policy}::STRIPS == {choice.strips}"
    elif policy.startswith("WeightDirect"):
        yield f"{policy}::SHARED_SIZE == {choice.shared_size}"


@pytest.mark.parametrize("kind", ["tiled", "direct", "weight_tiled", "weight_direct"])
def test_policies_have_the_same_members_and_sizes(kind, monkeypatch):
    choices = []

    def record(estimates):
        listed = [choice for _, choice in estimates]
        choices.extend(listed)
        return listed[0]

    monkeypatch.setattr(costs, "quickest", record)
    monkeypatch.setattr("cupyops._kernels.l1.weight_direct.choose", lambda *a: record([(0, choose(*a))]))
    for channels, kernel, stride, groups in ((3, 7, 2, 1), (64, 3, 1, 1), (64, 1, 2, 1), (64, 5, 1, 64)):
        layer_launches((8, channels, 16, 24), 64, kernel, stride, groups, last=kernel == 5)
    conditions = {
        condition
        for choice in choices
        if type(choice).__module__.endswith(f".{kind}")
        for condition in (*members_of(choice.policy, choice.policy.name), *sizes_of(choice))
    }
    assert conditions
    assert_in_cpp(Kernel(f"l1/{kind}.cu", ""), sorted(conditions))


def test_formulas_know_which_arithmetic_is_anchored():
    listed = [value for value in vars(formulas).values() if isinstance(value, formulas.Formula)]
    conditions = [
        f"{f.arithmetic}{'' if 'Byte' in f.arithmetic else '<float>'}::ANCHORED == {f.anchored:d}"
        for f in listed
    ]
    assert_in_cpp(Kernel("l1/arithmetic.cuh", ""), conditions)


def test_a_wrong_condition_fails():
    with pytest.raises(AssertionError, match="WARP == 31"):
        assert_in_cpp(Kernel("common/indexing.cuh", ""), ["WARP == 31"])
