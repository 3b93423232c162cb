// The ways to round a call's operands, and to read the sums of the rounded ones. A format has:
//
//     Value                        what is stored of an operand; a chunk is 16 bytes of them
//     GRADIENT                     whether the source is g, and a result needs its own x
//     PLANES                       how many rounded values a weight becomes, each with a sum of its own
//     choose(p, sample, surveys)   the format for this call, found by a whole block
//     fits                         false if the format cannot keep its bounds on these operands
//     source(value, seed, fits)    the rounded value, as float; clears `fits` if it cannot be held
//     weight(w, plane, seed, fits, constant)    the same, adding to the constant of the weight's output
//     result(sums, source_sum, x)  a result, less its constant
#pragma once
#include "l1/arithmetic.cuh"
#include "l1/packed/sample.cuh"

// The forward pass at 2 to 8 bits. Values are stored as levels: steps above the grid's first point.
struct ByteGrid {
    using Value = uint8;
    using Arithmetic = ByteDifference;
    static constexpr bool GRADIENT = false;
    static constexpr int PLANES = 1;
    Grid<float> grid;
    bool fits;

    static INLINE ByteGrid choose(const Packing& p, const Sample&, const Reach<float>* surveys) {
        return {Grid<float>::over(p.range, surveys), true};
    }
    INLINE float source(float x, uint32, bool& fits) const {
        fits &= is_finite(x);
        return grid.clipped(x) - grid.first;
    }
    INLINE float weight(float w, int, uint32, bool&, float& constant) const {
        const float steps = rint(grid.clipped(w));
        constant -= fabs(w) - fabs(grid.step * steps);
        return steps - grid.first;
    }
    INLINE float result(const uint32* sums, uint32, float) const { return -grid.step * float(*sums); }
};

// The forward pass at 16 bits, by |x - w| = x + w - 2 * min(x, w). A weight beyond the grid is beyond every
// x, so clipping it loses only a constant.
struct WordGrid {
    using Value = uint16;
    using Arithmetic = WordMinimum;
    static constexpr bool GRADIENT = false;
    static constexpr int PLANES = 1;
    // The grid's width, in standard deviations of x. Rounding then errs by about 0.2% of the spread.
    static constexpr float DEVIATIONS = 128;
    Grid<float> grid;
    bool fits;

    static INLINE WordGrid choose(const Packing&, const Sample& sample, const Reach<float>*) {
        const float below = sample.largest([](Draw d) { return -fmin(d.x, d.other_x); });
        const float above = sample.largest([](Draw d) { return fmax(d.x, d.other_x); });
        const float per_width = 1 / (below + above);
        const auto square = [=](Draw d) {
            return (d.x - d.other_x) * per_width * (d.x - d.other_x) * per_width;
        };
        // Without the largest, since one outlier weighs far more in the sample than in the array.
        const float variance = (sample.mean(square) - sample.largest(square) / SAMPLE_SIZE) / 2;
        const float widening = DEVIATIONS * sqrt(variance);
        const auto grid = Grid<float>::over(-below * widening, above * widening, 65535);
        return {grid, grid.step > 0 && is_finite(grid.step)};
    }
    // Many equal values would all round the same way, and their errors add up. Noise of less than half a step
    // makes each right on average, and leaves 0 as it is.
    INLINE float dithered(float steps, uint32 seed) const {
        return steps - grid.first + (from_bits<float>(seed >> 9 | 0x3f800000) * 0.98f - 1.47f);
    }
    INLINE float source(float x, uint32 seed, bool& fits) const {
        const float steps = grid.clipped(x);
        fits &= steps == x * grid.inverse;
        return dithered(steps, seed);
    }
    INLINE float weight(float w, int, uint32 seed, bool&, float& constant) const {
        const float steps = grid.clipped(w), level = rint(dithered(steps, seed));
        constant -= fabs(w - grid.step * steps) + grid.step * level;
        return level;
    }
    INLINE float result(const uint32* sums, uint32 source_sum, float) const {
        return grid.step * float(int32(2 * *sums - source_sum));
    }
};

// The input gradient at 16 bits, by clip(w - x, -1, 1) = 2 * clip(w / 2 + (1 - x) / 2, 0, 1) - 1.
struct Float16Terms {
    using Value = float16;
    using Arithmetic = SaturatedDifference;
    static constexpr bool GRADIENT = true;
    static constexpr int PLANES = 1;
    static constexpr float LARGEST = 65504;
    float scale, unit;  // on g, and its inverse
    bool fits;

    // A term errs by about 0.001, and more where both operands are large. That must be small beside the
    // terms, and beside their differences, which are all that is left where g sums to 0 over the filters.
    static INLINE Float16Terms choose(const Packing&, const Sample& sample, const Reach<float>*) {
        const auto squared = [](float value) { return value * value; };
        const float power = sample.mean([=](Draw d) { return squared(clip_to_unit(d.w - d.x)); });
        const float variance = sample.mean(
            [=](Draw d) { return squared(clip_to_unit(d.w - d.x) - clip_to_unit(d.other_w - d.x)) / 2; });
        const float size = sample.mean([](Draw d) { return fmin(fabs(d.w), fabs(d.x)); });
        const float unit = 4 * sample.largest([](Draw d) { return fabs(d.g); });
        return {1 / unit, unit,
                power > squared(0.45f) && variance > squared(0.15f) && size < 6 && is_finite(unit)};
    }
    INLINE float source(float g, uint32, bool& fits) const {
        fits &= fabs(g * scale) < LARGEST / (Arithmetic::MOST_ADDS + 1);
        return g * scale;
    }
    INLINE float weight(float w, int, uint32, bool& fits, float&) const {
        fits &= fabs(w) < 1024;  // beyond, it could not be told from an x that is close by
        return w / 2;
    }
    static INLINE uint32 anchor(float x) { return round_pair<false>(0.5f - x / 2, 0.5f - x / 2); }
    INLINE float result(const float* sums, float source_sum, float) const {
        return unit * (2 * *sums - source_sum);
    }
};

// The input gradient at 2 to 8 bits. At a fixed x, a knot, it is an ordinary transposed convolution with the
// weights clip(w - x, -1, 1), which tensor cores take. A result is the parabola through three of those, at
// its own x.
struct Knots {
    using Value = bfloat16;
    using Arithmetic = void;
    static constexpr bool GRADIENT = true;
    static constexpr int PLANES = 3;
    float centre, per_width;
    float xs[PLANES], ts[PLANES];  // the knots, and their `squashed` values
    float per_gap[PLANES];         // 1 / (t1 - t0), 1 / (t2 - t1) and 1 / (t2 - t0)
    bool fits;

    // Far from the weights the gradient levels off, so the parabola is one in a variable that does too.
    INLINE float squashed(float x) const {
        const float z = (x - centre) * per_width;
        return z * fast_inverse_root(1 + z * z);
    }

    // The knots cover the values that are not 0: after a ReLU, the gradient of the others is thrown away.
    static INLINE Knots choose(const Packing&, const Sample& sample, const Reach<float>*) {
        const auto counts = [](Draw d) { return d.x != 0 && is_finite(d.x); };
        const float share = sample.mean(counts);
        const auto mean = [&](auto function, float otherwise) {
            const float total = sample.mean([=](Draw d) { return counts(d) ? function(d.x) : 0; });
            return share > 0 ? total / share : otherwise;
        };
        // Outliers count as this.
        const float cap = 16 * fast_exp2(mean([](float x) { return fast_log2(fabs(x)); }, 0));
        const auto capped = [=](float x) { return fmin(fmax(x, -cap), cap); };
        const float centre = mean(capped, 0.5f);
        const float depth = sample.largest([=](Draw d) { return centre - capped(d.x); });
        const float deviation = fmax(mean([=](float x) { return fabs(capped(x) - centre); }, 0.5f),
                                     fmax(depth / 8, cap / 0x1p14f));
        // Fitted to trained networks. The further x is from symmetric, the higher the knots move.
        const float reach = fmin(depth / deviation, 2.2f);
        const float places[PLANES] = {-0.85f * reach, 0.66f - 0.3f * reach, 3.1f - 0.5f * reach};

        Knots knots{centre, 1 / (4 * deviation)};
#pragma unroll
        for (int i = 0; i < PLANES; ++i)
            knots.ts[i] = knots.squashed(knots.xs[i] = centre + deviation * places[i]);
#pragma unroll
        for (int i = 0; i < PLANES; ++i) knots.per_gap[i] = 1 / (knots.ts[i ? 2 : 1] - knots.ts[i % 2]);
        knots.fits = true;
        return knots;
    }
    INLINE float source(float g, uint32, bool&) const { return g; }
    INLINE float weight(float w, int plane, uint32, bool&, float&) const {
        return clip_to_unit(w - xs[plane]);
    }
    INLINE float result(const float* sums, float, float x) const {
        const float t = squashed(x), slope = (sums[1] - sums[0]) * per_gap[0];
        const float curvature = ((sums[2] - sums[1]) * per_gap[1] - slope) * per_gap[2];
        return sums[0] + (t - ts[0]) * (slope + (t - ts[1]) * curvature);
    }
};

constexpr int MOST_PACK_BLOCKS = WARP * 16;

// What packing leaves for the sum.
template <class Format> struct Verdict {
    int32 gate;  // set by the sum: whether the exact kernel must run after it
    Format format;
    alignas(16) uint8 misfits[MOST_PACK_BLOCKS];  // from each block

    // The whole warp calls this.
    INLINE bool fits() const {
        const uint4 some = reinterpret_cast<const uint4*>(misfits)[threadIdx.x % WARP];
        return !__any_sync(~0u, (some.x | some.y | some.z | some.w) != 0);
    }
};
