// y = x * B ** -beta, where B = k + factor * (the sum of x ** 2 over a window of channels).
// The gradient is g * B ** -beta - 2 * factor * beta * x * (the sum of g * y / B over the mirrored window).
//
// Arrays are dense, as (images, channels, columns).
#pragma once
#include "common/indexing.cuh"

template <class C> struct Formula {
    C factor, minus_beta, k, coupling;  // coupling = -2 * factor * beta

    INLINE C base(C squares) const { return k + factor * squares; }
    INLINE C scale(C base) const { return fast_exp2(minus_beta * fast_log2(base)); }

    // A term of the gradient's sum, from g * scale. In this order no product leaves the range early.
    static INLINE C term(C direct, C x, C base) { return direct * (x * fast_reciprocal(base)); }
};
