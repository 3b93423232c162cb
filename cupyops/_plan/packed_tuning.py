"""The part of a Tuning record for cuda/l1/packed/. Unless a name gives another unit, costs are in cycles."""

from typing import NamedTuple


class SumTile(NamedTuple):
    """`Tile` of cuda/l1/packed/fragments.cuh."""

    rows: int
    quads: int
    pixel_warps: int
    output_warps: int
    chunks: int
    resident: int

    @property
    def pixels(self) -> int:
        return 8 * self.rows * self.pixel_warps

    @property
    def outputs(self) -> int:
        return 16 * self.quads * self.output_warps

    @property
    def threads(self) -> int:
        return 32 * self.pixel_warps * self.output_warps


class ProductTile(NamedTuple):
    """`ProductTile` of cuda/l1/packed/weight_gradient.cu."""

    m: int
    n: int
    m_warps: int
    n_warps: int
    teams: int
    steps: int

    @property
    def filters(self) -> int:
        return 16 * self.m * self.m_warps

    @property
    def channels(self) -> int:
        return 16 * self.n * self.n_warps

    @property
    def positions(self) -> int:
        return 16 * self.steps * self.teams

    @property
    def threads(self) -> int:
        return 32 * self.m_warps * self.n_warps * self.teams


class FormatTuning(NamedTuple):
    """A warp's costs in one format. With no tiles, the format is not used."""

    tiles: tuple[SumTile, ...] = ()
    result_chunk: float = 8  # adding a chunk to one of a thread's results
    row_read: float = 2  # reading a chunk of one of its pixels
    quad_read: float = 8  # and of four outputs
    copy: float = 8  # of a chunk to shared memory
    stage: float = 100
    setup: float = 500
    result: float = 6
    launch_cycles: float = 12000  # of packing, the sum and any gated kernel
    memory_share: float = 0.6  # of the time to move all bytes, that summing does not hide


class ProductTuning(NamedTuple):
    """A warp's costs in the weight gradient. With no tiles, the exact kernels are used."""

    tiles: tuple[ProductTile, ...] = ()
    spare_registers: int = 40  # besides the sums and the loads in flight
    issue_shares: tuple[float, ...] = (0.5, 0.8, 0.95, 1.0)  # of cycles, with 1, 2, ... warps on a scheduler
    product: float = 13  # of 16 x 16 x 16
    load: float = 5  # of a value
    stage: float = 100
    setup: float = 1000
    product_store: float = 100
    launch_cycles: float = 4000


_INTEGER_TILES = (
    SumTile(8, 2, 2, 2, 4, 4),
    SumTile(8, 2, 2, 2, 8, 3),
    SumTile(8, 2, 4, 1, 4, 3),
    SumTile(8, 1, 2, 2, 8, 4),
    SumTile(8, 1, 2, 2, 12, 3),
    SumTile(8, 1, 1, 4, 8, 4),
    SumTile(8, 1, 4, 1, 4, 4),
    SumTile(4, 2, 2, 2, 8, 4),
    SumTile(4, 2, 4, 1, 8, 4),
    SumTile(4, 1, 4, 1, 4, 7),
    SumTile(4, 1, 4, 1, 9, 5),
    SumTile(4, 1, 2, 2, 8, 6),
    SumTile(8, 2, 1, 4, 8, 3),
    SumTile(4, 2, 1, 4, 8, 4),
)
_FLOAT16_TILES = (
    SumTile(8, 1, 2, 2, 8, 3),
    SumTile(8, 1, 1, 4, 8, 3),
    SumTile(8, 1, 4, 1, 6, 3),
    SumTile(4, 2, 2, 2, 8, 3),
    SumTile(4, 2, 4, 1, 8, 3),
    SumTile(4, 1, 4, 1, 6, 4),
    SumTile(4, 1, 2, 2, 8, 4),
)
_KNOT_TILES = (
    SumTile(8, 1, 2, 2, 8, 2),
    SumTile(8, 1, 2, 2, 4, 3),
    SumTile(8, 1, 4, 1, 6, 2),
    SumTile(8, 1, 4, 1, 4, 3),
    SumTile(8, 1, 2, 2, 8, 3),
    SumTile(8, 1, 1, 4, 4, 3),
    SumTile(8, 1, 2, 4, 8, 1),
    SumTile(8, 1, 4, 2, 8, 1),
    SumTile(4, 2, 4, 1, 8, 2),
    SumTile(4, 1, 4, 1, 6, 4),
    SumTile(4, 1, 2, 2, 8, 4),
    SumTile(4, 1, 4, 2, 8, 2),
    SumTile(4, 1, 4, 2, 4, 2),
)
_PRODUCT_TILES = (
    ProductTile(1, 1, 1, 1, 4, 1),
    ProductTile(1, 1, 1, 1, 4, 2),
    ProductTile(1, 1, 2, 1, 2, 2),
    ProductTile(1, 1, 2, 2, 1, 2),
    ProductTile(2, 1, 2, 2, 1, 2),
    ProductTile(2, 2, 2, 2, 1, 2),
    ProductTile(2, 2, 2, 2, 2, 2),
    ProductTile(2, 1, 2, 4, 1, 2),
    ProductTile(2, 1, 2, 4, 1, 4),
    ProductTile(2, 2, 4, 2, 1, 2),
    ProductTile(2, 2, 4, 2, 1, 4),
    ProductTile(2, 4, 4, 2, 1, 2),
    ProductTile(4, 4, 4, 2, 1, 2),
)


class PackedTuning(NamedTuple):
    streaming_blocks: int = 4  # on a multiprocessor, to survey or pack
    most_segments: int = 12  # of an output's constant
    issue_shares: tuple[float, ...] = (0.8, 0.95, 1.0)  # of cycles, with 1, 2, ... warps on a scheduler
    byte_grid: FormatTuning = FormatTuning(_INTEGER_TILES)
    word_grid: FormatTuning = FormatTuning(_INTEGER_TILES, result_chunk=17)
    float16_terms: FormatTuning = FormatTuning(_FLOAT16_TILES, result_chunk=12)
    knots: FormatTuning = FormatTuning(_KNOT_TILES, result_chunk=2.5, result=20)
    products: ProductTuning = ProductTuning(_PRODUCT_TILES)

    # What they compete with. Rates are a multiprocessor's, but memory is the whole GPU's.
    exact_terms_per_cycle: float = 52
    exact_gradient_terms_per_cycle: float = 34
    exact_products_per_cycle: float = 90
    memory_bytes_per_cycle: float = 1600
    launch_cycles: float = 5000
