// LRN at a cost that does not grow with the window. The runs that lie wholly in a window are themselves a
// window of the runs' sums, nine times narrower; the planner repeats that step until one is narrow enough.
#include "lrn/windows.cuh"

#define KERNEL __global__ void __launch_bounds__(THREADS<C>, sizeof(C) == 4 ? 2 : 1)

// Into a coarse array.
template <bool SQUARES, class C, class T>
KERNEL run_sums(const WideTiling<C> p, C* __restrict__ sums, const T* __restrict__ array) {
    const Run<C> run(p);
    if (!run.exists()) return;
    C values[RUN], sum = 0;
    run.read(values, array);
#pragma unroll
    for (int i = 0; i < RUN; ++i) sum += SQUARES ? values[i] * values[i] : values[i];
    sums[run.coarse] = sum;
}

template <bool COARSE, class C>
KERNEL window_sums(const WideTiling<C> p, C* __restrict__ out, const C* __restrict__ array,
                   const C* __restrict__ cores) {
    const Run<C> run(p);
    if (!run.exists()) return;
    C sums[RUN];
    run.template sum_windows<COARSE, false>(sums, array, cores, p.before, p.after);
    run.write(out, sums);
}

// The gradient's terms, and the sums of their runs.
template <class C, class X, class G>
KERNEL lrn_terms(const WideTiling<C> p, C* __restrict__ out, C* __restrict__ sums, const X* __restrict__ x,
                 const G* __restrict__ g, const C* __restrict__ cores) {
    const Run<C> run(p);
    if (!run.exists()) return;
    Normalized<C> own;
    own.template compute<true, true>(run, x, g, cores);
    C terms[RUN], sum = 0;
#pragma unroll
    for (int i = 0; i < RUN; ++i) sum += terms[i] = run.first + i < run.channels ? own.term(i) : 0;
    run.write(out, terms);
    sums[run.coarse] = sum;
}

// Computing the scales again is quicker than storing them, and takes no memory.
template <bool GRADIENT, class C, class X, class G>
KERNEL lrn_coarse(const WideTiling<C> p, X* __restrict__ out, const X* __restrict__ x,
                  const G* __restrict__ g, const C* __restrict__ cores, const C* __restrict__ terms,
                  const C* __restrict__ term_cores) {
    const Run<C> run(p);
    if (!run.exists()) return;
    Normalized<C> own;
    own.template compute<GRADIENT, true>(run, x, g, cores);
    if constexpr (GRADIENT) {
        C sums[RUN];
        run.template sum_windows<true, false>(sums, terms, term_cores, p.after, p.before);
        own.complete_gradient(p.formula, sums);
    }
    run.write(out, own.scaled);
}
