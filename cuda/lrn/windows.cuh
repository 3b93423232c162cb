// Sums over windows too wide to unroll. A thread takes a run of channels in one column; their windows share a
// core, which it sums once.
#pragma once
#include "lrn/formula.cuh"

template <class C> constexpr int THREADS = sizeof(C) == 4 ? 512 : 384;  // as registers allow
constexpr int RUN = 9;  // odd, so that threads along the channels use different banks

template <class C> struct alignas(8) WideTiling {
    Formula<C> formula;
    Offset images, columns;
    int channels, before, after, tile_images;
    int lead, owned;  // the channels that a tile computes before those that it stores; and those
    Divisor<> tile_columns, tile_runs, column_tiles, run_tiles;
};

// Adds to sums[i] the values from first + i - before to first + i + after that lie in [low, high).
// value(channel, exists) does not branch, so that loads go out together. With COARSE, `whole_runs` is the sum
// of the runs that lie wholly in the core, and only the channels around those are read.
template <bool COARSE, class C, class Value>
INLINE void add_windows(C (&sums)[RUN], Offset first, int before, int after, Offset low, Offset high,
                        C whole_runs, Value value) {
    const Offset begin = first + RUN - 1 - before, end = first + after + 1;  // of the core
    const auto masked = [&](Offset channel, bool wanted = true) {
        return value(channel, wanted && channel >= low && channel < high);
    };
    C head = 0, tail = 0, core = 0;
#pragma unroll
    for (int i = 1; i < RUN; ++i) {
        sums[RUN - 1 - i] += head += masked(begin - i);
        sums[i] += tail += masked(end + i - 1);
    }
    if constexpr (COARSE) {
        const int leading = (before + 1) % RUN, trailing = (after + 1) % RUN;
#pragma unroll
        for (int i = 0; i < RUN - 1; ++i)
            core += masked(begin + i, i < leading) + masked(end - 1 - i, i < trailing);
        core += whole_runs;
    } else {
        constexpr int GROUP = 8;
        const Offset stop = least(end, high);
        Offset channel = greatest(begin, low);
#pragma unroll 1
        for (; channel + GROUP <= stop; channel += GROUP) {
            C group = 0;
#pragma unroll
            for (int i = 0; i < GROUP; ++i) group += value(channel + i, true);
            core += group;
        }
        if (channel < stop) {
#pragma unroll
            for (int i = 0; i < GROUP - 1; ++i) core += value(channel + i, channel + i < stop);
        }
    }
#pragma unroll
    for (int i = 0; i < RUN; ++i) sums[i] += core;
}

// A thread's run. Beside an array, a coarse one has a value for each run in place of each channel.
template <class C> struct Run {
    const WideTiling<C>& p;
    int tile_image, tile_column, start;  // in the block's tile
    Offset first_owned, first;           // channels: the first that the tile stores, and the run's
    int channels;                        // idle threads see an empty axis, and still reach the barriers
    Offset origin, coarse;               // of the column in an array, and of the run in a coarse one

    INLINE Run(const WideTiling<C>& p) : p(p) {
        int block = blockIdx.x;
        tile_image = threadIdx.x;
        tile_column = p.tile_columns.take(tile_image), start = p.tile_runs.take(tile_image) * RUN;
        const Offset column = Offset(p.column_tiles.take(block)) * p.tile_columns.value + tile_column;
        first_owned = Offset(p.run_tiles.take(block)) * p.owned, first = first_owned - p.lead + start;
        const Offset image = Offset(block) * p.tile_images + tile_image;
        channels = tile_image < p.tile_images && image < p.images && column < p.columns ? p.channels : 0;
        origin = image * p.channels * p.columns + column;
        coarse = (image * ((p.channels - 1) / RUN + 1) + first / RUN) * p.columns + column;
    }

    INLINE bool exists() const { return first >= 0 && first < channels; }
    INLINE bool is_owned() const { return exists() && first >= first_owned && first - first_owned < p.owned; }

    template <class T> INLINE C at(const T* array, Offset channel, bool exists) const {
        return read_if<C>(exists, array + (origin + channel * p.columns));
    }

    template <class T> INLINE void read(C (&values)[RUN], const T* array) const {
#pragma unroll
        for (int i = 0; i < RUN; ++i) values[i] = at(array, first + i, first + i < channels);
    }

    template <class T> INLINE void write(T* array, const C (&values)[RUN]) const {
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            Pack<T, 1>::of(values + i)
                .store_global(first + i < channels, array + (origin + (first + i) * p.columns));
    }

    // `cores` is a coarse array of what `add_windows` takes as `whole_runs`.
    template <bool COARSE, bool SQUARES, class T>
    INLINE void sum_windows(C (&sums)[RUN], const T* array, const C* cores, int before, int after) const {
#pragma unroll
        for (int i = 0; i < RUN; ++i) sums[i] = 0;
        add_windows<COARSE>(sums, first, before, after, 0, channels, COARSE ? cores[coarse] : 0,
                            [&](Offset channel, bool exists) {
                                const C value = at(array, channel, exists);
                                return SQUARES ? value * value : value;
                            });
    }
};

// A run's x and bases, and in `scaled` x * scale, or for the gradient g * scale.
template <class C> struct Normalized {
    C xs[RUN], bases[RUN], scaled[RUN];

    template <bool GRADIENT, bool COARSE, class X, class G>
    INLINE void compute(const Run<C>& run, const X* x, const G* g, const C* cores) {
        const Formula<C>& formula = run.p.formula;
        run.read(xs, x);
        if constexpr (GRADIENT) run.read(scaled, g);
        run.template sum_windows<COARSE, true>(bases, x, cores, run.p.before, run.p.after);
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            bases[i] = formula.base(bases[i]);
            scaled[i] = (GRADIENT ? scaled[i] : xs[i]) * formula.template scale<true>(bases[i]);
        }
    }

    INLINE C term(int i) const { return Formula<C>::term(scaled[i], xs[i], bases[i]); }

    // Given the terms' sums over the mirrored windows.
    INLINE void complete_gradient(const Formula<C>& formula, const C (&sums)[RUN]) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) scaled[i] += formula.coupling * (xs[i] * sums[i]);
    }
};
