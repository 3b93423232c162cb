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
    issue_shares: tuple[float, ...] = (0.8, 0.9, 0.95, 1.0)  # of cycles, with 1, 2, ... warps on a scheduler
    result_chunk: float = 8  # adding a chunk to one of a thread's results
    read: float = 6  # of a chunk from shared memory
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


def _sum_tiles(*tiles: tuple[int, ...]) -> tuple[SumTile, ...]:
    return tuple(SumTile(*tile) for tile in tiles)


_BYTE_TILES = _sum_tiles(
    (8, 1, 2, 2, 12, 3), (8, 1, 1, 4, 8, 4), (8, 1, 4, 1, 4, 4), (8, 2, 2, 2, 8, 3), (4, 2, 1, 4, 8, 4)
)
_WORD_TILES = _sum_tiles((4, 2, 2, 2, 8, 4), (8, 1, 4, 1, 4, 4), (4, 2, 1, 4, 8, 4), (4, 2, 4, 1, 8, 4))
_FLOAT16_TILES = _sum_tiles((8, 1, 1, 4, 8, 3), (4, 1, 4, 1, 6, 4), (4, 1, 2, 2, 8, 4))
_KNOT_TILES = _sum_tiles((8, 1, 2, 2, 8, 3), (8, 1, 4, 1, 4, 3), (8, 1, 1, 4, 4, 3), (4, 1, 2, 2, 8, 4))
_PRODUCT_TILES = (
    ProductTile(2, 1, 2, 4, 1, 4),
    ProductTile(2, 2, 4, 2, 1, 4),
    ProductTile(1, 1, 2, 1, 2, 2),
    ProductTile(1, 1, 1, 1, 4, 2),
    ProductTile(1, 1, 2, 2, 1, 2),
    ProductTile(2, 2, 2, 2, 1, 2),
)


class PackedTuning(NamedTuple):
    streaming_blocks: int = 4  # on a multiprocessor, to survey or pack
    most_segments: int = 12  # of an output's constant
    phase_run_blocks: int = 2  # for each multiprocessor, that take one phase before the next phase starts
    byte_grid: FormatTuning = FormatTuning(
        _BYTE_TILES,
        issue_shares=(0.6, 0.77, 0.88, 1),
        result_chunk=5.49,
        read=4.37,
        copy=3.38,
        stage=280,
        setup=30.6,
        result=0.56,
        launch_cycles=7200,
        memory_share=0.57,
    )
    word_grid: FormatTuning = FormatTuning(
        _WORD_TILES,
        issue_shares=(0.62, 0.84, 0.92, 1),
        result_chunk=5.72,
        read=4.93,
        copy=14.3,
        stage=360,
        setup=47.9,
        result=1.11,
        launch_cycles=12000,
        memory_share=0.64,
    )
    float16_terms: FormatTuning = FormatTuning(
        _FLOAT16_TILES,
        issue_shares=(0.66, 0.92, 0.97, 1),
        result_chunk=9.24,
        read=5.12,
        copy=17.5,
        stage=130,
        setup=45.1,
        result=1.5,
        launch_cycles=19000,
        memory_share=0.47,
    )
    knots: FormatTuning = FormatTuning(
        _KNOT_TILES,
        issue_shares=(0.49, 0.78, 0.93, 1),
        result_chunk=0.76,
        read=3.18,
        copy=32.1,
        stage=4.17,
        setup=42.4,
        result=24.6,
        launch_cycles=13000,
        memory_share=0.5,
    )
    products: ProductTuning = ProductTuning(
        _PRODUCT_TILES,
        issue_shares=(0.47, 0.77, 0.96, 1),
        product=8.14,
        load=16.1,
        stage=13.3,
        setup=820,
        product_store=240,
        launch_cycles=1300,
    )

    # What they compete with. Rates are a multiprocessor's, but memory is the whole GPU's.
    exact_terms_per_cycle: float = 52
    exact_gradient_terms_per_cycle: float = 34
    exact_products_per_cycle: float = 90
    memory_bytes_per_cycle: float = 1600
    launch_cycles: float = 5000
