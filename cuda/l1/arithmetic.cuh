// The ways to add a term to a sum. An arithmetic has:
//
//     Operand       what a register holds of the source, the weight or the anchors
//     Accumulator   what holds a sum
//     TERMS         how many channels one Operand holds; if several, the arrays are stored as Operands
//     ANCHORED      whether a term reads its result's anchor, an element of the extra array
//     add(sum, source, weight, anchor)
//
// Tiles are filled up with zeros, so a zero source with a zero weight must add nothing.
#pragma once
#include "common/numbers.cuh"

template <class C, bool ANCHORED_ = false> struct FloatArithmetic {
    using Operand = C;
    using Accumulator = C;
    static constexpr int TERMS = 1;
    static constexpr bool ANCHORED = ANCHORED_;
};

// The adder negates the sum in its epilogue: subtracting an absolute value would take a third instruction.
template <class C> struct AbsoluteDifference : FloatArithmetic<C> {
    static INLINE C add(C sum, C source, C weight, C) { return sum + fabs(source - weight); }
};

// The adder's input gradient.
template <class C> struct ClippedDifference : FloatArithmetic<C, true> {
    static INLINE C add(C sum, C g, C weight, C x) { return sum + g * clip_to_unit(weight - x); }
};

// The distance's gradient. Magnified, any normal difference clips to its sign, while 0 and NaN stay.
template <class C> struct SignOfDifference : FloatArithmetic<C, true> {
    static INLINE C add(C sum, C g, C other, C own) {
        return sum + g * clip_to_unit((own - other) * C(sizeof(C) == 4 ? 0x1p126 : 0x1p1022));
    }
};

// Several channels in a register. A type that cannot hold a long sum is banked into a Total after MOST_ADDS,
// and `resume` gives the sum to go on from. If the result also needs the sum of the source alone, SUMS_SOURCE
// is set.
template <int TERMS_> struct IntegerArithmetic {
    using Operand = uint32;
    using Accumulator = uint32;
    using Total = uint32;
    static constexpr int TERMS = TERMS_, MOST_ADDS = 1 << 15;
    static constexpr bool ANCHORED = false;
    static INLINE Accumulator resume(Total total) { return total; }
    static INLINE Total bank(Total, Accumulator sum) { return sum; }
};

struct ByteDifference : IntegerArithmetic<4> {
    static constexpr bool SUMS_SOURCE = false;
    static INLINE uint32 add(uint32 sum, uint32 source, uint32 weight, uint32) {
        return add_byte_differences(sum, source, weight);
    }
};

struct SignedByteDifference : IntegerArithmetic<4> {
    static INLINE uint32 add(uint32 sum, uint32 source, uint32 weight, uint32) {
        return add_byte_differences<true>(sum, source, weight);
    }
};

// Of unsigned 16-bit words, whose difference has no instruction.
struct WordMinimum : IntegerArithmetic<2> {
    static constexpr bool SUMS_SOURCE = true;
    static INLINE uint32 add(uint32 sum, uint32 source, uint32 weight, uint32) {
        return add_uint16_pair(sum, min_uint16_pair(source, weight));
    }
    static INLINE uint32 add_source(uint32 sum, uint32 source) { return add_uint16_pair(sum, source); }
};

// g * clip(weight + anchor, 0, 1), on pairs of float16.
struct SaturatedDifference {
    using Operand = uint32;
    using Accumulator = uint32;
    using Total = float;
    static constexpr int TERMS = 2, MOST_ADDS = 32;
    static constexpr bool ANCHORED = true, SUMS_SOURCE = true;
    static constexpr uint32 ONES = 0x3c003c00;
    static INLINE uint32 add(uint32 sum, uint32 g, uint32 weight, uint32 anchor) {
        return fma_float16_pair(g, saturated_float16_sum(weight, anchor), sum);
    }
    static INLINE uint32 add_source(uint32 sum, uint32 g) { return fma_float16_pair(g, ONES, sum); }
    static INLINE Accumulator resume(Total) { return 0; }
    static INLINE Total bank(Total total, Accumulator sum) {
        return total + float16_to_float(sum) + float16_to_float(sum >> 16);
    }
};
