"""The grid of a forward pass at 2 to 8 bits: cuda/l1/packed/survey.cu and round.cu."""

from typing import NamedTuple

from cupyops._arrays import PACK_BYTES, Array, dense, like
from cupyops._kernels.pointwise import as_layout
from cupyops._plan.gpu import WARP
from cupyops._plan.integers import ceil_div
from cupyops._plan.launches import Kernel, Planner, template
from cupyops._plan.structs import Struct, ints, longs, pack, reals

THREADS, SURVEY_UNROLL = 256, 4
SCRATCH_BYTES = 8 * THREADS // WARP


class Grid(NamedTuple):
    levels: int = 0
    limits: tuple[float, float] = (0.0, 0.0)
    surveys: Array | None = None  # which replace the limits

    @property
    def fields(self) -> Struct:
        return {
            "lowest": reals("float64", self.limits[0]),
            "highest": reals("float64", self.limits[1]),
            "levels": ints(self.levels),
            "surveys": ints(self.surveys.shape[0] if self.surveys else 0),
        }


def find_grid(planner: Planner, x: Array, dtype: str, bits: int, limits: tuple[float, float] | None) -> Grid:
    """Without `limits`, it launches a survey of `x`, which must then be dense."""
    if limits:
        return Grid(2**bits - 1, limits)
    width = PACK_BYTES // x.itemsize
    width = 1 if x.size % width or x.misalignment else width
    blocks = _blocks(planner, ceil_div(x.size // width, SURVEY_UNROLL))
    surveys = planner.temporary(dense((blocks, 2), dtype))
    kernel = Kernel("l1/packed/survey.cu", template("survey", dtype, x.dtype, width))
    planner.launch(
        kernel, blocks, THREADS, SCRATCH_BYTES, pack({"packs": longs(x.size // width)}), surveys, x
    )
    return Grid(2**bits - 1, surveys=surveys)


def round_operands(
    planner: Planner, grid: Grid, dtype: str, x: Array, weight: Array, bias: Array | None
) -> tuple[Array, Array, Array]:
    """The arguments for which the exact kernels give the grid's result."""
    x, weight = as_layout(planner, x, like(x, dtype)), as_layout(planner, weight, dense(weight.shape, dtype))
    filters = weight.shape[0]
    new_x, new_weight, new_bias = (
        planner.temporary(layout)
        for layout in (like(x, dtype), like(weight, dtype), dense((filters,), dtype))
    )
    struct = pack(
        {
            "range": grid.fields,
            "size": longs(x.size),
            "filters": longs(filters),
            "filter_size": longs(weight.size // filters),
            "bias_stride": longs(bias.strides[0] if bias else 0),
        }
    )
    name = template("round_operands", dtype, x.dtype, weight.dtype, bias.dtype if bias else dtype)
    arrays = new_x, new_weight, new_bias, x, weight, bias, grid.surveys
    blocks = _blocks(planner, max(x.size, filters * WARP))
    planner.launch(Kernel("l1/packed/round.cu", name), blocks, THREADS, SCRATCH_BYTES, struct, *arrays)
    return new_x, new_weight, new_bias


def _blocks(planner: Planner, threads: int) -> int:
    most = planner.gpu.tuning.packed.streaming_blocks * planner.gpu.multiprocessors
    return max(1, min(ceil_div(threads, THREADS), most))
