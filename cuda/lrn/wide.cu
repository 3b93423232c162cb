// LRN for windows too wide for registers, of RUN channels or more. A thread takes RUN channels in one column;
// their windows share a core, which it sums once.
#include "lrn/formula.cuh"

constexpr int THREADS = 512;
constexpr int RUN = 9;  // odd, so that threads along the channels use different banks

template <class C> struct alignas(8) WideTiling {
    Formula<C> formula;
    Offset images, columns;
    int channels, before, after, tile_images;
    Divisor<> tile_columns, tile_runs, column_tiles, run_tiles;
};

// Adds to sums[i] the values at those of `size` channels from first + i that lie in [low, high).
template <class C, class Value>
INLINE void add_windows(C (&sums)[RUN], Offset first, int size, Offset low, Offset high, Value value) {
    if (first >= high || first + size + RUN <= low) return;
    constexpr int CHUNK = 64;  // bounds the rounding error of a very long core
    double core = 0;
    const Offset end = least(first + size, high);
    for (Offset start = greatest(first + RUN - 1, low); start < end; start += CHUNK) {
        const int count = least<Offset>(CHUNK, end - start);
        C part = 0;
#pragma unroll 8
        for (int i = 0; i < count; ++i) part += value(start + i);
        core += part;
    }
    const auto masked = [&](Offset channel) {
        return channel >= low && channel < high ? value(channel) : C(0);
    };
    C head = core, tail = 0;
    sums[RUN - 1] += head;
#pragma unroll
    for (int i = 1; i < RUN; ++i) {
        sums[RUN - 1 - i] += head += masked(first + RUN - 1 - i);
        sums[i] += tail += masked(first + size + i - 1);
    }
}

template <bool GRADIENT, class C, class X, class G>
__global__ void __launch_bounds__(THREADS)
    lrn_wide(const WideTiling<C> p, X* __restrict__ out, const X* __restrict__ x, const G* __restrict__ g) {
    int block = blockIdx.x, own_image = threadIdx.x;
    const int own_column = p.tile_columns.take(own_image), run_start = p.tile_runs.take(own_image) * RUN;
    const int tile_rows = p.tile_runs.value * RUN, size = p.before + 1 + p.after;
    const Offset column = Offset(p.column_tiles.take(block)) * p.tile_columns.value + own_column;
    const Offset tile_first = Offset(p.run_tiles.take(block)) * tile_rows, first = tile_first + run_start;
    const Offset image = Offset(block) * p.tile_images + own_image;
    // Idle threads see an empty axis, and still reach the barriers.
    const int channels = own_image < p.tile_images && image < p.images && column < p.columns ? p.channels : 0;

    const Offset origin = image * p.channels * p.columns + column, columns = p.columns;
    const auto at = [&](auto* array, Offset channel) {
        return convert<C>(array[origin + channel * columns]);
    };
    const auto for_each_base = [&](Offset start, auto visit) {
        if (start >= channels) return;
        C squares[RUN] = {};
        add_windows(squares, start - p.before, size, 0, channels,
                    [&](Offset c) { return at(x, c) * at(x, c); });
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            if (start + i < channels) visit(i, start + i, p.formula.base(squares[i]));
    };

    // The gradient's terms pass through shared memory, a tile's worth at a time.
    C sums[RUN] = {};
    if constexpr (GRADIENT) {
        const int pitch = p.tile_columns.value;
        C* terms = shared_memory<C>() + own_image * tile_rows * pitch + own_column;
        const Offset end = least<Offset>(tile_first + tile_rows + p.before, p.channels);
        for (Offset low = greatest<Offset>(tile_first - p.after, 0); low < end; low += tile_rows) {
            const Offset high = least<Offset>(least(low + tile_rows, end), channels);
            if (low + run_start < high)
                for_each_base(low + run_start, [&](int i, Offset c, C base) {
                    terms[(run_start + i) * pitch] =
                        p.formula.term(at(g, c) * p.formula.template scale<true>(base), at(x, c), base);
                });
            __syncthreads();
            add_windows(sums, first - p.after, size, low, high,
                        [&](Offset c) { return terms[int(c - low) * pitch]; });
            __syncthreads();
        }
    }
    for_each_base(first, [&](int i, Offset c, C base) {
        C result = p.formula.template scale<true>(base);
        if constexpr (GRADIENT) result = at(g, c) * result + p.formula.coupling * (at(x, c) * sums[i]);
        else result *= at(x, c);
        write_if(true, out + (origin + c * columns), result);
    });
}
