"""The thresholds and costs by which planners choose among launches: one record for each architecture.

The defaults are Hopper's, from an H100 and an H200; scripts/tune.py checks the adder's. The other
records come from NVIDIA's documents and from compiled code, and have not been timed. Unless a name gives
another unit, a cost is in instructions of one thread, and so in cycles of one scheduler.
"""

from typing import NamedTuple

from cupyops._plan.packed_tuning import PackedTuning


class PointwiseTuning(NamedTuple):
    """cuda/common/pointwise.cuh."""

    thread_packs: int = 2
    thread_elements: int = 8  # where packs cannot be used
    sum_blocks: int = 32  # for each multiprocessor; few enough for one block to add up
    single_block_tiles: int = 3  # that one block sums more quickly than a second launch would


class LrnTuning(NamedTuple):
    """cuda/lrn/. Costs are in steps of one thread along the channels."""

    thread_packs: int = 2  # in the packed forward pass; the gradient loads two arrays
    tile_bytes: int = 63 * 1024  # three or more on a multiprocessor, so that some load while others compute
    longest_run_channels: int = 32
    thread_items: tuple[int, ...] = (
        1,
        2,
        3,
        4,
        8,
        16,
    )  # to try; few channels need many, to pay for the setup
    forward_registers: int = 32  # the fewest that the tiled kernel takes
    gradient_registers: int = 40
    fixed_pitch_reach: int = (
        3  # in channels before a window's own, above which 16-bit gradients compile it in
    )
    runs_per_halo_run: int = 4  # that the wide kernel wants in a tile

    forward_halo: float = 0.3  # for a channel that is only read
    fine_grain_factor: float = 1.15  # on runs whose ends need checking at least every three channels
    item: float = 1.5
    free_bank_conflicts: float = 2  # ways, that the arithmetic hides
    setup: float = 12
    segment: float = 1.5  # for each row of each array, where the block walks along them
    lone_block_penalty: float = 0.8  # the share of its time that one resident block waits
    exposed_threads: float = 100  # with this few resident, waits double the time


class SplitTuning(NamedTuple):
    """Split-K, and the launch that adds up its partial results."""

    most_waves: int = 8  # a grid of this many is never split
    counts: tuple[int, ...] = (2, 3, 4, 5, 6, 8)  # of splits, to try
    wave_thirds: tuple[int, ...] = (1, 2, 3, 6, 9)  # also try the splits that fill this many thirds of a wave
    launch_cycles: float = 4500
    partial_cycles: float = 2  # for each split
    l2_bytes_per_cycle: float = 2000
    thread_partials: int = 4  # that a thread adds, before more threads take the same elements
    filled_share: float = 0.25  # of the GPU's threads, beyond which they do not


class TiledTuning(NamedTuple):
    """cuda/l1/tiled.cu."""

    # Which tiles are listed.
    most_stage_channels: int = 16
    few_outputs: int = 16  # up to which a thread takes at most 4
    dear_inputs_per_tap: int = 5  # from which more threads share a strip that is not copied in packs
    least_stages_bytes: int = 40 * 1024  # that two stages may take, even if fewer blocks are then resident
    # The most registers of sums and anchors that let 4, and 3, blocks be resident without spills.
    held_registers: tuple[int, int] = (32, 64)
    phased_held_registers: int = 56  # for 4 blocks, in a phase whose fragments are short
    short_fragment_inputs: int = 8
    # An unrolled loop must stay in the instruction cache, beside the copy code; narrow tiles have more.
    loop_instructions: int = 1600
    narrow_loop_instructions: int = 1200
    anchored_unroll_instructions: int = 256  # a channel's, above which an anchored loop is not unrolled
    stagger_cycles: int = 1400  # between the starts of a multiprocessor's first blocks
    stagger_instructions: int = 1000  # that a block must have for that to pay

    # What they cost.
    issue_shares: tuple[float, ...] = (0.85, 0.97, 1.0, 1.0)  # of cycles, with 1, 2, ... blocks resident
    setup: float = 400
    stage: float = 80
    source_copy: float = 6  # for a pack
    unshared_source_copy: float = 26  # in a window, where a strip has one thread and few terms to hide it
    weight_copy: float = 12
    packed_store: float = 3  # for a result, and again for its anchor
    single_store: float = 12
    anchor: float = 10  # for each of a strip's results, since a long strip's anchors coalesce worse
    scattered_factor: float = 16  # on an access that has a sector to itself
    phased_store_factor: float = 3  # where each phase fills a part of every sector
    shallow_stage_exponent: float = 1.5  # a stage of few innermost channels wastes most of each line
    phase_tail_blocks: float = 0.35  # by which phases of unequal work finish unevenly
    trimmed_tail_blocks: float = 1.5  # and blocks that skip taps


class DirectTuning(NamedTuple):
    """cuda/l1/direct.cu."""

    few_outputs: int = 8  # below which a tile has little to share
    few_channels: int = 8  # likewise, with one tap
    few_terms: int = 2**23  # done before a tile's pipeline has filled
    channels_in_flight: int = 8  # with one tap
    loads_in_flight: int = 32
    most_shared_length: int = 8  # of a strip that several threads take; more leaves too few loads in flight
    resident_blocks: int = 12
    long_resident_blocks: int = 4  # with a long chunk of taps in registers
    setup: float = 250
    chunk: float = 30  # finding a chunk of taps
    access: float = 5  # the least for a load or store
    line: float = 4  # for each line that it looks up in the L1 cache
    lines_at_once: int = 4  # that it serves from different banks, when a window finds them there
    shuffle: float = 2


class WeightTuning(NamedTuple):
    """cuda/l1/weight_tiled.cu and weight_direct.cu."""

    tensor_cores: bool = True  # whether three TF32 products are quicker than one float32 fma
    most_folded_taps: int = 64
    most_products: int = 12  # of 16 x 8, in a warp's registers
    short_fragment_inputs: int = 16  # up to which there is room for that many
    issue_shares: tuple[float, ...] = (0.6, 0.88, 1.0)  # of cycles, with 1, 2, ... blocks resident
    lone_block_penalty: float = 0.6  # the same as a share of its time, for choosing a tile before the grid
    setup: float = 300
    product_store: float = 100  # for 16 x 8 results
    stage: float = 150
    mma_cycles: float = 6.5  # for one 16 x 8 x 8 product
    copy: float = 4  # for an element
    filter_fragment: float = 40  # reading and splitting 16 filters of g
    channel_fragment: float = 30  # and 8 channels of x

    direct_pairs: int = 16  # of filter and channel in a group, up to which a warp's tile is too empty
    direct_blocks: int = 20  # for each multiprocessor: done before one tile without tensor cores would be
    direct_sum_bytes: int = 128  # in a thread's registers
    direct_thread_strips: int = 4  # that pay for a block's final sum
    direct_resident_blocks: int = 6


class SearchTuning(NamedTuple):
    """cupyops/_kernels/l1/search.py. These costs are in cycles of a multiprocessor."""

    key: float = 1.7  # to select among one more key
    term: float = 0.018  # for a word of a query against one of the data, in a tile
    read_word: float = 0.25  # from memory, when neighbouring threads share a row
    lone_word: float = 0.95  # when each thread has a row to itself
    launch_cycles: float = 5000
    thread_keys: int = 16  # that a thread selects among, unless there are too few queries to fill the GPU
    batch_queries: int = 64  # batches are multiples of this, so that they fill tiles


class Tuning(NamedTuple):
    multiprocessor_threads: int = 2048
    l1_reserve_bytes: int = 32 * 1024  # of shared memory left to the L1 cache, where copies in flight wait
    load_cycles: float = 900  # the least that a stage takes, waiting for memory
    block_loads: float = 5  # such waits that a block has besides its stages
    clip_instructions: int = 1
    trimmed_share: float = 0.7  # of the taps that reach a pixel, below which a gradient may skip the rest
    pointwise: PointwiseTuning = PointwiseTuning()
    lrn: LrnTuning = LrnTuning()
    split: SplitTuning = SplitTuning()
    tiled: TiledTuning = TiledTuning()
    direct: DirectTuning = DirectTuning()
    weight: WeightTuning = WeightTuning()
    search: SearchTuning = SearchTuning()
    packed: PackedTuning = PackedTuning()


# In place of the three TF32 products, each lane has 32 fma and their reads.
_WITHOUT_TF32 = WeightTuning(tensor_cores=False, mma_cycles=12)

HOPPER = Tuning()
# Before sm_90 the minimum of 16-bit pairs is no single instruction.
A100 = Tuning(clip_instructions=3, packed=HOPPER.packed.without("word_grid"))
# Also the workstation and inference cards of the same chips, whose TF32 is at most twice as fast as float32.
GEFORCE = Tuning(
    multiprocessor_threads=1536,
    l1_reserve_bytes=0,
    weight=_WITHOUT_TF32,
    packed=A100.packed.without("float16_terms"),  # a pair of float16 takes as long as two float32
)
TURING = Tuning(
    multiprocessor_threads=1024,
    l1_reserve_bytes=0,
    clip_instructions=3,
    # Three blocks should fit in 64 KB. Copies are synchronous, so only another block can hide them.
    tiled=TiledTuning(least_stages_bytes=20 * 1024, issue_shares=(0.5, 0.8, 0.95, 1.0)),
    direct=DirectTuning(resident_blocks=8),
    weight=_WITHOUT_TF32._replace(direct_resident_blocks=4),
    packed=GEFORCE.packed.without("knots", "products"),  # it has no bfloat16
)
BLACKWELL = HOPPER._replace(packed=HOPPER.packed.with_slow_bytes())
BLACKWELL_GEFORCE = GEFORCE._replace(packed=GEFORCE.packed.with_slow_bytes())

# An architecture that is not listed takes the record of the one before it.
TUNINGS = {75: TURING, 80: A100, 86: GEFORCE, 90: HOPPER, 100: BLACKWELL, 120: BLACKWELL_GEFORCE}
