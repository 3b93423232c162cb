// Reductions across threads, in a fixed order.
#pragma once
#include "common/indexing.cuh"

struct Plus {
    template <class C> INLINE C operator()(C a, C b) const { return a + b; }
};
// It drops NaN.
struct Maximum {
    template <class C> INLINE C operator()(C a, C b) const { return fmax(a, b); }
};

// Over the lanes that are equal modulo `period`, within groups of `width`. Every lane gets the result.
template <class Op, class C> INLINE C warp_reduce(C value, int period = 1, int width = WARP) {
    for (int distance = width / 2; distance >= period; distance /= 2)
        value = Op{}(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

template <class C> INLINE C warp_sum(C value, int period = 1, int width = WARP) {
    return warp_reduce<Plus>(value, period, width);
}

// Of the values and 0. Every thread gets the result. `scratch` holds a value for each warp.
template <class Op, class C> INLINE C block_reduce(C value, C* scratch) {
    const int lane = threadIdx.x % WARP;
    value = warp_reduce<Op>(value);
    if (lane == 0) scratch[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_reduce<Op>(read_if<C>(lane < blockDim.x / WARP, scratch + lane));
}

INLINE double block_sum(double value, double* scratch) { return block_reduce<Plus>(value, scratch); }

// Any number of reductions, one after another, in the launch's shared memory.
template <class Op, class C> INLINE C across_block(C value) {
    value = block_reduce<Op>(value, shared_memory<C>());
    __syncthreads();
    return value;
}
