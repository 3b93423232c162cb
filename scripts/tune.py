"""Time every launch that the adder's planner chooses among, and print how far its choice is from the best.

The layers are those of ResNet-20, -18 and -50, in float32 and both layouts, on the current GPU. Where the
choice is poor, adjust that architecture's record in cupyops/_plan/tuning.py.
"""

import argparse
import json
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, product, repeat
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from benchmarks.operators import Layer
from benchmarks.suites.adder import resnet_layers
from benchmarks.timing import Contender, measure

import cupyops
from cupyops._arrays import Array, dense
from cupyops._kernels.l1 import costs
from cupyops._kernels.planning import make_plan
from cupyops._plan.gpu import Gpu
from cupyops._plan.launches import Plan

FUNCTIONS = ("adder_conv2d", "adder_conv2d_grad_input", "adder_conv2d_grad_weight")
LAYOUTS = {"channels-first": (0, 1, 2, 3), "channels-last": (0, 2, 3, 1)}
ROTATION_BYTES, MOST_SETS = 400 * 2**20, 16  # of arguments, so that calls find theirs outside the cache


class Choice(NamedTuple):
    cycles: float  # as estimated
    plan: Plan

    @property
    def name(self) -> str:
        return "; ".join(f"{launch.blocks} blocks of {launch.kernel.name}" for launch in self.plan.launches)


class Case(NamedTuple):
    name: str
    buffers: list[Any]  # descriptions of the arguments and the result
    choices: list[Choice]  # the planner's own first


def describe_case(name: str, gpu: Gpu, function: Callable[..., Any], *arrays: Array, **options: Any) -> Case:
    """Plan a public call once for each choice that its planner has."""
    with mock.patch(f"{function.__module__}.call") as call:
        function(*arrays, **options)
    operator, operands, settings = call.call_args.args[:3]
    results = operator.resolve(operands, settings)
    estimates: list[tuple[float, Any]] = []

    def record(listed: Iterable[tuple[float, Any]]) -> Any:
        estimates.extend(sorted(listed, key=lambda estimate: estimate[0]))
        return estimates[0][1]

    def plan(choose: Callable[[Any], Any]) -> Plan:
        """Only the first choice is forced: with `bits`, the exact kernel's may follow it."""
        choosers = chain([choose], repeat(costs.quickest))
        with mock.patch.object(costs, "quickest", lambda listed: next(choosers)(listed)):
            return make_plan(operator, operands, settings, results, gpu)

    only = plan(record)
    choices = [Choice(cycles, plan(lambda _, forced=forced: forced)) for cycles, forced in estimates]  # type: ignore[misc]
    return Case(name, [*operands, *results], choices or [Choice(0, only)])


def layer_cases(gpu: Gpu, layers: Iterable[Layer], bits: int | None = None) -> list[Case]:
    cases = []
    for layer, layout, function in product(layers, LAYOUTS, FUNCTIONS):
        g, x = (dense(shape, "float32", LAYOUTS[layout]) for shape in (layer.output_shape, layer.shape))
        arrays = (g, x, dense(layer.weight_shape, "float32"))[function == FUNCTIONS[0] :]
        name, options = f"{layer} {layout} {function}", {"stride": layer.stride, "padding": layer.kernel // 2}
        cases.append(describe_case(name, gpu, getattr(cupyops, function), *arrays, **options, bits=bits))
    return cases


def resnet_cases(gpu: Gpu, bits: int | None = None) -> list[Case]:
    return layer_cases(
        gpu, dict.fromkeys(layer for depth in (20, 18, 50) for layer in resnet_layers(depth)), bits
    )


def time_plans(buffers: Sequence[Any], plans: Sequence[Plan], budget: float) -> list[float]:
    """The seconds of each, on the same random arrays."""
    from cupyops._runtime.program import Program, cupy, current_device

    def noise(array: Array) -> Any:
        block = np.random.default_rng(array.size).standard_normal(2**14 + 4).astype(array.dtype)
        return cupy.tile(cupy.asarray(block.view(np.uint64)), array.size // block.size + 1)

    count = min(MOST_SETS, ROTATION_BYTES // sum(array.nbytes for array in buffers if array) + 1)
    first = [array and noise(array) for array in buffers]
    sets = [[None if array is None else array.copy() for array in first] for _ in range(count)]
    workspace = cupy.cuda.alloc(max(plan.workspace for plan in plans))

    def contender(plan: Plan) -> Contender:
        program = Program(plan, current_device())
        return Contender(lambda *arrays: program.run(list(arrays), workspace.ptr, None), sets)

    timings = measure({str(i): contender(plan) for i, plan in enumerate(plans)}, budget).values()
    if errors := [timing.error for timing in timings if timing.error]:
        raise RuntimeError(errors[0])
    return [timing.seconds or 0 for timing in timings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only the cases whose name holds this")
    parser.add_argument("--bits", type=int, choices=(8, 16), help="time the launches of fewer bits")
    parser.add_argument("--budget", type=float, default=0.005, help="seconds for timing one launch")
    parser.add_argument("--save", type=Path, help="write each launch's estimate and time, as JSON lines")
    arguments = parser.parse_args()

    from cupyops._runtime import compiler
    from cupyops._runtime.program import current_device

    device = current_device()
    every = resnet_cases(compiler.describe_gpu(device), arguments.bits)
    cases = [case for case in every if arguments.match in case.name]
    if not cases:
        parser.error(f"no case's name holds {arguments.match!r}")
    kernels = {launch.kernel for case in cases for choice in case.choices for launch in choice.plan.launches}
    with ThreadPool() as pool:
        pool.map(lambda kernel: compiler.load(kernel, device), kernels, chunksize=1)

    losses = []
    print(f"{'case':72}{'choices':>8}{'chosen':>11}{'best':>11}{'loss':>8}")
    with open(arguments.save or os.devnull, "w") as saved:
        for case in cases:
            seconds = time_plans(case.buffers, [choice.plan for choice in case.choices], arguments.budget)
            losses.append(seconds[0] / min(seconds) - 1)
            times = f"{seconds[0] * 1e6:8.1f} us{min(seconds) * 1e6:8.1f} us"
            print(f"{case.name:72}{len(seconds):8}{times}{losses[-1]:8.1%}", flush=True)
            for choice, taken in zip(case.choices, seconds, strict=True):
                row = {"case": case.name, "launch": choice.name, "cycles": choice.cycles, "seconds": taken}
                print(json.dumps(row), file=saved, flush=True)
    print(f"The choice loses {statistics.mean(losses):.1%} on average, and {max(losses):.1%} at worst.")


if __name__ == "__main__":
    main()
