// The weight gradient, sum(g * x) - weight * sum(g), as a matrix product of filters by channels, over pixels.
// The source is x, the extra array is g, and the result has the weight's shape.
//
// A block takes a tile of filters and channels at one y tap and one chunk of x taps. Its warps divide the
// tile, and where that leaves some over, they form slices that divide each stage's strips.
#include "common/reduce.cuh"
#include "l1/loaders.cuh"
#include "l1/mainloop.cuh"
#include "l1/products.cuh"
#include "l1/strip.cuh"

template <class Strip_, int WARP_FILTERS_, int WARP_CHANNELS_, int FILTERS_, int CHANNELS_, int FOLDED_TAPS_,
          int G_PACK_, bool FULL_, bool TENSOR_CORES_, int RESIDENT_BLOCKS_>
struct WeightTilePolicy {
    using Strip = Strip_;
    static constexpr int WARP_FILTERS = WARP_FILTERS_, WARP_CHANNELS = WARP_CHANNELS_;
    static constexpr int FILTERS = FILTERS_, CHANNELS = CHANNELS_;
    // Few channels would leave most of a tile empty, so this many y taps of each count as channels.
    static constexpr int FOLDED_TAPS = FOLDED_TAPS_;
    static constexpr int G_PACK = G_PACK_;  // g is loaded in packs of this many pixels
    static constexpr bool FULL = FULL_;     // the tile divides the filters and the channels
    static constexpr bool TENSOR_CORES = TENSOR_CORES_;
    static constexpr int RESIDENT_BLOCKS = RESIDENT_BLOCKS_;  // that share a multiprocessor's registers

    static constexpr int M = WARP_FILTERS / 16, N = WARP_CHANNELS / 8;  // a warp's products
    static constexpr int M_WARPS = FILTERS / WARP_FILTERS, N_WARPS = CHANNELS / WARP_CHANNELS;
    static constexpr int SLICES = THREADS / WARP / (M_WARPS * N_WARPS), STRIPS = SLICES * WARP_STRIPS;
    // At the end, shared memory holds [slice][filter][channel][tap], with sum(g) after each filter.
    static constexpr int PER_FILTER = CHANNELS * Strip::TAPS, FILTER_PITCH = PER_FILTER + 1;
    static_assert(Strip::LENGTH == 8);
};

template <class Tile, class Arrays> struct Buffer {
    using S = typename Tile::Strip;
    using Xs = TileFor<Arrays::Source::ORDER, Tile::CHANNELS, Tile::STRIPS, S::INPUTS, S::PACK_WIDTH>;
    using Gs = TileFor<Arrays::Extra::ORDER, Tile::FILTERS, Tile::STRIPS, S::LENGTH, Tile::G_PACK>;
    static constexpr int SIZE = Xs::SIZE + Gs::SIZE;
};

struct Grid {
    Coordinate channel_tile, filter_tile, split, x_chunk, y_tap;
};

template <class Tile> struct Block {
    const Problem<Grid>& p;
    const int index = blockIdx.x, split = p.grid.split.of(index);
    const int first_filter = p.grid.filter_tile.of(index) * Tile::FILTERS, filters = p.outputs - first_filter;
    const int first_channel = p.grid.channel_tile.of(index) * Tile::CHANNELS;
    const int channels = p.channels * Tile::FOLDED_TAPS - first_channel;
    const int y_tap = p.grid.y_tap.of(index), x_tap = p.grid.x_chunk.of(index) * Tile::Strip::TAPS;
};

// A strip of x whose row r is y tap (first_row + r) % TAPS of channel (first_row + r) / TAPS.
template <int TAPS> struct FoldedAddress : StripAddress {
    const Problem<Grid>& p;
    unsigned first_row;
    int y;

    INLINE int down(int row) const { return (first_row + row) % TAPS * p.y.dilation; }
    INLINE Offset to_row(const TileSteps& steps, int first, int row) const {
        return int((first_row + first + row) / TAPS) * steps.row_stride + down(first + row) * p.source.y;
    }
    INLINE bool has_row(const TileSteps& steps, int first, int row) const {
        return StripAddress::has_row(steps, first, row) && unsigned(y + down(first + row)) < p.y.pixels;
    }
};

// Starts the copies of one stage: the tile's rows of x and g, along the strips from `first_strip` on.
template <class Tile, class Arrays, class C, class X, class G>
INLINE void start_stage(C* buffer, const Block<Tile>& block, const X* x, const G* g, int first_strip) {
    using S = typename Tile::Strip;
    using Xs = typename Buffer<Tile, Arrays>::Xs;
    using Gs = typename Buffer<Tile, Arrays>::Gs;
    const auto& p = block.p;
    const int down = block.y_tap * p.y.dilation - p.y.padding;
    const int across = block.x_tap * p.x.dilation - p.x.padding - S::SHIFT;

    const TileSteps x_steps{p.source.channel, p.source_step * p.source.x, p.source_step, block.channels,
                            Tile::FULL};
    Xs::template load<typename Arrays::Source>(buffer, x, x_steps, [&](int strip) {
        const StripPosition at = p.strip_position(first_strip + strip, S::LENGTH);
        const int at_x = at.x * p.x.stride + across, at_y = at.y * p.y.stride + down;
        const bool exists = at.image < p.images && (Tile::FOLDED_TAPS > 1 || unsigned(at_y) < p.y.pixels);
        const StripAddress address{p.source.of_pixel(at.image, at_y, at_x), at_x, exists ? p.x.pixels : 0};
        if constexpr (Tile::FOLDED_TAPS == 1) return address;
        else return FoldedAddress<Tile::FOLDED_TAPS>{address, p, unsigned(block.first_channel), at_y};
    });
    const TileSteps g_steps{p.extra.output, p.extra.x, 1, block.filters, Tile::FULL};
    Gs::template load<typename Arrays::Extra>(buffer + Xs::SIZE, g, g_steps, [&](int strip) {
        const StripPosition at = p.strip_position(first_strip + strip, S::LENGTH);
        return StripAddress{p.extra.of_pixel(at.image, at.y, at.x), at.x,
                            at.image < p.images ? p.x.outputs : 0};
    });
}

// A thread's part of the tile.
template <class Tile> struct Lane {
    const int warp = threadIdx.x / WARP, row = threadIdx.x % WARP / 4, quarter = threadIdx.x % 4;
    const int filter = warp % Tile::M_WARPS * Tile::WARP_FILTERS + row;              // its first
    const int channel = warp / Tile::M_WARPS % Tile::N_WARPS * Tile::WARP_CHANNELS;  // its warp's first
    const int slice = warp / (Tile::M_WARPS * Tile::N_WARPS);
};

// A thread's registers, laid out as l1/products.cuh says.
template <class Tile, class C, class Arrays> struct Accumulators {
    using S = typename Tile::Strip;
    using Xs = typename Buffer<Tile, Arrays>::Xs;
    using Gs = typename Buffer<Tile, Arrays>::Gs;
    C sums[Tile::M][Tile::N][S::TAPS][4] = {}, g_sums[Tile::M][2] = {};

    INLINE void add_stage(const C* buffer) {
        const Lane<Tile> lane;
        const C* x_rows = buffer + lane.channel * Xs::ROW_PITCH + lane.slice * WARP_STRIPS * Xs::STRIP_PITCH;
        const C* g_rows =
            buffer + Xs::SIZE + lane.filter * Gs::ROW_PITCH + lane.slice * WARP_STRIPS * Gs::STRIP_PITCH;
#pragma unroll
        for (int m = 0; m < Tile::M; ++m) {
            C gs[2][S::LENGTH];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const C(&v)[S::LENGTH] = gs[i];
                Gs::read(gs[i], g_rows + (16 * m + 8 * i) * Gs::ROW_PITCH + lane.quarter * Gs::STRIP_PITCH);
                g_sums[m][i] += ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
            }
#pragma unroll
            for (int n = 0; n < Tile::N; ++n) {
                if constexpr (Tile::TENSOR_CORES) {
                    C xs[S::INPUTS];
                    Xs::read(xs,
                             x_rows + (8 * n + lane.row) * Xs::ROW_PITCH + lane.quarter * Xs::STRIP_PITCH);
                    // With one tap, registers can hold the splits of all but one product for the next m.
                    const int use = S::TAPS > 1 || n == 0 ? m : 0;
                    add_on_tensor_cores<S, typename Arrays::Source::Type, typename Arrays::Extra::Type>(
                        sums[m][n], gs, xs, use);
                } else {
                    add_with_fma<S, Xs, Gs>(sums[m][n], g_rows + 16 * m * Gs::ROW_PITCH,
                                            x_rows + (8 * n + 2 * lane.quarter) * Xs::ROW_PITCH);
                }
            }
        }
    }

    INLINE void write(C* slices) const {
        const Lane<Tile> lane;
#pragma unroll
        for (int i = 0; i < 2 * Tile::M; ++i) {
            C* totals = slices + (lane.slice * Tile::FILTERS + lane.filter + 8 * i) * Tile::FILTER_PITCH;
            const C g_sum = warp_sum(g_sums[i / 2][i % 2], 1, 4);
            if (lane.channel + lane.quarter == 0) totals[Tile::PER_FILTER] = g_sum;
#pragma unroll
            for (int j = 0; j < 2 * Tile::N; ++j)
#pragma unroll
                for (int tap = 0; tap < S::TAPS; ++tap)
                    totals[(lane.channel + j / 2 * 8 + 2 * lane.quarter + j % 2) * S::TAPS + tap] =
                        sums[i / 2][j / 2][tap][i % 2 * 2 + j % 2];
        }
    }
};

// The epilogue: adds up the slices, and subtracts weight * sum(g).
template <class Tile, class Out, class Weight, class C>
INLINE void store_gradient(const Block<Tile>& block, Out* out, const Weight* weight, const C* slices) {
    using S = typename Tile::Strip;
    constexpr int PER_FILTER = Tile::PER_FILTER;
    const auto& p = block.p;
    const auto corner = [&](const Strides& strides) {
        return p.group_offset(strides, block.index) + block.first_filter * strides.output +
               strides.of_pixel(0, block.y_tap, block.x_tap);
    };
    weight += corner(p.weight), out += corner(p.out) + block.split * p.split_stride;
#pragma unroll 8
    for (unsigned item = threadIdx.x; item < Tile::FILTERS * PER_FILTER; item += THREADS) {
        const int filter = item / PER_FILTER, channel = item % PER_FILTER / S::TAPS, tap = item % S::TAPS;
        const bool exists = (Tile::FULL || (filter < block.filters && channel < block.channels)) &&
                            (!S::RAGGED || block.x_tap + tap < p.x.taps);
        const auto at = [&](const Strides& strides) {
            const int row = block.first_channel + channel;
            return filter * strides.output + row / Tile::FOLDED_TAPS * strides.channel +
                   strides.of_pixel(0, row % Tile::FOLDED_TAPS, tap);
        };
        C product = 0, g_sum = 0;
#pragma unroll
        for (int slice = 0; slice < Tile::SLICES; ++slice) {
            const C* totals = slices + (slice * Tile::FILTERS + filter) * Tile::FILTER_PITCH;
            product += totals[item % PER_FILTER], g_sum += totals[PER_FILTER];
        }
        write_if(exists, out + at(p.out), product - read_if<C>(exists, weight + at(p.weight)) * g_sum);
    }
}

template <class Tile, class C, class Arrays>
__global__ void __launch_bounds__(THREADS, Tile::RESIDENT_BLOCKS)
    weight_tiled(const Problem<Grid> p, typename Arrays::Out::Type* __restrict__ out,
                 const typename Arrays::Source::Type* __restrict__ x,
                 const typename Arrays::Weight::Type* __restrict__ weight,
                 const typename Arrays::Extra::Type* __restrict__ g) {
    constexpr int BUFFER_SIZE = Buffer<Tile, Arrays>::SIZE;
    C* shared = shared_memory<C>();
    const Block<Tile> block{p};
    x += p.group_offset(p.source, block.index) +
         (Tile::FOLDED_TAPS > 1 ? 0 : block.first_channel * p.source.channel);
    g += p.group_offset(p.extra, block.index) + block.first_filter * p.extra.output;

    Accumulators<Tile, C, Arrays> accumulators;
    const int stages = ceil_div(p.strips, Tile::STRIPS), share = p.grid.split.share(stages);
    const int first_stage = block.split * share;
    main_loop(
        least(share, stages - first_stage),
        [&](int stage, int buffer) {
            start_stage<Tile, Arrays>(shared + buffer * BUFFER_SIZE, block, x, g,
                                      (first_stage + stage) * Tile::STRIPS);
        },
        [&](int, int buffer) { accumulators.add_stage(shared + buffer * BUFFER_SIZE); });

    __syncthreads();
    accumulators.write(shared);
    __syncthreads();
    store_gradient(block, out, weight, shared);
}
