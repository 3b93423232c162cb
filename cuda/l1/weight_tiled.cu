// The weight gradient, sum(g * x) - weight * sum(g), as a matrix product over pixels. The source is x, the
// extra array is g, and the result has the weight's shape.
//
// A block takes a tile of filters and channels at one y tap and one chunk of x taps, over a share of the
// strips. A warp holds 16 * M filters by 8 * N channels and sums four strips a stage; the block's warps are
// M_WARPS x N_WARPS tiles, and the rest take further strips.
//
// Few channels would leave most of a tile empty, so each of their FOLD y taps then counts as a channel.
#include "l1/panel.cuh"
#include "l1/problem.cuh"
#include "common/reduce.cuh"

enum { X_CHUNK, Y_TAP, CHANNEL_TILE, FILTER_TILE, SPLIT };
constexpr int PLACES = 8, WARP_STRIPS = 4;

// A float as two numbers that tensor cores take whole. Three of their four products give float32's accuracy.
template <class T> struct Halves {
    static constexpr bool HAS_LOW = sizeof(T) > 2 || SAME<T, int16> || SAME<T, uint16>;
    float high, low;

    // `use` nudges the rounding by a few ulps, so that a value is split anew for each use. Left to share one
    // split, the compiler copies it into adjacent registers before every product, or spills.
    INLINE Halves(float x, int use = 0)
        : high(HAS_LOW ? from_bits<float>((from_bits<uint32>(x) + 0x1000 - use) & 0xffffe000) : x),
          low(x - high) {}
};

// Both forms add to sums[tap][2 * i + j] the product of filter (lane / 4 + 8 * i) and channel (lane % 4 * 2 +
// j).
template <class S, class X, class G>
INLINE void add_on_tensor_cores(float (&sums)[S::TAPS][4], const float (&g)[2][PLACES],
                                const float (&x)[S::SLOTS], int use) {
    // Tensor cores truncate as they add, which would bias a long sum: they start afresh each time.
    float fresh[S::TAPS][4] = {};
#pragma unroll
    for (int m = 0; m < PLACES / 2; ++m) {
        const Halves<G> a[4] = {g[0][m], g[1][m], g[0][m + 4], g[1][m + 4]};
        const float a_high[4] = {a[0].high, a[1].high, a[2].high, a[3].high},
                    a_low[4] = {a[0].low, a[1].low, a[2].low, a[3].low};
#pragma unroll
        for (int tap = 0; tap < S::TAPS; ++tap) {
            const Halves<X> b[2] = {{x[S::slot(m, tap)], 2 * use}, {x[S::slot(m + 4, tap)], 2 * use + 1}};
            const float b_high[2] = {b[0].high, b[1].high}, b_low[2] = {b[0].low, b[1].low};
            if constexpr (Halves<G>::HAS_LOW) multiply_tf32(fresh[tap], a_low, b_high);
            if constexpr (Halves<X>::HAS_LOW) multiply_tf32(fresh[tap], a_high, b_low);
            multiply_tf32(fresh[tap], a_high, b_high);
        }
    }
#pragma unroll
    for (int i = 0; i < S::TAPS * 4; ++i) sums[i / 4][i % 4] += fresh[i / 4][i % 4];
}

template <class S, class Xs, class Gs, class C>
INLINE void add_plainly(C (&sums)[S::TAPS][4], const C* g_row, const C* x_row) {
#pragma unroll 1
    for (int strip = 0; strip < WARP_STRIPS; ++strip) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            C g[PLACES], x[S::SLOTS];
            Gs::read(g, g_row + i / 2 * 8 * Gs::ROW_PITCH + strip * Gs::STRIP_PITCH);
            Xs::read(x, x_row + i % 2 * Xs::ROW_PITCH + strip * Xs::STRIP_PITCH);
#pragma unroll
            for (int j = 0; j < S::TAPS * PLACES; ++j)
                sums[j / PLACES][i] += g[j % PLACES] * x[S::slot(j % PLACES, j / PLACES)];
        }
    }
}

// A strip of x whose row r is y tap (first_row + r) % FOLD of channel (first_row + r) / FOLD.
template <int FOLD> struct FoldedLine : Line {
    const Problem& p;
    unsigned first_row;
    int y;

    INLINE int down(int row) const { return (first_row + row) % FOLD * p.y.dilation; }
    INLINE Offset to_row(const Steps& steps, int first, int row) const {
        return int((first_row + first + row) / FOLD) * steps.row_stride + down(first + row) * p.source.y;
    }
    INLINE bool has_row(const Steps& steps, int first, int row) const {
        return Line::has_row(steps, first, row) && unsigned(y + down(first + row)) < p.y.pixels;
    }
};

// G_V: g moves in packs of this many places. WHOLE: no tile of filters or channels is partial.
template <class C, bool TENSOR_CORES, class S, int G_V, int M, int N, int M_WARPS, int N_WARPS, int FOLD,
          bool WHOLE, class X, class Weight, class G, class Out>
__global__ void __launch_bounds__(THREADS, sizeof(C) == 4 ? 3 : 2)
    adder_weight_tiled(const Problem p, Out* __restrict__ out, const typename X::Type* __restrict__ x,
                       const Weight* __restrict__ weight, const typename G::Type* __restrict__ g) {
    constexpr int FILTERS = 16 * M * M_WARPS, CHANNELS = 8 * N * N_WARPS;
    constexpr int TEAMS = THREADS / WARP / (M_WARPS * N_WARPS), STRIPS = TEAMS * WARP_STRIPS;
    using Xs = typename PanelOf<X, CHANNELS, STRIPS, S::SLOTS, S::V>::Type;
    using Gs = typename PanelOf<G, FILTERS, STRIPS, PLACES, G_V>::Type;
    constexpr int STAGE = Xs::SIZE + Gs::SIZE;
    C* panels = shared_memory<C>();

    const int block = blockIdx.x, split = p.digits[SPLIT].of(block);
    const int first_filter = p.digits[FILTER_TILE].of(block) * FILTERS, filters = p.outputs - first_filter;
    const int first_channel = p.digits[CHANNEL_TILE].of(block) * CHANNELS,
              channels = p.channels * FOLD - first_channel;
    const int y_tap = p.digits[Y_TAP].of(block), x_tap = p.digits[X_CHUNK].of(block) * S::TAPS;
    x += p.group_offset(p.source, block) + (FOLD > 1 ? 0 : first_channel * p.source.channel);
    g += p.group_offset(p.extra, block) + first_filter * p.extra.output;

    const int warp = threadIdx.x / WARP, row = threadIdx.x % WARP / 4, quarter = threadIdx.x % 4;
    const int warp_filter = warp % M_WARPS * 16 * M, warp_channel = warp / M_WARPS % N_WARPS * 8 * N;
    const int team = warp / (M_WARPS * N_WARPS);
    const int stages = ceil_div(p.strips, STRIPS), share = p.digits[SPLIT].share(stages);
    const int begin = split * share, count = least(share, stages - begin);

    C sums[M][N][S::TAPS][4] = {}, g_sums[M][2] = {};
    for (int stage = 0; stage <= count; ++stage) {
        finish_copies();
        if (stage < count) {
            // Strips at an output's (y, x) times the scales, plus (down, across), in an array of that size.
            const auto lines = [&](const Strides& strides, int y_scale, int x_scale, int down, int across,
                                   int height, int width, auto fold) {
                return [=, &p, &strides](int strip) {
                    int image = (begin + stage) * STRIPS + strip;
                    const int at_x = p.row_strips.take(image) * PLACES * x_scale + across;
                    const int at_y = p.image_rows.take(image) * y_scale + down;
                    return fold(Line{strides.of_pixel(image, at_y, at_x), at_x,
                                     image < p.images && (FOLD > 1 || unsigned(at_y) < height) ? width : 0},
                                at_y);
                };
            };
            const auto folded = [&](const Line& line, int y) {
                if constexpr (FOLD > 1) return FoldedLine<FOLD>{line, p, unsigned(first_channel), y};
                else return line;
            };
            C* next = panels + stage % 2 * STAGE;
            Xs::template load<X>(
                next, x, Steps{p.source.channel, p.sample * p.source.x, p.sample, channels, WHOLE},
                lines(p.source, p.y.stride, p.x.stride, y_tap * p.y.dilation - p.y.padding,
                      x_tap * p.x.dilation - p.x.padding - S::SHIFT, p.y.pixels, p.x.pixels, folded));
            Gs::template load<G>(next + Xs::SIZE, g, Steps{p.extra.output, p.extra.x, 1, filters, WHOLE},
                                 lines(p.extra, 1, 1, 0, 0, p.y.outputs, p.x.outputs,
                                       [](const Line& line, int) { return line; }));
        }
        if (stage == 0) continue;

        const C* loaded = panels + (stage + 1) % 2 * STAGE;
        const C* x_rows = loaded + warp_channel * Xs::ROW_PITCH + team * WARP_STRIPS * Xs::STRIP_PITCH;
        const C* g_rows =
            loaded + Xs::SIZE + (warp_filter + row) * Gs::ROW_PITCH + team * WARP_STRIPS * Gs::STRIP_PITCH;
#pragma unroll
        for (int m = 0; m < M; ++m) {
            C gs[2][PLACES];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const C(&v)[PLACES] = gs[i];
                Gs::read(gs[i], g_rows + (16 * m + 8 * i) * Gs::ROW_PITCH + quarter * Gs::STRIP_PITCH);
                g_sums[m][i] += ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
            }
#pragma unroll
            for (int n = 0; n < N; ++n) {
                if constexpr (TENSOR_CORES) {
                    C xs[S::SLOTS];
                    Xs::read(xs, x_rows + (8 * n + row) * Xs::ROW_PITCH + quarter * Xs::STRIP_PITCH);
                    add_on_tensor_cores<S, typename X::Type, typename G::Type>(sums[m][n], gs, xs, m);
                } else {
                    add_plainly<S, Xs, Gs>(sums[m][n], g_rows + 16 * m * Gs::ROW_PITCH,
                                           x_rows + (8 * n + 2 * quarter) * Xs::ROW_PITCH);
                }
            }
        }
    }

    // The teams meet in shared memory, as [team][filter][channel][tap], with sum(g) after each filter.
    constexpr int PER_FILTER = CHANNELS * S::TAPS, PITCH = PER_FILTER + 1;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * M; ++i) {
        C* totals = panels + (team * FILTERS + warp_filter + 8 * i + row) * PITCH;
        const C g_sum = warp_sum(g_sums[i / 2][i % 2], 1, 4);
        if (warp_channel == 0 && quarter == 0) totals[PER_FILTER] = g_sum;
#pragma unroll
        for (int j = 0; j < 2 * N; ++j)
#pragma unroll
            for (int tap = 0; tap < S::TAPS; ++tap)
                totals[(warp_channel + j / 2 * 8 + 2 * quarter + j % 2) * S::TAPS + tap] =
                    sums[i / 2][j / 2][tap][i % 2 * 2 + j % 2];
    }
    __syncthreads();

    const auto corner = [&](const Strides& strides) {
        return p.group_offset(strides, block) + first_filter * strides.output +
               strides.of_pixel(0, y_tap, x_tap);
    };
    weight += corner(p.weight), out += corner(p.out) + split * p.split_stride;
#pragma unroll 8
    for (unsigned item = threadIdx.x; item < FILTERS * PER_FILTER; item += THREADS) {
        const int filter = item / PER_FILTER, channel = item % PER_FILTER / S::TAPS, tap = item % S::TAPS;
        const bool exists =
            (WHOLE || (filter < filters && channel < channels)) && (!S::RAGGED || x_tap + tap < p.x.taps);
        const auto at = [&](const Strides& strides) {
            const int row = first_channel + channel;
            return filter * strides.output + row / FOLD * strides.channel +
                   strides.of_pixel(0, row % FOLD, tap);
        };
        C product = 0, g_sum = 0;
#pragma unroll
        for (int t = 0; t < TEAMS; ++t) {
            const C* totals = panels + (t * FILTERS + filter) * PITCH;
            product += totals[item % PER_FILTER], g_sum += totals[PER_FILTER];
        }
        write_if(exists, out + at(p.out), product - read_if<C>(exists, weight + at(p.weight)) * g_sum);
    }
}
