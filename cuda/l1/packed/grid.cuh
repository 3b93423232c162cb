// The grid that both operands of a forward pass are rounded to: the multiples of `step` from `first` to
// `last`.
#pragma once
#include "common/reduce.cuh"

// How far the finite values of x reach on each side of 0, as far as one block of the survey has seen.
template <class C> struct Reach {
    C below, above;
};

struct GridRange {
    double lowest, highest;  // unless there is a survey
    int levels;              // the number of steps
    int surveys;             // its blocks
};

template <class C> struct Grid {
    C step, inverse, first, last;

    // In double, since a range that is symmetric about 0 puts `first` on a rounding tie.
    static INLINE Grid over(double lowest, double highest, int levels) {
        const double step = (highest - lowest) / levels;
        if (!(step > (sizeof(C) == 4 ? 0x1p-126 : 0x1p-1022))) return {};  // everything rounds to 0
        const double first = rint(lowest / step);
        return {C(step), C(1 / step), C(first), C(first + levels)};
    }

    // The whole block calls this.
    static INLINE Grid over(const GridRange& range, const Reach<C>* surveys) {
        if (!surveys) return over(range.lowest, range.highest, range.levels);
        C below = 0, above = 0;
        for (int i = threadIdx.x; i < range.surveys; i += blockDim.x)
            below = fmax(below, surveys[i].below), above = fmax(above, surveys[i].above);
        below = across_block<Maximum>(below), above = across_block<Maximum>(above);
        return over(-below, above, range.levels);
    }

    // In steps from 0, and not yet rounded.
    INLINE C clipped(C value) const { return fmin(fmax(value * inverse, first), last); }
    INLINE C rounded(C value) const { return step * rint(clipped(value)); }
};

template <class C> INLINE bool is_finite(C value) { return value - value == 0; }
