"""Time functions side by side: CUDA-graph replay over rotating buffers, interleaved, the median of each.

With `scripts` on the path, a tuning script is:

    from benchmarks.data import Operand, argument_sets
    from benchmarks.timing import Contender, measure, streaming_limit

    x = Operand((128, 96, 55, 55), "float16")
    ours = Contender(cupyops.lrn, argument_sets([x]))
    print(measure({"ours": ours, "limit": streaming_limit(2 * x.nbytes)}))
"""

import functools
import math
import statistics
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from . import checks, libraries
from .data import MAX_SETS, Operand, argument_sets, rotation
from .libraries import Library, Thunk

ROUNDS = 5
MAX_HOST_CALLS = 400


@dataclass(frozen=True)
class Contender:
    function: Callable[..., Any]
    sets: Sequence[Sequence[Any]] = ((),)  # positional arguments, from `argument_sets`; calls take turns
    library: str = "cupy"  # whose arrays the function takes
    wall_clock: bool = False  # count the host's time too, as NumPy always does
    check: Callable[[Any], None] | None = None  # raises if the result for the first of `sets` is wrong
    autotune: bool = True  # whether XLA tries several kernels for each fusion


Builder = Callable[[], Contender]
Announce = Callable[[str], None]  # hears which contender is about to run


@dataclass
class Timing:
    seconds: float | None = None  # for one call
    memory: int | None = None  # peak bytes
    error: str | None = None


def describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _wall_time(library: Library, call: Thunk) -> float:
    start = time.perf_counter()
    library.run(call)
    return time.perf_counter() - start


def _device_time(replay: Thunk, lead_in: bool) -> float:
    import cupy

    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    if lead_in:
        replay()  # keeps the GPU busy while the host launches the timed replay
    start.record()
    replay()
    end.record()
    end.synchronize()
    return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3


def _prepare(
    contender: Contender, budget: float, graphs: ExitStack
) -> tuple[Callable[[], float], int | None]:
    """Warm a contender up and check it. Returns a function that takes a sample, and a call's peak memory."""
    library = libraries.load(contender.library)
    function = library.jit(contender.function, contender.autotune)
    sets = [[library.adopt(array) for array in arguments] for arguments in contender.sets]
    check = contender.check or (lambda result: None)

    def repeat(calls: int = 1) -> Any:
        # Results are held for a whole turn, or every call would write to one buffer in the cache.
        return deque((function(*sets[i % len(sets)]) for i in reversed(range(calls))), len(sets))[-1]

    with library.own_stream():
        library.run(repeat)
        estimate = _wall_time(library, repeat)
        memory = library.peak_memory(repeat)
        affordable = math.ceil(budget / ROUNDS / estimate)
        if library.has_graphs and not contender.wall_clock:
            calls = min(math.ceil(affordable / 2), MAX_SETS)  # the other half goes to the lead-in
            recorded: list[Any] = []
            replay = graphs.enter_context(library.capture(lambda: recorded.append(repeat(calls))))
            library.run(replay)
            check(recorded.pop())

            def sample() -> float:
                return _device_time(replay, lead_in=estimate < budget / ROUNDS) / calls

            # A call longer than the whole budget is its own average, and is sampled once.
            return functools.cache(sample) if estimate > budget else sample, memory
    check(repeat())
    calls = min(affordable, MAX_HOST_CALLS)

    def wall_time(count: int) -> float:
        return _wall_time(library, lambda: repeat(count))

    if contender.library == "jax" and not contender.wall_clock:
        # The device's share: what further calls add, once dispatch runs ahead of it.
        return lambda: (wall_time(4 * calls) - wall_time(calls)) / (3 * calls), memory
    return lambda: wall_time(calls) / calls, memory


def measure(
    contenders: Mapping[str, Contender | Builder],
    budget: float = 0.02,
    announce: Announce = lambda name: None,
) -> dict[str, Timing]:
    """Time each contender for about `budget` seconds. One that fails gets an `error`; the others go on.

    It raises only when the process can do no more work on the GPU.
    """
    timings = {name: Timing() for name in contenders}
    built, samplers = {}, {}  # a graph points into its contender's arrays
    with ExitStack() as graphs:
        for name, contender in contenders.items():
            announce(name)
            try:
                built[name] = contender if isinstance(contender, Contender) else contender()
                samplers[name], timings[name].memory = _prepare(built[name], budget, graphs)
            except libraries.Unrecoverable:
                raise
            except Exception as error:
                traceback.print_exc()
                timings[name].error = describe(error)
            if timings[name].error:
                libraries.release_memory()
        # Taking turns spreads drift in clocks and temperature over all contenders.
        samples: dict[str, list[float]] = {name: [] for name in samplers}
        for _, name in product(range(ROUNDS), samplers):
            announce(name)
            samples[name].append(samplers[name]())
    for name in samplers:
        timings[name].seconds = statistics.median(samples[name])
    return timings


@functools.cache
def _negate_kernel() -> Any:
    import cupy

    return cupy.RawKernel(Path(__file__).with_name("negate.cu").read_text(), "negate")


def streaming_limit(nbytes: int) -> Contender:
    """A vectorised negation that moves `nbytes`: half of them read, half written."""
    import cupy

    packs, threads = math.ceil(nbytes / 32), 256

    def negate(x: Any) -> Any:
        y = cupy.empty_like(x)
        _negate_kernel()((math.ceil(packs / threads),), (threads,), (x, y, packs))
        return y

    sets = argument_sets([Operand((packs, 4))], rotation(nbytes))
    return Contender(negate, sets, check=lambda y: checks.compare(y, -checks.as_tensor(sets[0][0]), 0))
