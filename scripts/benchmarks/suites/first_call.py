"""An operator's first call in a new process: cold, from the disk cache, and at a new batch size."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from ..cases import Record, Work, record
from ..data import Operand
from ..libraries import Thunk
from ..operators import Layer, elementwise, loss
from ..timing import Timing


def _time_calls(cache: str, works: list[Work]) -> list[float]:
    os.environ.update(CUPY_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")  # the driver keeps a cache too
    import cupy

    seconds = []
    for work in works:
        # Uploaded, since making them on the device would load the compiler before the clock starts.
        arrays = [cupy.asarray(array) for array in work.sets(1, host=True)[0]]
        call = work.bind(work.ours)
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        call(*arrays)
        cupy.cuda.runtime.deviceSynchronize()
        seconds.append(time.perf_counter() - start)
    return seconds


def _in_new_process(cache: str, works: list[Work]) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_time_calls, cache, works).result()


@dataclass(frozen=True)
class FirstCall:
    name: str
    work: Work
    new_batch: Work
    library = "cupy"

    def warm_ups(self, chosen_peers: Collection[str]) -> list[Thunk]:
        return []

    def run(self, chosen_peers: Collection[str]) -> Record:
        with tempfile.TemporaryDirectory() as cache:
            cold, new_batch = _in_new_process(cache, [self.work, self.new_batch])
            (cached,) = _in_new_process(cache, [self.work])
        return record({"cold": Timing(cold), "cached": Timing(cached), "new batch": Timing(new_batch)})


def _works(batch: int) -> list[Work]:
    x = Operand((batch, 64, 27, 27))
    memory_bound = [elementwise("lrn", x), elementwise("logsigmoid", x), loss("smooth_l1_loss", x)]
    return [*memory_bound, Layer(x.shape, 64).work("forward")]


def cases() -> Iterator[FirstCall]:
    for work, new_batch in zip(_works(32), _works(29), strict=True):
        yield FirstCall(f"first-call/{work.operator}", work, new_batch)
