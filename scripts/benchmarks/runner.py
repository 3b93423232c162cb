"""Run cases one after another, printing and saving each as it ends."""

import random
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import libraries, results
from .cases import Case, Record, record
from .timing import Timing, describe


def _warm_up(cases: Sequence[Case], peers: Collection[str], jobs: int) -> None:
    """Fill the kernel cache in parallel: NVRTC releases the GIL. A failure shows again when its case runs."""
    calls = [call for case in cases for call in case.warm_ups(peers)]
    random.shuffle(calls)  # neighbours tend to wait for the same kernel
    start = time.perf_counter()
    with ThreadPoolExecutor(jobs) as pool:
        for call in calls:
            pool.submit(call)
    libraries.release_memory()
    print(f"compiled the kernels of {len(calls)} calls in {time.perf_counter() - start:.0f} s", flush=True)


def _line(name: str, result: Record) -> str:
    cells = [
        f"{contender} {timing['seconds'] * 1e6:.1f}"
        if "seconds" in timing
        else f"{contender} FAILED {timing['error']}"
        for contender, timing in result["timings"].items()
    ]
    return "  ".join([name, *cells])


def run(cases: Sequence[Case], peers: Collection[str], output: Path, jobs: int) -> results.Results:
    """Returns this run's results; `output` gets them merged into what it holds."""
    gpu = any(case.library != "numpy" for case in cases)
    machines = {on_gpu: results.machine(on_gpu) for on_gpu in {False, gpu}}
    print(f"{machines[gpu]}; {len(cases)} cases; times in microseconds", flush=True)
    if gpu and jobs:
        _warm_up(cases, peers, jobs)

    saved = results.load(output) if output.exists() else {}
    fresh = {}
    for case in cases:
        try:
            result = case.run(peers)
        except Exception as error:
            result = record({"ours": Timing(error=describe(error))})
        print(_line(case.name, result), flush=True)
        fresh[case.name] = {"machine": machines[case.library != "numpy"], **result}
        results.merge(saved, case.name, fresh[case.name])
        results.save(saved, output)
        if gpu:
            try:
                libraries.load("cupy").run(libraries.release_memory)
            except Exception as error:
                print(f"stopping, as the GPU takes no more work from this process: {describe(error)}")
                break
    return fresh
