// A thread's part of a tile of sums: ROWS pixels, 8 apart, by QUADS fours of outputs, 16 apart. Lane 4 * i +
// j starts at pixel i and output 4 * j of its warp's part, which is how tensor cores deal out their results.
//
// A stage in shared memory is [chunk][the tile's pixels, then its columns of weights].
#pragma once
#include "l1/packed/formats.cuh"

template <int ROWS_, int QUADS_, int PIXEL_WARPS_, int OUTPUT_WARPS, int CHUNKS_, int RESIDENT_> struct Tile {
    static constexpr int ROWS = ROWS_, QUADS = QUADS_, PIXEL_WARPS = PIXEL_WARPS_;
    static constexpr int CHUNKS = CHUNKS_;      // in a stage
    static constexpr int RESIDENT = RESIDENT_;  // the blocks that share a multiprocessor's registers
    static constexpr int PIXELS = 8 * ROWS * PIXEL_WARPS, OUTPUTS = 16 * QUADS * OUTPUT_WARPS;
    static constexpr int THREADS = WARP * PIXEL_WARPS * OUTPUT_WARPS;

    // The first of this thread's warp.
    static INLINE int warp_pixel() { return threadIdx.x / WARP % PIXEL_WARPS * 8 * ROWS; }
    static INLINE int warp_output() { return threadIdx.x / WARP / PIXEL_WARPS * 16 * QUADS; }
};

template <class Format, class T> constexpr int PITCH = T::PIXELS + T::OUTPUTS * Format::PLANES;

// Each lane adds its own terms, with the format's arithmetic.
template <class Format, class T, class A = typename Format::Arithmetic> struct Fragment {
    using Total = typename A::Total;
    static constexpr int ROWS = T::ROWS, OUTPUTS = 4 * T::QUADS;
    static_assert(4 * T::CHUNKS <= A::MOST_ADDS);
    Total totals[ROWS][OUTPUTS] = {};
    Total source_totals[ROWS / 4] = {};  // the four lanes that have the same pixels take one in four each
    uint32 anchors[ROWS][OUTPUTS];

    // The terms would drop a NaN in x, so the total starts with it.
    INLINE void anchor(int row, int output, float x) {
        if constexpr (A::ANCHORED) anchors[row][output] = Format::anchor(x), totals[row][output] = 0 * x;
    }

    INLINE void add_stage(const uint4* stage, int chunks) {
        const uint4* sources = stage + T::warp_pixel() + threadIdx.x % WARP / 4;
        const uint4* weights = stage + T::PIXELS + T::warp_output() + column_of(threadIdx.x % 4 * 4);
        uint32 sums[ROWS][OUTPUTS], source_sums[ROWS / 4];
        each_sum(sums, source_sums, [](uint32& sum, Total total) { sum = A::resume(total); });
#pragma unroll 1
        for (int chunk = 0; chunk < chunks;
             ++chunk, sources += PITCH<Format, T>, weights += PITCH<Format, T>) {
            Pack<uint32, 4> ws[OUTPUTS];
#pragma unroll
            for (int j = 0; j < OUTPUTS; ++j) ws[j] = words(weights[j / 4 * 16 + column_of(j % 4)]);
#pragma unroll
            for (int i = 0; i < ROWS; ++i) {
                const auto source = words(sources[8 * i]);
#pragma unroll
                for (int k = 0; k < 4; ++k)
#pragma unroll
                    for (int j = 0; j < OUTPUTS; ++j)
                        sums[i][j] = A::add(sums[i][j], source[k], ws[j][k], A::ANCHORED ? anchors[i][j] : 0);
            }
            if constexpr (A::SUMS_SOURCE) {
#pragma unroll
                for (int i = 0; i < ROWS / 4; ++i) {
                    const auto source = words(sources[8 * (4 * i + threadIdx.x % 4)]);
#pragma unroll
                    for (int k = 0; k < 4; ++k) source_sums[i] = A::add_source(source_sums[i], source[k]);
                }
            }
        }
        each_sum(sums, source_sums, [](uint32 sum, Total& total) { total = A::bank(total, sum); });
    }

    // The whole warp calls this.
    INLINE Total source_sum(int row) const {
        if constexpr (!A::SUMS_SOURCE) return 0;
        else return __shfl_sync(~0u, source_totals[row / 4], threadIdx.x % WARP / 4 * 4 + row % 4);
    }

    INLINE float result(const Format& format, int row, int output, Total source_sum, float x) const {
        return format.result(&totals[row][output], source_sum, x);
    }

   private:
    static INLINE Pack<uint32, 4> words(uint4 chunk) { return {{chunk.x, chunk.y, chunk.z, chunk.w}}; }

    template <class Visit>
    INLINE void each_sum(uint32 (&sums)[ROWS][OUTPUTS], uint32 (&source_sums)[ROWS / 4], Visit visit) {
#pragma unroll
        for (int i = 0; i < ROWS * OUTPUTS; ++i)
            visit(sums[i / OUTPUTS][i % OUTPUTS], totals[i / OUTPUTS][i % OUTPUTS]);
#pragma unroll
        for (int i = 0; i < ROWS / 4; ++i) visit(source_sums[i], source_totals[i]);
    }
};

// A format with no arithmetic of its own has products, on tensor cores. Chunks past the end are zeros.
template <class Format, class T> struct Fragment<Format, T, void> {
    static constexpr int PLANES = Format::PLANES;
    static_assert(T::CHUNKS % 2 == 0);
    float sums[T::ROWS / 2][T::QUADS * PLANES][2][4] = {};

    INLINE void anchor(int, int, float) {}

    INLINE void add_stage(const uint4* stage, int) {
        const int lane = threadIdx.x % WARP;
        const uint4* sources = stage + lane / 16 * PITCH<Format, T> + T::warp_pixel() + lane % 16;
        const uint4* weights = stage + lane / 8 % 2 * PITCH<Format, T> + T::PIXELS +
                               T::warp_output() * PLANES + lane / 16 * 8 + lane % 8;
#pragma unroll
        for (int chunk = 0; chunk < T::CHUNKS; chunk += 2) {
            uint32 b[T::QUADS * PLANES][4];
#pragma unroll
            for (int n = 0; n < T::QUADS * PLANES; ++n)
                load_matrices<false>(b[n], weights + chunk * PITCH<Format, T> + 16 * n);
#pragma unroll
            for (int m = 0; m < T::ROWS / 2; ++m) {
                uint32 a[4];
                load_matrices<false>(a, sources + chunk * PITCH<Format, T> + 16 * m);
#pragma unroll
                for (int n = 0; n < T::QUADS * PLANES * 2; ++n)
                    multiply_bfloat16(sums[m][n / 2][n % 2], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
            }
        }
    }

    INLINE float source_sum(int) const { return 0; }

    INLINE float result(const Format& format, int row, int output, float, float x) const {
        float planes[PLANES];
#pragma unroll
        for (int plane = 0; plane < PLANES; ++plane)
            planes[plane] =
                sums[row / 2][output / 4 * PLANES + plane][output % 4 / 2][row % 2 * 2 + output % 2];
        return format.result(planes, 0, x);
    }
};
