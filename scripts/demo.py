"""Run each operator at a real network's sizes, check it, and print its speed."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import cupyops

TOLERANCES = {None: 1e-4, 16: 1e-3, 8: 1e-3}  # of the largest result, by the bits


def find_gpu() -> Any:
    """CuPy, if it has a GPU to run on."""
    try:
        import cupy
    except ImportError:
        print(
            "CuPy is not installed (it comes with the extra cuda12 or cuda13): using NumPy at a small size."
        )
        return None
    if not cupy.is_available():
        print("No GPU was found: using NumPy at a small size.")
        return None
    print("Running on", cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    return cupy


def calls(batch: int) -> list[tuple[Callable[..., Any], list[tuple[int, ...]], int]]:
    """Each function, the shapes of its arguments, and how many absolute differences it sums."""
    alexnet, resnet, filters = (4 * batch, 96, 55, 55), (batch, 64, 56, 56), (64, 64, 3, 3)
    points, terms = (128 * batch, 256), batch * 64 * 56 * 56 * 64 * 9
    rows = 2048 * batch
    return [
        (cupyops.lrn, [alexnet], 0),
        (cupyops.lrn_grad, [alexnet, alexnet], 0),
        (cupyops.logsigmoid, [alexnet], 0),
        (cupyops.smooth_l1_loss, [alexnet, alexnet], 0),
        (cupyops.huber_loss, [alexnet, alexnet], 0),
        (partial(cupyops.adder_conv2d, padding=1), [resnet, filters], terms),
        (partial(cupyops.adder_conv2d, padding=1, bits=16), [resnet, filters], terms),
        (partial(cupyops.adder_conv2d, padding=1, bits=8), [resnet, filters], terms),
        (partial(cupyops.adder_conv2d_grad_input, padding=1), [resnet, resnet, filters], terms),
        (partial(cupyops.adder_conv2d_grad_weight, padding=1), [resnet, resnet, filters], terms),
        (partial(cupyops.adder_conv2d_fused, padding=1), [resnet, filters, (64,), (64,)], terms),
        (cupyops.l1_cdist, [points, points], points[0] ** 2 * 256),
        (partial(cupyops.l1_knn, k=10), [points, (rows, 256)], points[0] * rows * 256),
    ]


def first(results: Any) -> Any:
    return results[0] if isinstance(results, tuple) else results


def main() -> None:
    cupy = find_gpu()
    xp, batch, repeats = (cupy, 32, 20) if cupy else (np, 1, 1)
    to_host, wait = (cupy.asnumpy, cupy.cuda.Device().synchronize) if cupy else (np.asarray, lambda: None)
    rng = np.random.default_rng(0)

    for (function, shapes, terms), (_, small_shapes, _) in zip(calls(batch), calls(1), strict=True):
        bits = getattr(function, "keywords", {}).get("bits")
        name = getattr(function, "func", function).__name__ + (f", {bits} bits" if bits else "")

        # The check is against NumPy in float64, at a batch that a CPU can manage.
        small = [rng.standard_normal(shape, np.float32) for shape in small_shapes]
        expected = first(function(*(array.astype(np.float64) for array in small)))
        error = (
            np.abs(to_host(first(function(*map(xp.asarray, small)))) - expected).max()
            / np.abs(expected).max()
        )
        if not error < TOLERANCES[bits]:
            raise SystemExit(f"{name} is wrong: its relative error is {error:.1e}")

        arrays = [xp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]
        moved = sum(array.nbytes for array in (*arrays, first(function(*arrays))))  # a first call compiles
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            function(*arrays)
        wait()
        seconds = (time.perf_counter() - start) / repeats
        speed = f"{terms / seconds / 1e9:8.1f} G terms/s" if terms else f"{moved / seconds / 1e9:8.1f} GB/s"
        print(f"{name:25}{shapes[0]!s:19}error {error:.0e} {seconds * 1e3:9.3f} ms {speed}")


if __name__ == "__main__":
    main()
