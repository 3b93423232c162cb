"""Launches of cuda/l1/search/select.cu and sort.cu. Their arrays are dense, with a row for each query."""

from cupyops._arrays import Array
from cupyops._plan.gpu import WARP
from cupyops._plan.integers import ceil_div, next_power_of_two
from cupyops._plan.launches import Kernel, Planner, template
from cupyops._plan.structs import divisors, ints, pack

MOST_THREADS = 512
DIGIT_BITS = 8
ITEMS = 8  # that a thread loads together
SORTED_TILE = 2048  # pairs in shared memory


def key_type(distances: Array) -> str:
    return f"uint{8 * distances.itemsize}"


def _threads(wanted: int) -> int:
    return min(max(next_power_of_two(wanted), WARP), MOST_THREADS)


def select(
    planner: Planner,
    best: Array | None,
    indices: Array,
    keys: Array,
    *,
    bits: int | None = None,
    first_row: int = 0,
    runs: Array | None = None,
    rows: int = 0,
) -> None:
    """Keep the least of the `keys`, which by default may have any `bits` but the sign.

    They belong to chosen `runs` among `rows`, or else to the rows from `first_row`; the results then hold the
    least of the rows before.
    """
    (queries, count), k = keys.shape, indices.shape[1]
    kept, bits = min(first_row, k), bits or 8 * keys.itemsize - 1
    fields = {
        "k": k,
        "kept": kept,
        "count": count,
        "bits": bits,
        "first_row": first_row,
        "run_shift": (count // k).bit_length() - 1 if runs else 0,
        "rows": rows,
    }
    kernel = Kernel("l1/search/select.cu", template("select_least", key_type(keys), indices.dtype, kept > 0))
    gpu = planner.gpu
    threads = _threads(
        ceil_div(kept + count, gpu.tuning.search.thread_keys if queries > gpu.multiprocessors else ITEMS)
    )
    shared = 4 * (2 * WARP + ceil_div(bits, DIGIT_BITS) * 2**DIGIT_BITS)
    struct = pack({name: ints(value) for name, value in fields.items()})
    planner.launch(kernel, queries, threads, shared, struct, best, indices, keys, runs)


def sort(planner: Planner, keys: Array, indices: Array) -> None:
    rows, length = keys.shape
    tile = min(next_power_of_two(length), SORTED_TILE)
    steps, span = [(2, 1)] if length > 1 else [], tile
    while span < length:
        span *= 2
        steps += [(span, span >> halvings) for halvings in range(1, (span // tile).bit_length() + 1)]

    kernel = Kernel("l1/search/sort.cu", template("sort_pairs", key_type(keys), indices.dtype))
    for span, distance in steps:
        # Past the end of a row there is nothing to sort, but a long step's comparisons are numbered there.
        tiles = ceil_div(length if distance < tile else next_power_of_two(length), tile)
        shared = tile * (keys.itemsize + 4) if distance < tile else 0
        struct = pack(
            {
                "length": ints(length),
                "tile": ints(tile),
                "span": ("I", [span]),
                "distance": ("I", [distance]),
                "row_tiles": divisors(tiles),
            }
        )
        planner.launch(kernel, rows * tiles, _threads(tile // 2), shared, struct, keys, indices)
