// The weight gradient of layers with few channels in a group, such as depthwise ones; the arrays are those of
// l1/weight_tiled.cu.
//
// A thread holds Y_TAPS x S::TAPS taps of one (filter, channel) pair. A block takes LANES pairs, more than
// one where channels are innermost, and its other threads divide a share of the strips among them.
#include "l1/problem.cuh"
#include "common/reduce.cuh"

constexpr int THREADS = 256;
enum { CHANNEL, FILTER, X_CHUNK, Y_CHUNK, PAIR_TILE, SPLIT };

template <class C, class S, int Y_TAPS, int LANES, class X, class Weight, class G, class Out>
__global__ void __launch_bounds__(THREADS)
    adder_weight_direct(const Problem p, Out* __restrict__ out, const X* __restrict__ x,
                        const Weight* __restrict__ weight, const G* __restrict__ g) {
    constexpr int WORKERS = THREADS / LANES, TAPS = Y_TAPS * S::TAPS;
    const int block = blockIdx.x, split = p.digits[SPLIT].of(block), lane = threadIdx.x % LANES,
              worker = threadIdx.x / LANES;
    const int y_tap = p.digits[Y_CHUNK].of(block) * Y_TAPS, x_tap = p.digits[X_CHUNK].of(block) * S::TAPS;
    // The groups, filters and channels are digits of the pair, and the first group axis is its highest.
    const int pair = p.digits[PAIR_TILE].of(block) * LANES + lane;
    const bool exists = p.groups[0].below.quotient(pair) < p.groups[0].extent.value;
    const auto own = [&](const Strides& strides) {
        return p.group_offset(strides, pair) + p.digits[FILTER].of(pair) * strides.output +
               p.digits[CHANNEL].of(pair) * strides.channel;
    };
    x += own(p.source), g += own(p.extra);

    const int share = p.digits[SPLIT].share(p.strips),
              end = exists ? least(share, p.strips - split * share) : 0;
    C sums[TAPS + 1] = {};  // the last is sum(g)
    for (int strip = worker; strip < end; strip += WORKERS) {
        int image = split * share + strip;
        const int out_y = p.image_rows.take(image), out_x = p.row_strips.take(image) * S::PLACES;
        const int at_x = out_x * p.x.stride - p.x.padding + x_tap * p.x.dilation;
        C gs[S::PLACES];
        read_strip(gs, g + p.extra.of_pixel(image, out_y, out_x), p.extra.x, out_x, 1, p.x.outputs);
#pragma unroll
        for (int u = 0; u < Y_TAPS; ++u) {
            const int at_y = out_y * p.y.stride - p.y.padding + (y_tap + u) * p.y.dilation;
            C xs[S::SLOTS];
            read_strip(xs, x + p.source.of_pixel(image, at_y, at_x), p.sample * p.source.x, at_x, p.sample,
                       unsigned(at_y) < p.y.pixels ? p.x.pixels : 0);
#pragma unroll
            for (int i = 0; i < S::TAPS * S::PLACES; ++i)
                sums[u * S::TAPS + i % S::TAPS] += gs[i / S::TAPS] * xs[S::slot(i / S::TAPS, i % S::TAPS)];
        }
#pragma unroll
        for (int m = 0; m < S::PLACES; ++m) sums[TAPS] += gs[m];
    }

    // The warps meet in shared memory, as [tap][warp][lane].
    constexpr int WARPS = THREADS / WARP;
    C* totals = shared_memory<C>() + lane;
#pragma unroll
    for (int tap = 0; tap <= TAPS; ++tap) {
        const C sum = warp_sum(sums[tap], LANES);
        if (threadIdx.x % WARP < LANES) totals[(tap * WARPS + threadIdx.x / WARP) * LANES] = sum;
    }
    __syncthreads();
    for (int tap = worker; tap < TAPS; tap += WORKERS) {
        const int at_y = y_tap + tap / S::TAPS, at_x = x_tap + tap % S::TAPS;
        if (!exists || at_y >= p.y.taps || at_x >= p.x.taps) continue;
        C product = 0, g_sum = 0;
        for (int warp = 0; warp < WARPS; ++warp)
            product += totals[(tap * WARPS + warp) * LANES], g_sum += totals[(TAPS * WARPS + warp) * LANES];
        const C w = convert<C>(weight[own(p.weight) + p.weight.of_pixel(0, at_y, at_x)]);
        write_if(true, out + own(p.out) + p.out.of_pixel(0, at_y, at_x) + split * p.split_stride,
                 product - w * g_sum);
    }
}
