// y = factor * x over dense arrays, with the factor on the device. In place, a factor of 1 costs only the
// launch, so the grid is small and strides over the array.
#include "common/packs.cuh"

constexpr int THREADS = 256, UNROLL = 4;

struct alignas(8) Rescaled {
    int64 size;
};

template <class T, int V>
__global__ void __launch_bounds__(THREADS)
    rescale(const Rescaled p, T* out, const T* factor_address, const T* x) {
    const T factor = *factor_address;
    if (factor == 1 && out == x) return;
    const int64 threads = int64(gridDim.x) * THREADS, thread = int64(blockIdx.x) * THREADS + threadIdx.x;
    const int64 packs = p.size / V;
    for (int64 first = thread; first < packs; first += UNROLL * threads) {
        Pack<T, V> loaded[UNROLL];
#pragma unroll
        for (int u = 0; u < UNROLL; ++u)
            loaded[u] = Pack<T, V>::load_if(first + u * threads < packs, x + (first + u * threads) * V);
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            T values[V];
#pragma unroll
            for (int v = 0; v < V; ++v) values[v] = factor * loaded[u][v];
            Pack<T, V>::of(values).store_global(first + u * threads < packs, out + (first + u * threads) * V);
        }
    }
    if (const int64 rest = packs * V + thread; rest < p.size) out[rest] = factor * x[rest];
}
