"""Compile every case in parallel, then time them one after another, printing and saving each as it ends."""

import importlib
import random
import tempfile
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from . import libraries, peers, results
from .cases import Case, Record
from .libraries import Thunk
from .timing import Announce, Timing, describe
from .worker import Lost, Worker

XLA_LIMIT = 20  # seconds to compile a case: most take 2, and some many minutes
STEP_LIMIT = 75  # seconds for any other compile, or for a contender to tune itself and be checked

Cell = tuple[str, str]  # the names of a case and of a contender


def _environment(cache: str) -> dict[str, str]:
    return {
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the others need memory too
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or every process would start a pool of its own
    }


def _names(case: Case, chosen: Collection[str]) -> list[str]:
    left_out = peers.LIBRARY.keys() - chosen
    return [name for name in case.contenders() if peers.kind(name) not in left_out]


def _import(modules: Sequence[str], announce: Announce) -> None:
    for module in modules:
        if libraries.installed(module.partition(".")[0]):
            importlib.import_module(module)


def _compile(call: Thunk, announce: Announce) -> None:
    _import(["torch", "cupy"], announce)  # before the time limit starts
    announce("compile")
    try:
        call()
    except Exception as error:  # it shows again, with its traceback, when its case is timed
        print(f"while compiling: {describe(error)}", flush=True)
    libraries.release_memory()


def compile_all(
    cases: Sequence[Case], chosen: Collection[str], environment: Mapping[str, str], jobs: int
) -> dict[Cell, str]:
    """Fill the disk caches of NVRTC, torch.compile and XLA. Returns the peers that ran out of time."""
    cells = [(case, name) for case in cases if case.precompiled for name in _names(case, chosen)]
    pieces = list(dict.fromkeys(piece for case in cases for piece in case.pieces()))
    random.Random(0).shuffle(pieces)  # neighbours tend to need the same kernel

    def calls(kinds: Collection[str]) -> list[tuple[Cell, Thunk]]:
        found = [(case, name) for case, name in cells if peers.kind(name) in kinds]
        return [((case.name, name), partial(case.run_once, name)) for case, name in found]

    # The networks go last, when the pieces have compiled most of their kernels.
    ours = calls({peers.kind(name) for _, name in cells} - peers.LIBRARY.keys())[::-1]
    by_inductor, by_xla = deque(calls(["compile"])), deque(calls(["xla"]))
    by_nvrtc = deque([*((("", ""), piece) for piece in pieces), *ours])
    too_slow = {}

    def drain(worker: Worker, queue: deque[tuple[Cell, Thunk]], limit: float) -> None:
        with suppress(IndexError):  # another thread may take the last one
            while True:
                cell, call = queue.popleft()
                try:
                    worker.call(partial(_compile, call), limit)
                except Lost as lost:
                    if lost.timed_out and queue is not by_nvrtc:
                        too_slow[cell] = f"compiling gave {lost}"

    def work(index: int) -> None:
        with closing(Worker(environment)) as worker:
            if index % 3 == 0:  # a process's first torch.compile costs as much as ten more
                drain(worker, by_inductor, STEP_LIMIT)
            drain(worker, by_xla, XLA_LIMIT)
            drain(worker, by_nvrtc, STEP_LIMIT)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(work, range(jobs)))
    return too_slow


def _time(case: Case, names: Collection[str], announce: Announce) -> tuple[str, dict[str, Timing]]:
    import torch

    torch.backends.cudnn.benchmark = True  # only here, where cuDNN has the GPU to itself
    timings = case.time(names, announce)
    libraries.release_memory()
    return results.machine(gpu=case.library != "numpy"), timings


def time_case(worker: Worker, case: Case, names: Sequence[str], errors: Mapping[str, str]) -> Record:
    """After a contender takes the process down, the others are all timed again without it."""
    timings = {name: Timing(error=error) for name, error in errors.items()}
    machine = None
    while remaining := [name for name in names if name not in timings]:
        try:
            machine, measured = worker.call(partial(_time, case, remaining), STEP_LIMIT)
            timings |= measured
        except Lost as lost:
            timings |= {name: Timing(error=str(lost)) for name in ([lost.step] if lost.step else remaining)}
    return {"machine": machine, **case.record({name: timings[name] for name in names})}


def _line(name: str, record: Record) -> str:
    cells = [
        f"{contender} {timing['seconds'] * 1e6:.1f}" if "seconds" in timing else f"{contender} FAILED"
        for contender, timing in record["timings"].items()
    ]
    return f"{name}: {', '.join(cells)}"


def run(cases: Sequence[Case], chosen: Collection[str], output: Path, jobs: int) -> results.Results:
    """Returns this run's results, each of which replaces its whole case in `output`."""
    start = time.perf_counter()

    def say(text: str) -> None:
        print(f"[{time.perf_counter() - start:5.1f} s] {text}", flush=True)

    saved, fresh = results.load(output) if output.exists() else {}, {}
    with tempfile.TemporaryDirectory() as cache, closing(Worker(_environment(cache))) as worker:
        with ThreadPoolExecutor(1) as pool:
            if any(case.precompiled for case in cases):  # the timing process makes its slow imports meanwhile
                pool.submit(worker.call, partial(_import, ["torch._inductor.compile_fx", "cupy"]), STEP_LIMIT)
            too_slow = compile_all(cases, chosen, _environment(cache), jobs) if jobs else {}
        say(f"timing {len(cases)} cases, in microseconds")
        for case in cases:
            errors = {name: error for (owner, name), error in too_slow.items() if owner == case.name}
            fresh[case.name] = time_case(worker, case, _names(case, chosen), errors)
            results.save(saved | fresh, output)
            say(_line(case.name, fresh[case.name]))
    return fresh
