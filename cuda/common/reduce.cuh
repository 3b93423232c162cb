// Sums across threads, in a fixed order.
#pragma once
#include "common/indexing.cuh"

// Over the lanes that are equal modulo `period`, within groups of `width`. Every lane gets the sum.
template <class C> INLINE C warp_sum(C value, int period = 1, int width = WARP) {
    for (int distance = width / 2; distance >= period; distance /= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// Every thread gets the sum. `scratch` holds a value for each warp.
INLINE double block_sum(double value, double* scratch) {
    const int lane = threadIdx.x % WARP;
    value = warp_sum(value);
    if (lane == 0) scratch[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_sum(read_if<double>(lane < blockDim.x / WARP, scratch + lane));
}
