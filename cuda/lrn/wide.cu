// LRN in one pass, for windows of tens of channels. The gradient's terms pass through shared memory, so a
// tile also computes those of the runs around its own.
#include "lrn/windows.cuh"

template <bool GRADIENT, class C, class X, class G>
__global__ void __launch_bounds__(THREADS<C>, sizeof(C) == 4 ? 2 : 1)
    lrn_wide(const WideTiling<C> p, X* __restrict__ out, const X* __restrict__ x, const G* __restrict__ g) {
    const Run<C> run(p);
    Normalized<C> own;
    if (run.exists()) own.template compute<GRADIENT, false>(run, x, g, nullptr);
    if constexpr (GRADIENT) {
        const int pitch = p.tile_columns.value, rows = p.tile_runs.value * RUN;
        C* terms = shared_memory<C>() + run.tile_image * rows * pitch + run.tile_column;
        if (run.exists()) {
#pragma unroll
            for (int i = 0; i < RUN; ++i) terms[(run.start + i) * pitch] = own.term(i);
        }
        __syncthreads();
        if (!run.is_owned()) return;
        const Offset low = run.first - run.start;
        C sums[RUN] = {};
        add_windows<false>(sums, run.first, p.after, p.before, 0, run.channels, C(0),
                           [&](Offset channel, bool exists) {
                               return read_if<C>(exists, terms + int(channel - low) * pitch);
                           });
        own.complete_gradient(p.formula, sums);
    }
    if (run.is_owned()) run.write(out, own.scaled);
}
