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
