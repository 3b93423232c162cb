// A strip is a run of results along x that one thread sums. Their taps overlap, so they share loads.
#pragma once
#include "common/indexing.cuh"

// LENGTH results at TAPS taps. They read a fragment of INPUTS source values, which is loaded in aligned packs
// of PACK_WIDTH, and so starts SHIFT values early. RAGGED: a window's last chunk of taps may be shorter.
//
// With two PHASES, the results are both phases of a stride of 2, so that they are contiguous in memory.
// Positions then count half pixels of the source, and a tap at an odd one does not reach the result.
template <int LENGTH_, int TAPS_, int ADVANCE_, int SPACING_, int PACK_WIDTH_, int SHIFT_, bool RAGGED_,
          int PHASES_>
struct Strip {
    static constexpr int LENGTH = LENGTH_, TAPS = TAPS_, ADVANCE = ADVANCE_, SPACING = SPACING_;
    static constexpr int PACK_WIDTH = PACK_WIDTH_, SHIFT = SHIFT_, PHASES = PHASES_;
    static constexpr bool RAGGED = RAGGED_;
    static constexpr int INPUTS =
        round_up((SHIFT + (LENGTH - 1) * ADVANCE + (TAPS - 1) * SPACING) / PHASES + 1, PACK_WIDTH);

    static INLINE constexpr int position(int m, int tap) { return SHIFT + m * ADVANCE + tap * SPACING; }
    static INLINE constexpr bool reaches(int m, int tap) { return position(m, tap) % PHASES == 0; }
    static INLINE constexpr int input(int m, int tap) { return position(m, tap) / PHASES; }

    // The innermost loop: one tap of one weight against the fragment.
    template <class Arithmetic, class Accumulator, class Operand>
    static INLINE void add_tap(Accumulator (&sums)[LENGTH], const Operand (&fragment)[INPUTS], int tap,
                               Operand weight, const Operand (&anchors)[LENGTH]) {
#pragma unroll
        for (int m = 0; m < LENGTH; ++m)
            if (reaches(m, tap))
                sums[m] = Arithmetic::add(sums[m], fragment[input(m, tap)], weight, anchors[m]);
    }
};

// N values from global memory, `stride` apart, in aligned packs of V. Value i exists if
// 0 <= start + i * step < extent, or else is 0.
template <int V = 1, class C, int N, class T>
INLINE void read_strip(C (&values)[N], const T* address, Offset stride, int start, int step,
                       unsigned extent) {
#pragma unroll
    for (int i = 0; i < N; i += V) {
        const auto pack =
            Pack<T, V>::load_if(unsigned(start + i * step) < extent, address + (V > 1 ? i : i * stride));
#pragma unroll
        for (int v = 0; v < V; ++v) values[i + v] = convert<C>(pack[v]);
    }
}
