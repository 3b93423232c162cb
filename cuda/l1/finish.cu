// The last steps of split-K: adding the blocks' dense partial results, and rescaling by eta.
#include "common/reduce.cuh"

constexpr int THREADS = 256;

struct alignas(8) Partials {
    int64 size;  // of each, in packs
    int count;
    int pack_threads;  // that divide a pack's partial results among them; a power of two
};

// `out` may be the first partial result. With `squares`, each block writes the sum of its squared totals.
template <class C, class Out, int V, bool RELU>
__global__ void __launch_bounds__(THREADS)
    add_partials(const Partials p, Out* out, const C* partials, double* squares) {
    const int width = THREADS / p.pack_threads, part = threadIdx.x / width;
    C* shared = shared_memory<C>();
    double square = 0;
    for (int64 first = int64(blockIdx.x) * width; first < p.size; first += int64(gridDim.x) * width) {
        const int64 pack = first + threadIdx.x % width;
        C sum[V] = {};
        const auto add = [&](const C* address) {
            const auto other = Pack<C, V>::load(address);
#pragma unroll
            for (int v = 0; v < V; ++v) sum[v] += other[v];
        };
        if (pack < p.size) {
#pragma unroll 4
            for (int i = part; i < p.count; i += p.pack_threads) add(partials + (i * p.size + pack) * V);
        }
        for (int half = THREADS / 2; half >= width; half /= 2) {
            if (threadIdx.x >= half && threadIdx.x < 2 * half)
                Pack<C, V>::of(sum).store(shared + threadIdx.x * V);
            __syncthreads();
            if (threadIdx.x < half) add(shared + (threadIdx.x + half) * V);
        }
        if (part == 0 && pack < p.size) {
#pragma unroll
            for (int v = 0; v < V; ++v) sum[v] = rectified<RELU>(sum[v]);
            Pack<Out, V>::of(sum).store(out + pack * V);
            for (int v = 0; squares && v < V; ++v) square += double(sum[v]) * sum[v];
        }
        if (p.pack_threads > 1) __syncthreads();
    }
    if (squares) {
        square = block_sum(square, shared_memory<double>());
        if (threadIdx.x == 0) squares[blockIdx.x] = square;
    }
}

struct alignas(8) Rescaling {
    double norm;  // wanted
    int64 size;
    int squares;
};

template <class C, class Out>
__global__ void __launch_bounds__(THREADS)
    rescale(const Rescaling p, Out* __restrict__ out, const C* __restrict__ totals,
            const double* __restrict__ squares) {
    double square = 0;
    for (int i = threadIdx.x; i < p.squares; i += THREADS) square += squares[i];
    const double norm = sqrt(block_sum(square, shared_memory<double>()));
    const double factor = p.norm / (norm < 1e-12 ? 1e-12 : norm);
#pragma unroll 4
    for (int64 i = int64(blockIdx.x) * THREADS + threadIdx.x; i < p.size; i += int64(gridDim.x) * THREADS)
        write_if(true, out + i, factor * totals[i]);
}
