// The range of the finite values of a dense array, in one part for each block.
#include "l1/packed/grid.cuh"

constexpr int THREADS = 256, UNROLL = 4;

struct alignas(8) Survey {
    int64 packs;
};

// From the end backwards: what wrote the array left its end in the L2 cache, and packing starts at its head.
template <class C, class T, int V>
__global__ void __launch_bounds__(THREADS)
    survey(const Survey p, Reach<C>* reaches, const T* __restrict__ x) {
    C below = 0, above = 0;
    for (int64 next = p.packs - 1 - (blockIdx.x * THREADS * UNROLL + threadIdx.x); next >= 0;
         next -= gridDim.x * THREADS * UNROLL) {
        Pack<T, V> packs[UNROLL];
#pragma unroll
        for (int u = 0; u < UNROLL; ++u)
            packs[u] = Pack<T, V>::load_if(next >= u * THREADS, x + (next - u * THREADS) * V);
#pragma unroll
        for (int i = 0; i < UNROLL * V; ++i) {
            const C value = convert<C>(packs[i / V][i % V]), finite = value + 0 * value;  // or else NaN
            below = fmax(below, -finite), above = fmax(above, finite);
        }
    }
    below = across_block<Maximum>(below), above = across_block<Maximum>(above);
    if (threadIdx.x == 0) reaches[blockIdx.x] = {below, above};
}
