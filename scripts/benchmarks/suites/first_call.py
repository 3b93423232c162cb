"""An operator's first call in a new process: cold, from the disk cache, and at a new batch size."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

from ..cases import Case, Work
from ..data import Operand
from ..operators import Layer, elementwise
from ..timing import Announce, Timing

MOMENTS = ("cold", "cached", "new batch")


def _time_calls(cache: str, works: list[Work]) -> list[tuple[float, Any]]:
    os.environ.update(CUPY_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")  # the driver keeps a cache too
    import cupy

    timed = []
    for work in works:
        # Uploaded, since making them on the device would load the compiler before the clock starts.
        arrays = [cupy.asarray(array) for array in work.sets(1, host=True)[0]]
        call = work.bind(work.ours)
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        result = call(*arrays)
        cupy.cuda.runtime.deviceSynchronize()
        timed.append((time.perf_counter() - start, result.get()))
    return timed


def _in_new_process(cache: str, works: list[Work]) -> list[Timing]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        timed = pool.submit(_time_calls, cache, works).result()
    for work, (_, result) in zip(works, timed, strict=True):
        work.checker(work.sets(1)[0])(result)
    return [Timing(seconds) for seconds, _ in timed]


@dataclass(frozen=True)
class FirstCall(Case):
    work: Work
    new_batch: Work
    precompiled = False

    def contenders(self) -> dict[str, Any]:
        return dict.fromkeys(MOMENTS)

    def time(self, names: Collection[str], announce: Announce) -> dict[str, Timing]:
        with tempfile.TemporaryDirectory() as cache:
            cold, new_batch = _in_new_process(cache, [self.work, self.new_batch])
            (cached,) = _in_new_process(cache, [self.work])
        return dict(zip(MOMENTS, (cold, cached, new_batch), strict=True))


def _works(batch: int) -> list[Work]:
    x = Operand((batch, 64, 27, 27))
    return [elementwise("lrn", x, size=5), Layer(x.shape, 64).work("forward")]


def cases() -> Iterator[FirstCall]:
    for work, new_batch in zip(_works(32), _works(29), strict=True):
        yield FirstCall(f"first-call/{work.operator}", work, new_batch)
