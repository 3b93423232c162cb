// y = x * B ** -beta, where B = k + factor * (the sum of x ** 2 over a window of channels).
// The gradient is g * B ** -beta - 2 * factor * beta * x * (the sum of g * y / B over the mirrored window).
//
// Arrays are dense, as (images, channels, columns).
#pragma once
#include "common/indexing.cuh"

template <class C> struct Formula {
    C factor, k, coupling;          // coupling = -2 * factor * beta
    C minus_beta, minus_beta_rest;  // their sum is -beta to twice the digits

    INLINE C base(C squares) const { return k + factor * squares; }

    // The logarithm of a base far from 1 has few digits after the point, and a large or inexact beta
    // magnifies what it lacks. SPLIT takes the base's exponent out first.
    template <bool SPLIT> INLINE C scale(C base) const {
        if constexpr (SPLIT && sizeof(C) == 4) {
            const int biased = least<int>(from_bits<uint32>(base) >> 23, 253);
            const C whole = biased - 127, fraction = fast_log2(base * from_bits<C>((254 - biased) << 23));
            return fast_exp2(fma(minus_beta, whole, minus_beta_rest * whole + minus_beta * fraction));
        } else {
            return fast_exp2(minus_beta * fast_log2(base));
        }
    }

    // A term of the gradient's sum, from g * scale. In this order no product leaves the range early.
    static INLINE C term(C direct, C x, C base) { return direct * (x * fast_reciprocal(base)); }
};
