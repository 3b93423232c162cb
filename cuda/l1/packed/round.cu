// Both operands rounded to the grid but left as floats, for layers that gain nothing from packing. The exact
// kernels then give the grid's result from these and the new bias. All arrays are dense, and the weight
// row-major.
#include "l1/packed/grid.cuh"

constexpr int THREADS = 256;

struct alignas(8) Rounding {
    GridRange range;
    int64 size, filters, filter_size, bias_stride;
};

template <class C, class X, class Weight, class Bias>
__global__ void __launch_bounds__(THREADS)
    round_operands(const Rounding p, C* __restrict__ new_x, C* __restrict__ new_weight,
                   C* __restrict__ new_bias, const X* __restrict__ x, const Weight* __restrict__ weight,
                   const Bias* __restrict__ bias, const Reach<C>* __restrict__ surveys) {
    const auto grid = Grid<C>::over(p.range, surveys);
    const int thread = blockIdx.x * THREADS + threadIdx.x, threads = gridDim.x * THREADS;
    for (int64 filter = thread / WARP; filter < p.filters; filter += threads / WARP) {
        double lost = 0;
        for (int64 i = filter * p.filter_size + thread % WARP; i < (filter + 1) * p.filter_size; i += WARP) {
            const C w = convert<C>(weight[i]), rounded = grid.rounded(w);
            new_weight[i] = rounded, lost += fabs(w) - fabs(rounded);
        }
        lost = warp_sum(lost);
        if (thread % WARP == 0) new_bias[filter] = read_if<C>(bias, bias + filter * p.bias_stride) - lost;
    }
#pragma unroll 8
    for (int64 i = thread; i < p.size; i += threads) {
        const C value = convert<C>(x[i]);
        new_x[i] = is_finite(value) ? grid.rounded(value) : value;
    }
}
