"""Plans for the skeleton in cuda/common/pointwise.cuh, and the copies that are built on it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from cupyops import _dtypes
from cupyops._arrays import PACK_BYTES, Array, Operand, Shape, dense, like, merge_axes
from cupyops._plan.gpu import WARP
from cupyops._plan.integers import ceil_div
from cupyops._plan.launches import NARROW_OFFSET, Kernel, Planner, template
from cupyops._plan.structs import divisors, ints, pack, reals

THREADS = 256


class Sum(NamedTuple):
    """A result that is the sum of its elements, times a factor."""

    out: Array
    factor: float


def pointwise(
    planner: Planner,
    function: Kernel,
    dtype: str,
    space: Array,
    results: tuple[Array | Sum | None, Array | None],
    inputs: Sequence[Operand],
    settings: Sequence[float] = (),
) -> None:
    """Apply `function` in the compute type `dtype` to each element of `space`, in its memory order."""
    operands, tuning = [*results, *inputs], planner.gpu.tuning.pointwise
    arrays = {slot: a.broadcast_to(space.shape) for slot, a in enumerate(operands) if isinstance(a, Array)}
    axes = [
        (
            space.shape[axis],
            tuple(arrays[s].strides[axis] if s in arrays else 0 for s in range(len(operands))),
        )
        for axis in space.order
    ]
    axes = (space.size and merge_axes(axes)) or [(space.size, (1,) * len(operands))]
    extents = tuple(extent for extent, _ in axes)
    arrays = {
        s: a._replace(shape=extents, strides=tuple(axis[1][s] for axis in axes)) for s, a in arrays.items()
    }

    total, second = results
    width = PACK_BYTES // max([2, *(array.itemsize for array in arrays.values())])
    gathered = [array for array in arrays.values() if _access(array, width) == "GATHERED"]
    # A small array is done soonest by many threads, each with little to do. A sum wants few blocks.
    fills = space.size // (THREADS * planner.gpu.most_blocks(THREADS))
    if gathered and fills == 0 and not isinstance(total, Sum):
        width = unroll = 1
    elif any(all(array.strides) for array in gathered):
        width, unroll = 1, tuning.thread_elements  # neighbouring threads touch neighbouring elements
    else:
        unroll = tuning.thread_packs
    tile = THREADS * width * (unroll if isinstance(total, Sum) else min(unroll, fills // width + 1))
    # Elements past the last pack get a block of their own, unless that would take a second launch.
    rest = space.size % width if not isinstance(total, Sum) else 0
    blocks = max(1, ceil_div(space.size - rest, tile) + (rest > 0))

    constants = [operand if isinstance(operand, float) else 0.0 for operand in operands]
    kinds = []
    for slot, operand in enumerate(operands):
        if slot in arrays:
            array = arrays[slot]
            kinds.append(template("Operand", array.dtype, slot, _access(array, width), _is_flat(array)))
        elif isinstance(operand, Sum):
            kinds.append(template("Operand", operand.out.dtype, slot, "SUMMED", False))
        else:
            kinds.append(template("Operand", dtype, slot, "ABSENT" if operand is None else "CONSTANT", False))

    first = total.out if isinstance(total, Sum) else total
    if isinstance(total, Sum):
        constants[0] = total.factor
        most = tuning.sum_blocks * planner.gpu.multiprocessors
        blocks = 1 if blocks <= tuning.single_block_tiles else min(blocks, most)
        first = total.out if blocks == 1 else planner.temporary(dense((blocks,), total.out.dtype))

    wide = max([space.size, *(abs(end) for array in arrays.values() for end in array.span)]) > NARROW_OFFSET
    parameters = pack(
        {
            "settings": reals(dtype, *settings, *[0.0] * (4 - len(settings))),
            "constants": reals(dtype, *constants),
            "size": ints(space.size, wide=wide),
            "tile": ints(tile, wide=wide),
            "extents": divisors(*extents, wide=wide),
            "strides": ints(*(steps[slot] for slot in range(len(operands)) for _, steps in axes), wide=wide),
        }
    )
    name = template("pointwise", function.name, dtype, len(axes), width, unroll, *kinds)
    shared = 8 * THREADS // WARP if isinstance(total, Sum) else 0
    planner.launch(
        Kernel(function.file, name, wide), blocks, THREADS, shared, parameters, first, second, *inputs
    )

    if isinstance(total, Sum) and blocks > 1:
        assert first is not None
        pointwise(planner, _SCALE, first.dtype, first, (Sum(total.out, 1.0), None), [first], [1.0])


def _is_flat(array: Array) -> bool:
    return array.strides == dense(array.shape, array.dtype).strides


def _access(array: Array, width: int) -> str:
    aligned = array.misalignment % (width * array.itemsize) == 0
    if width == 1 or (aligned and _is_flat(array)):
        return "PACKED"
    *outer, inner = array.strides
    in_one_row = not outer or array.shape[-1] % width == 0
    if inner == 0 and (in_one_row or not any(outer)):
        return "SPLAT"
    if inner == 1 and in_one_row and aligned and all(stride % width == 0 for stride in outer):
        return "PACKED"
    return "GATHERED"


_SCALE = Kernel("copy.cu", "Scale")


def copy(planner: Planner, out: Array, source: Operand, scale: float = 1.0) -> None:
    """Convert and broadcast `source` into `out`."""
    dtype = _dtypes.widen(
        _dtypes.promote(out.dtype, source.dtype if isinstance(source, Array) else out.dtype)
    )
    pointwise(planner, _SCALE, dtype, out, (out, None), [source], [scale])


def as_layout(planner: Planner, operand: Operand, layout: Array) -> Array:
    """The operand itself if it is a float array of this dense layout, or else a copy that is.

    Kernels store only floats: integers and scalars take the layout's dtype, and floats keep their own.
    """
    if isinstance(operand, Array) and operand.dtype in _dtypes.FLOATS:
        if operand.has_layout_of(layout):
            return operand
        layout = layout._replace(dtype=operand.dtype)
    temporary = planner.temporary(layout)
    copy(planner, temporary, operand)
    return temporary


def as_array(planner: Planner, operand: Operand, shape: Shape, dtype: str) -> Array:
    """The operand broadcast to `shape`; a scalar is first stored, as `dtype`."""
    array = operand if isinstance(operand, Array) else as_layout(planner, operand, dense((), dtype))
    return array.broadcast_to(shape)


@contextmanager
def written_as(planner: Planner, out: Array, layout: Array | None = None) -> Iterator[Array]:
    """A dense array to write in place of `out`; the layout defaults to `out`'s own without gaps."""
    layout = layout or like(out, out.dtype)
    if out.dtype == layout.dtype and out.has_layout_of(layout):
        yield out
    else:
        temporary = planner.temporary(layout)
        yield temporary
        copy(planner, out, temporary)
