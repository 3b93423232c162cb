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
    """A warp's costs in one format. They are fitted together, so none is a measurement by itself."""

    tiles: tuple[SumTile, ...]  # with none, the format is not used
    issue_shares: tuple[float, ...]  # of cycles, with 1, 2, ... blocks resident
    result_chunk: float  # adding a chunk to one of a thread's results
    read: float  # of a chunk from shared memory
    copy: float  # of a chunk to shared memory
    stage: float
    setup: float
    result: float
    launch_cycles: float  # of packing, the sum and any gated kernel
    memory_share: float  # of the time to move all bytes, that summing does not hide


class ProductTuning(NamedTuple):
    """The same for the weight gradient."""

    tiles: tuple[ProductTile, ...]
    issue_shares: tuple[float, ...]  # of cycles, with 1, 2, ... warps on a scheduler
    product: float  # of 16 x 16 x 16
    load: float  # of a value
    stage: float
    setup: float
    product_store: float
    launch_cycles: float
    spare_registers: int = 40  # besides the sums and the loads in flight
    least_registers: int = 128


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
    phase_run_blocks: int = 64  # that take one phase at a time, where phases share sectors
    shared_sector_cycles: float = 85  # for each result there
    byte_grid: FormatTuning = FormatTuning(
        _BYTE_TILES,
        issue_shares=(0.58, 0.79, 0.89, 1),
        result_chunk=5.37,
        read=5.37,
        copy=2.55,
        stage=280,
        setup=25.7,
        result=0.53,
        launch_cycles=11000,
        memory_share=0.53,
    )
    word_grid: FormatTuning = FormatTuning(
        _WORD_TILES,
        issue_shares=(0.58, 0.83, 0.91, 1),
        result_chunk=6.02,
        read=5.05,
        copy=21.1,
        stage=280,
        setup=39.5,
        result=0.96,
        launch_cycles=14000,
        memory_share=0.58,
    )
    float16_terms: FormatTuning = FormatTuning(
        _FLOAT16_TILES,
        issue_shares=(0.55, 0.83, 0.9, 1),
        result_chunk=7.24,
        read=8.74,
        copy=20,
        stage=130,
        setup=230,
        result=1.79,
        launch_cycles=14000,
        memory_share=0.41,
    )
    knots: FormatTuning = FormatTuning(
        _KNOT_TILES,
        issue_shares=(0.53, 0.75, 0.93, 1),
        result_chunk=0.44,
        read=5.68,
        copy=27.3,
        stage=4.25,
        setup=28,
        result=34.4,
        launch_cycles=10000,
        memory_share=0.4,
    )
    products: ProductTuning = ProductTuning(
        _PRODUCT_TILES,
        issue_shares=(0.46, 0.75, 0.95, 1),
        product=6.98,
        load=16.5,
        stage=11.1,
        setup=1100,
        product_store=280,
        launch_cycles=260,
    )

    # What they compete with. Rates are a multiprocessor's, but memory is the whole GPU's.
    exact_terms_per_cycle: float = 52
    exact_gradient_terms_per_cycle: float = 34
    exact_products_per_cycle: float = 90
    memory_bytes_per_cycle: float = 1600
    launch_cycles: float = 5000

    def without(self, *fields: str) -> "PackedTuning":
        return self._replace(**{field: getattr(self, field)._replace(tiles=()) for field in fields})

    def with_slow_bytes(self) -> "PackedTuning":
        """Where the byte instruction is emulated, by four or five others."""
        return self._replace(byte_grid=self.byte_grid._replace(result_chunk=4 * self.byte_grid.result_chunk))
