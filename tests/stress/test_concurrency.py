"""Threads and processes, each starting with nothing compiled."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cupyops
from tests.oracles import assert_right, each, example, place
from tests.stress import FAMILIES

pytestmark = [pytest.mark.gpu, pytest.mark.stress]
cupy = pytest.importorskip("cupy")


def call_every_family(seed, rounds=1):
    with cupy.cuda.Stream(non_blocking=True):
        for name in FAMILIES[seed % 2 :] + FAMILIES[: seed % 2]:  # some wait for one kernel, some for another
            function, arguments = getattr(cupyops, name), example(name, seed=seed)
            placed = place(cupy.asarray, arguments)
            for results in [function(**placed) for _ in range(rounds)]:
                assert_right(tuple(result.get() for result in each(results)), function, **arguments)


def call_from_eight_threads():
    barrier = threading.Barrier(8)

    def work(seed):
        barrier.wait()
        call_every_family(seed, rounds=20)

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def run_at_once(calls, cache):
    """Make each call of this module in a process of its own, with one kernel cache for all."""

    def run(call):
        return subprocess.run(
            [sys.executable, "-c", f"from {__name__} import *; {call}"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"CUPY_CACHE_DIR": str(cache)},
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )

    with ThreadPoolExecutor(len(calls)) as threads:
        for done in threads.map(run, calls):
            assert done.returncode == 0, done.stderr


def test_eight_threads_on_eight_streams(tmp_path):
    run_at_once(["call_from_eight_threads()"], tmp_path)


def test_processes_fill_one_cold_cache(tmp_path):
    run_at_once([f"call_every_family({seed})" for seed in range(4)], tmp_path)
    cached = set(tmp_path.iterdir())
    assert cached
    run_at_once(["call_every_family(4)"], tmp_path)
    assert set(tmp_path.iterdir()) == cached
