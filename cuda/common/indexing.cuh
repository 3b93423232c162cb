// Integer helpers.
#pragma once
#include "common/packs.cuh"

constexpr int WARP = 32;

template <class T> __host__ __device__ constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
template <class T> __host__ __device__ constexpr T round_up(T a, T b) { return ceil_div(a, b) * b; }
template <class T> __host__ __device__ constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> __host__ __device__ constexpr T greatest(T a, T b) { return a < b ? b : a; }

// Division of a non-negative Index by a multiplication; `divisors` in the planner fills it.
template <class Index = int> struct Divisor {
    Index value, multiplier, shift;

    INLINE Index quotient(Index n) const {
        if constexpr (sizeof(Index) == 4) return (__umulhi(n, multiplier) + n) >> shift;
        else return (__umul64hi(n, multiplier) + n) >> shift;
    }

    // Returns n % value, and leaves n / value.
    INLINE Index take(Index& n) const {
        const Index whole = n;
        n = quotient(n);
        return whole - n * value;
    }
};
