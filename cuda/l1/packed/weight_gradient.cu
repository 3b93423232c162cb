// The weight gradient, sum(g * x) - weight * sum(g), from bfloat16 products on tensor cores. The operands are
// rounded on their way to shared memory. The weight and the result are dense, with the channels innermost.
//
// The sum runs over positions: the outputs' rows end to end, each lengthened by a few positions where g is 0.
// The rows of x are laid end to end in step with them, as slots, so that tap t of position q always reads
// slot q * ADVANCE + t * SPACING, and one copy of x serves all the x taps.
//
// Two things keep the error small beside the result. sum(g) is taken before rounding, because after a
// BatchNorm it is 0 and the weights are large. And each channel of x is rounded as its distance from a
// typical value.
#include "common/reduce.cuh"
#include "l1/packed/arrays.cuh"
#include "l1/window.cuh"

struct alignas(8) Products {
    Layout input, g;
    int64 split_stride;  // between partial results
    Window y, x;
    int images, filters, channels;
    int sample;  // the pixels from one slot to the next
    int stages;
    Divisor<> row_positions, row_slots, rows;
    // Blocks are numbered by these, from the fastest, and then by group.
    Divisor<> x_chunks, y_chunks, channel_tiles, filter_tiles, splits;
};

// The taps that a block takes.
template <int Y_, int X_, int ADVANCE_, int SPACING_> struct Taps {
    static constexpr int Y = Y_, X = X_, ADVANCE = ADVANCE_, SPACING = SPACING_, HALO = (X - 1) * SPACING;
};

// A warp has 16 * M filters by 16 * N channels. TEAMS of warps share a tile, and each takes 16 * STEPS of a
// stage's positions.
template <int M_, int N_, int M_WARPS_, int N_WARPS_, int TEAMS_, int STEPS_, int RESIDENT_>
struct ProductTile {
    static constexpr int M = M_, N = N_, TEAMS = TEAMS_, STEPS = STEPS_, RESIDENT = RESIDENT_;
    static constexpr int FILTERS = 16 * M * M_WARPS_, CHANNELS = 16 * N * N_WARPS_,
                         POSITIONS = 16 * STEPS * TEAMS;
    static constexpr int TEAM_THREADS = WARP * M_WARPS_ * N_WARPS_, THREADS = TEAM_THREADS * TEAMS;

    static INLINE int team() { return threadIdx.x / TEAM_THREADS % TEAMS; }
    static INLINE int warp_filter() { return threadIdx.x / WARP % M_WARPS_ * 16 * M; }
    static INLINE int warp_channel() { return threadIdx.x / WARP / M_WARPS_ % N_WARPS_ * 16 * N; }
};

// LINES x SLOTS pixels of CHANNELS channels, on their way through registers to shared memory, where they lie
// as [line][chunk][slot]. A thread keeps to one chunk of eight channels.
template <class Array, int THREADS, int CHANNELS, int LINES, int SLOTS, int HALO = 0> struct Staged {
    static constexpr int CHUNKS = CHANNELS / 8, PER_PASS = THREADS / CHUNKS,
                         PASSES = ceil_div(SLOTS, PER_PASS);
    static constexpr int PITCH = (SLOTS + HALO) | 1,
                         SIZE = LINES * CHUNKS * PITCH;  // odd, to spread over the banks
    typename Array::template Loaded<8> held[PASSES][LINES];

    static INLINE int channel() {
        return 8 * (Array::VECTOR ? threadIdx.x % CHUNKS : threadIdx.x / PER_PASS);
    }
    static INLINE int first_slot() { return Array::VECTOR ? threadIdx.x / CHUNKS : threadIdx.x % PER_PASS; }

    // Calls visit(slot, line, its eight channels).
    template <class Visit> INLINE void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < PASSES * LINES; ++i)
            if (const int slot = first_slot() + i / LINES * PER_PASS; SLOTS % PER_PASS == 0 || slot < SLOTS)
                visit(slot, i % LINES, held[i / LINES][i % LINES]);
    }

    template <class Change> INLINE void store(uint4* stage, Change change) {
        each([&](int slot, int line, const auto& loaded) {
            float values[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) values[i] = change(i, loaded[i]);
            stage[(line * CHUNKS + channel() / 8) * PITCH + slot] = Pack<bfloat16, 8>::of(values).bits();
        });
    }
};

template <class T, class K> struct ProductSums {
    static constexpr int COUNT = T::M * T::N * K::Y * K::X * 8;
    float sums[T::M][T::N][K::Y * K::X][2][4] = {};

    INLINE float& operator[](int i) { return (&sums[0][0][0][0][0])[i]; }

    template <class Gs, class Xs> INLINE void add_stage(const uint4* gs, const uint4* xs) {
        const int lane = threadIdx.x % WARP, position = T::team() * 16 * T::STEPS;
        gs += (T::warp_filter() / 8 + lane / 8 % 2) * Gs::PITCH + position + lane / 16 * 8 + lane % 8;
        xs += (T::warp_channel() / 8 + lane / 16) * Xs::PITCH + (position + lane % 16) * K::ADVANCE;
#pragma unroll
        for (int step = 0; step < 16 * T::STEPS; step += 16) {
            uint32 a[T::M][4];
#pragma unroll
            for (int m = 0; m < T::M; ++m) load_matrices<true>(a[m], gs + 2 * m * Gs::PITCH + step);
#pragma unroll
            for (int i = 0; i < T::N * K::Y * K::X; ++i) {
                const int n = i % T::N, tap = i / T::N;
                uint32 b[4];
                load_matrices<true>(b, xs + (tap / K::X * Xs::CHUNKS + 2 * n) * Xs::PITCH +
                                           step * K::ADVANCE + tap % K::X * K::SPACING);
#pragma unroll
                for (int m = 0; m < 2 * T::M; ++m)
                    multiply_bfloat16(sums[m / 2][n][tap][m % 2], a[m / 2], b[m % 2 * 2], b[m % 2 * 2 + 1]);
            }
        }
    }

    // The first team gets the others' sums. One barrier.
    INLINE void gather(float* scratch) {
        scratch += threadIdx.x % T::TEAM_THREADS;
#pragma unroll
        for (int i = 0; i < COUNT; ++i)
            if (T::team() > 0) scratch[((T::team() - 1) * COUNT + i) * T::TEAM_THREADS] = (*this)[i];
        __syncthreads();
#pragma unroll 1
        for (int team = 1; team < T::TEAMS && T::team() == 0; ++team, scratch += COUNT * T::TEAM_THREADS)
#pragma unroll
            for (int i = 0; i < COUNT; ++i) (*this)[i] += scratch[i * T::TEAM_THREADS];
    }
};

// The median of three pixels of one channel, which no single outlier can move, as a bfloat16.
template <class X> INLINE float typical_value(const Products& p, const X* channel, bool exists) {
    float v[3];
#pragma unroll
    for (int i = 0; i < 3; ++i)
        v[i] = read_if<float>(exists,
                              channel + p.input.offset(0, (p.images - 1) / 2 * i, 0, p.y.pixels / 4 * (i + 1),
                                                       p.x.pixels / 4 * (3 - i)));
    const float median = fmax(fmin(v[0], v[1]), fmin(fmax(v[0], v[1]), v[2]));
    return from_bits<float>(from_bits<uint32>(median) & 0xffff0000);
}

struct ProductBlock {
    int x_tap, y_tap, channel, filter, split, group;

    template <class T, class K> static INLINE ProductBlock of(const Products& p) {
        int rest = blockIdx.x;
        return {p.x_chunks.take(rest) * K::X,
                p.y_chunks.take(rest) * K::Y,
                p.channel_tiles.take(rest) * T::CHANNELS,
                p.filter_tiles.take(rest) * T::FILTERS,
                p.splits.take(rest),
                rest};
    }
};

// V adjacent channels of the weight and the result move together.
template <class T, class K, int V, class Out>
INLINE void store_gradient(const Products& p, const ProductBlock& block, ProductSums<T, K>& products,
                           const float* centres, const float* g_totals, Out* __restrict__ out,
                           const float* __restrict__ weight) {
#pragma unroll
    for (int row = 0; row < 2 * T::M; ++row) {
        const int filter = T::warp_filter() + 8 * row + threadIdx.x % WARP / 4;
        const Offset first = Offset(block.group * p.filters + block.filter + filter) * p.y.taps + block.y_tap;
#pragma unroll
        for (int i = 0; i < K::Y * K::X * T::N * 4; i += V) {
            const int tap = i / (4 * T::N), n = i / 4 % T::N;
            const int channel = T::warp_channel() + 16 * n + i / 2 % 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
            const int x_tap = block.x_tap + tap % K::X;
            const bool exists = block.filter + filter < p.filters && block.channel + channel < p.channels &&
                                block.y_tap + tap / K::X < p.y.taps && x_tap < p.x.taps;
            const Offset offset =
                ((first + tap / K::X) * p.x.taps + x_tap) * p.channels + block.channel + channel;
            const auto ws = Pack<float, V>::load_if(exists, weight + offset);
            float results[V];
#pragma unroll
            for (int v = 0; v < V; ++v)
                results[v] = products.sums[row / 2][n][tap][i / 2 % 2][row % 2 * 2 + i % 2 + v] -
                             (ws[v] - centres[channel + v]) * g_totals[filter];
            Pack<Out, V>::of(results).store_global(exists, out + offset);
        }
    }
}

template <class T, class K, int V, class X, class G, class Out>
__global__ void __launch_bounds__(T::THREADS, T::RESIDENT)
    weight_gradient(const Products p, Out* __restrict__ out, const typename X::Type* __restrict__ x,
                    const float* __restrict__ weight, const typename G::Type* __restrict__ g) {
    // A stage gives up the positions whose taps pass its slots: loading a halo would take a whole further
    // pass.
    constexpr int SLOTS = T::POSITIONS * K::ADVANCE, USEFUL = (SLOTS - 1 - K::HALO) / K::ADVANCE + 1;
    using Gs = Staged<G, T::THREADS, T::FILTERS, 1, T::POSITIONS>;
    using Xs = Staged<X, T::THREADS, T::CHANNELS, K::Y, SLOTS, K::HALO>;
    constexpr int STAGE = Gs::SIZE + Xs::SIZE;
    float *centres = shared_memory<float>(), *g_totals = centres + T::CHANNELS,
          *scratch = g_totals + T::FILTERS;
    uint4* stages = reinterpret_cast<uint4*>(scratch);

    const auto block = ProductBlock::of<T, K>(p);
    const int share = p.splits.quotient(p.stages + p.splits.value - 1), begin = block.split * share;
    const int count = least(share, p.stages - begin);
    x += p.input.offset(block.group, 0, block.channel, 0, 0),
        g += p.g.offset(block.group, 0, block.filter, 0, 0);
    const int channels = p.channels - block.channel, filters = p.filters - block.filter;

    Gs gs;
    Xs xs;
    const auto load = [&](int position) {
        gs.each([&](int slot, int, auto& held) {
            int image = position + slot;
            const int out_x = p.row_positions.take(image), out_y = p.rows.take(image);
            const bool exists = slot < USEFUL && out_x < p.x.outputs && image < p.images;
            held = G::template read<8>(g + p.g.offset(0, image, Gs::channel(), out_y, out_x), p.g,
                                       exists ? filters - Gs::channel() : 0);
        });
        xs.each([&](int slot, int line, auto& held) {
            int image = position * K::ADVANCE + slot;
            const int at_x = p.row_slots.take(image) * p.sample + block.x_tap * p.x.dilation - p.x.padding;
            const int at_y =
                p.rows.take(image) * p.y.stride + (block.y_tap + line) * p.y.dilation - p.y.padding;
            const bool exists =
                unsigned(at_x) < p.x.pixels && unsigned(at_y) < p.y.pixels && image < p.images;
            held = X::template read<8>(x + p.input.offset(0, image, Xs::channel(), at_y, at_x), p.input,
                                       exists ? channels - Xs::channel() : 0);
        });
    };

    load(begin * USEFUL);
    for (int i = threadIdx.x; i < T::CHANNELS; i += T::THREADS)
        centres[i] = typical_value(p, x + i * p.input.channel, i < channels);
    for (int i = threadIdx.x; K::HALO > 0 && i < 2 * STAGE; i += T::THREADS)
        stages[i] = {};  // 0 * NaN is not 0
    __syncthreads();

    ProductSums<T, K> products;
    float g_sums[8] = {};
#pragma unroll 1
    for (int stage = 0; stage < count; ++stage) {
        uint4* buffer = stages + stage % 2 * STAGE;
        gs.store(buffer, [&](int i, float value) { return g_sums[i] += value, value; });
        const auto low = Pack<float, 4>::load(centres + Xs::channel()),
                   high = Pack<float, 4>::load(centres + Xs::channel() + 4);
        xs.store(buffer + Gs::SIZE, [&](int i, float value) { return value - (i < 4 ? low : high)[i % 4]; });
        if (stage + 1 < count) load((begin + stage + 1) * USEFUL);
        __syncthreads();
        products.template add_stage<Gs, Xs>(buffer, buffer + Gs::SIZE);
    }

    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i) scratch[Gs::first_slot() * (T::FILTERS + 1) + Gs::channel() + i] = g_sums[i];
    products.gather(scratch + Gs::PER_PASS * (T::FILTERS + 1));
    for (int filter = threadIdx.x; filter < T::FILTERS; filter += T::THREADS) {
        float total = 0;
#pragma unroll 8
        for (int i = 0; i < Gs::PER_PASS; ++i) total += scratch[i * (T::FILTERS + 1) + filter];
        g_totals[filter] = total;
    }
    __syncthreads();
    if (T::team() == 0)
        store_gradient<T, K, V>(p, block, products, centres, g_totals, out + block.split * p.split_stride,
                                weight);
}
