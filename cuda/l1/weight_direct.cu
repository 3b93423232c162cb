// The weight gradient of layers with few channels in a group, such as depthwise ones; the arrays are those of
// l1/weight_tiled.cu.
//
// A block takes a few (filter, channel) pairs at one chunk of taps. The threads of a pair divide the block's
// strips among them, and then add up their sums.
#include "common/reduce.cuh"
#include "l1/problem.cuh"
#include "l1/strip.cuh"

constexpr int THREADS = 256, WARPS = THREADS / WARP;

template <class Strip_, int Y_TAPS_, int PAIRS_> struct WeightDirectPolicy {
    using Strip = Strip_;
    static constexpr int Y_TAPS = Y_TAPS_;  // in a chunk; its x taps are the strip's
    static constexpr int PAIRS =
        PAIRS_;  // in a block; several where channels are innermost, so that loads coalesce

    static constexpr int TAPS = Y_TAPS * Strip::TAPS, PAIR_THREADS = THREADS / PAIRS;
    static constexpr int SHARED_SIZE = (TAPS + 1) * WARPS * PAIRS;
};

// `channel`, `filter` and the problem's groups are coordinates of a pair, and the rest of a block.
struct Grid {
    Coordinate channel, filter, pair_tile, split, x_chunk, y_chunk;
};

// Adds one strip's g * x to the sum of each tap, and its g to the last sum.
template <class Policy, class C, class X, class G>
INLINE void add_strip(C (&sums)[Policy::TAPS + 1], const Problem<Grid>& p, const X* x, const G* g, int strip,
                      int y_tap, int x_tap) {
    using S = typename Policy::Strip;
    int image = strip;
    const int out_y = p.image_rows.take(image), out_x = p.row_strips.take(image) * S::LENGTH;
    const int at_x = out_x * p.x.stride - p.x.padding + x_tap * p.x.dilation;
    C gs[S::LENGTH];
    read_strip(gs, g + p.extra.of_pixel(image, out_y, out_x), p.extra.x, out_x, 1, p.x.outputs);
#pragma unroll
    for (int u = 0; u < Policy::Y_TAPS; ++u) {
        const int at_y = out_y * p.y.stride - p.y.padding + (y_tap + u) * p.y.dilation;
        C xs[S::INPUTS];
        read_strip(xs, x + p.source.of_pixel(image, at_y, at_x), p.source_step * p.source.x, at_x,
                   p.source_step, unsigned(at_y) < p.y.pixels ? p.x.pixels : 0);
#pragma unroll
        for (int i = 0; i < S::TAPS * S::LENGTH; ++i)
            sums[u * S::TAPS + i % S::TAPS] += gs[i / S::TAPS] * xs[S::input(i / S::TAPS, i % S::TAPS)];
    }
#pragma unroll
    for (int m = 0; m < S::LENGTH; ++m) sums[Policy::TAPS] += gs[m];
}

template <class Policy, class C, class Arrays>
__global__ void __launch_bounds__(THREADS)
    weight_direct(const Problem<Grid> p, typename Arrays::Out::Type* __restrict__ out,
                  const typename Arrays::Source::Type* __restrict__ x,
                  const typename Arrays::Weight::Type* __restrict__ weight,
                  const typename Arrays::Extra::Type* __restrict__ g) {
    constexpr int PAIRS = Policy::PAIRS, TAPS = Policy::TAPS, X_TAPS = Policy::Strip::TAPS;
    const int block = blockIdx.x, split = p.grid.split.of(block), member = threadIdx.x / PAIRS;
    const int y_tap = p.grid.y_chunk.of(block) * Policy::Y_TAPS, x_tap = p.grid.x_chunk.of(block) * X_TAPS;
    const int pair = p.grid.pair_tile.of(block) * PAIRS + threadIdx.x % PAIRS;
    const bool exists =
        p.groups[0].stride.quotient(pair) < p.groups[0].extent.value;  // the slowest coordinate
    const auto of_pair = [&](const Strides& strides) {
        return p.group_offset(strides, pair) + p.grid.filter.of(pair) * strides.output +
               p.grid.channel.of(pair) * strides.channel;
    };
    x += of_pair(p.source), g += of_pair(p.extra);

    const int share = p.grid.split.share(p.strips),
              strips = exists ? least(share, p.strips - split * share) : 0;
    C sums[TAPS + 1] = {};
    for (int strip = member; strip < strips; strip += Policy::PAIR_THREADS)
        add_strip<Policy>(sums, p, x, g, split * share + strip, y_tap, x_tap);

    // The warps meet in shared memory, as [tap][warp][pair].
    C* totals = shared_memory<C>() + threadIdx.x % PAIRS;
#pragma unroll
    for (int tap = 0; tap <= TAPS; ++tap) {
        const C sum = warp_sum(sums[tap], PAIRS);
        if (threadIdx.x % WARP < PAIRS) totals[(tap * WARPS + threadIdx.x / WARP) * PAIRS] = sum;
    }
    __syncthreads();
    for (int tap = member; tap < TAPS; tap += Policy::PAIR_THREADS) {
        const int at_y = y_tap + tap / X_TAPS, at_x = x_tap + tap % X_TAPS;
        if (!exists || at_y >= p.y.taps || at_x >= p.x.taps) continue;
        C product = 0, g_sum = 0;
        for (int warp = 0; warp < WARPS; ++warp)
            product += totals[(tap * WARPS + warp) * PAIRS], g_sum += totals[(TAPS * WARPS + warp) * PAIRS];
        const C w = convert<C>(weight[of_pair(p.weight) + p.weight.of_pixel(0, at_y, at_x)]);
        write_if(true, out + of_pair(p.out) + p.out.of_pixel(0, at_y, at_x) + split * p.split_stride,
                 product - w * g_sum);
    }
}
