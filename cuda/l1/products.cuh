// The weight gradient's arithmetic: a warp multiplies 16 filters of g by 8 channels of x, over four strips.
//
// Both forms add to sums[tap][2 * i + j] of a lane the product of filter `lane / 4 + 8 * i` and channel
// `lane % 4 * 2 + j`, which is how tensor cores lay out their result.
#pragma once
#include "common/numbers.cuh"

constexpr int WARP_STRIPS = 4;

// A value of type T as the sum of two TF32 numbers. Three of the four products of two such pairs give
// float32's accuracy ("3xTF32").
template <class T> struct SplitTf32 {
    static constexpr bool HAS_LOW = sizeof(T) > 2 || SAME<T, int16> || SAME<T, uint16>;
    float high, low;

    // Growing by about half of TF32's spacing before truncating rounds to about the nearest. Exact rounding
    // would take the largest floats to infinity.
    //
    // `use` changes the growth by an ulp, so that a value is split anew for each use. Left to share one
    // split, the compiler copies it into adjacent registers before every product, or spills.
    INLINE SplitTf32(float x, int use = 0)
        : high(HAS_LOW ? truncated(multiply_without_overflow(x, 1 + 0x1.6p-12f + use * 0x1p-23f)) : x),
          low(x - high) {}

    static INLINE float truncated(float x) { return from_bits<float>(from_bits<uint32>(x) & 0xffffe000); }
};

// A lane brings strip `lane % 4` of its two filters, and of channel `lane / 4`. X and G are the stored types.
template <class S, class X, class G>
INLINE void add_on_tensor_cores(float (&sums)[S::TAPS][4], const float (&g)[2][S::LENGTH],
                                const float (&x)[S::INPUTS], int use) {
    // Tensor cores truncate as they add, which would bias a long sum: they start afresh each time.
    float fresh[S::TAPS][4] = {};
#pragma unroll
    for (int m = 0; m < S::LENGTH / 2; ++m) {
        const SplitTf32<G> a[4] = {g[0][m], g[1][m], g[0][m + 4], g[1][m + 4]};
        const float a_high[4] = {a[0].high, a[1].high, a[2].high, a[3].high},
                    a_low[4] = {a[0].low, a[1].low, a[2].low, a[3].low};
#pragma unroll
        for (int tap = 0; tap < S::TAPS; ++tap) {
            const SplitTf32<X> b[2] = {{x[S::input(m, tap)], 2 * use},
                                       {x[S::input(m + 4, tap)], 2 * use + 1}};
            const float b_high[2] = {b[0].high, b[1].high}, b_low[2] = {b[0].low, b[1].low};
            if constexpr (SplitTf32<G>::HAS_LOW) multiply_tf32(fresh[tap], a_low, b_high);
            if constexpr (SplitTf32<X>::HAS_LOW) multiply_tf32(fresh[tap], a_high, b_low);
            multiply_tf32(fresh[tap], a_high, b_high);
        }
    }
#pragma unroll
    for (int i = 0; i < S::TAPS * 4; ++i) sums[i / 4][i % 4] += fresh[i / 4][i % 4];
}

// A lane reads all four strips of its own filters and channels, from the shared tiles Gs and Xs.
template <class S, class Xs, class Gs, class C>
INLINE void add_with_fma(C (&sums)[S::TAPS][4], const C* g_row, const C* x_row) {
#pragma unroll 1
    for (int strip = 0; strip < WARP_STRIPS; ++strip) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            C g[S::LENGTH], x[S::INPUTS];
            Gs::read(g, g_row + i / 2 * 8 * Gs::ROW_PITCH + strip * Gs::STRIP_PITCH);
            Xs::read(x, x_row + i % 2 * Xs::ROW_PITCH + strip * Xs::STRIP_PITCH);
#pragma unroll
            for (int j = 0; j < S::TAPS * S::LENGTH; ++j)
                sums[j / S::LENGTH][i] += g[j % S::LENGTH] * x[S::input(j % S::LENGTH, j / S::LENGTH)];
        }
    }
}
