// The search's epilogues. Outputs are queries, and x goes over the rows of the data, in runs of RUN.
//
// A query's k nearest rows lie in the k runs with the least minima. So one pass keeps only each run's
// minimum, l1/search/select.cu chooses the runs, and a second pass stores the distances in those.
#pragma once
#include "common/reduce.cuh"
#include "l1/epilogues.cuh"

struct Least {
    template <class Key> INLINE Key operator()(Key a, Key b) const { return least(a, b); }
};

// Lowers out[query's offset + row / RUN], which starts as NaN; the least is the same in any order. A distance
// is never negative, so its bits order as an unsigned integer, its Key, with every NaN after infinity.
template <int RUN> struct RunMinima : Unchanged {
    // A thread has `count` rows from `row` on, for each of N queries. offset_of(n) is negative for a query
    // that does not exist. The lane STRIP_LANES on has the next strip. The whole warp calls this.
    template <int STRIP_LANES, class Key, class C, int N, int LENGTH, class OffsetOf>
    static INLINE void take(Key* out, const C (&sums)[N][LENGTH], int row, int count, OffsetOf offset_of) {
        static_assert(RUN % LENGTH == 0);
        constexpr int RUN_LANES = least(RUN / LENGTH, WARP / STRIP_LANES) * STRIP_LANES;
        Key minima[N];
        const auto find_minima = [&](int rows) {
#pragma unroll
            for (int n = 0; n < N; ++n) {
                minima[n] = ~Key(0);
#pragma unroll
                for (int m = 0; m < LENGTH; ++m)
                    if (m < rows) minima[n] = least(minima[n], from_bits<Key>(sums[n][m]));
            }
        };
        if (count >= LENGTH) find_minima(LENGTH);  // compiled apart, with no test for each row
        else find_minima(count);

#pragma unroll
        for (int n = 0; n < N; ++n) minima[n] = warp_reduce<Least>(minima[n], STRIP_LANES, RUN_LANES);
        if (count <= 0 || threadIdx.x % RUN_LANES >= STRIP_LANES) return;
        out += unsigned(row) / RUN;
#pragma unroll
        for (int n = 0; n < N; ++n)
            if (const Offset offset = offset_of(n); offset >= 0) atomicMin(out + offset, minima[n]);
    }
};

// For l1/direct.cu, with y over the chosen runs, which are laid out by the extra array's strides.
template <int RUN> struct InChosenRuns : Unchanged {
    const int32* runs;

    INLINE InChosenRuns(const int32* runs) : runs(runs) {}
    INLINE int first_row(Offset offset) const { return runs[offset] * RUN; }
};

template <class Epilogue> constexpr bool TAKES_SUMS = false;
template <int RUN> constexpr bool TAKES_SUMS<RunMinima<RUN>> = true;
template <class Epilogue> constexpr bool CHOOSES_ROWS = false;
template <int RUN> constexpr bool CHOOSES_ROWS<InChosenRuns<RUN>> = true;
