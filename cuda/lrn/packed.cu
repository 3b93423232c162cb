// LRN with the channels innermost, in whole aligned packs. A thread computes one pack at a time, and finds
// its neighbours in the L1 cache.
#include "lrn/run.cuh"

constexpr int THREADS = 256;

template <class C> struct alignas(8) Packs {
    Formula<C> formula;
    int count;
    Divisor<> per_row;
};

// A pack with as many neighbours as hold BEFORE and AFTER more channels.
template <class T, int V, int BEFORE, int AFTER> struct Neighbourhood {
    static constexpr int LEFT = ceil_div(BEFORE, V), RIGHT = ceil_div(AFTER, V);
    Pack<T, V> packs[LEFT + 1 + RIGHT];

    INLINE void load(const T* own, int place, int per_row) {
#pragma unroll
        for (int i = -LEFT; i <= RIGHT; ++i)
            packs[LEFT + i] = Pack<T, V>::load_if(i == 0 || unsigned(place + i) < per_row, own + i * V);
    }

    INLINE T operator[](int channel) const { return packs[(LEFT * V + channel) / V][(LEFT * V + channel) % V]; }
};

template <class W, class C, class X, class G, int V, int UNROLL>
__global__ void __launch_bounds__(THREADS)
lrn_packed(const Packs<C> p, X* __restrict__ out, const X* __restrict__ x, const G* __restrict__ g) {
    const int first = blockIdx.x * THREADS * UNROLL + threadIdx.x;
    Neighbourhood<X, V, W::X_BEFORE, W::X_AFTER> xs[UNROLL];
    Neighbourhood<G, V, W::G_BEFORE, W::G_AFTER> gs[UNROLL];
    int places[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
        int pack = least(first + u * THREADS, p.count - 1);
        const int64 offset = int64(pack) * V;
        places[u] = p.per_row.take(pack);
        xs[u].load(x + offset, places[u], p.per_row.value);
        if constexpr (W::GRADIENT) gs[u].load(g + offset, places[u], p.per_row.value);
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
        C results[V];
        W::template normalize<V>(
            p.formula, [&](int channel) { return convert<C>(xs[u][channel]); },
            [&](int channel) { return convert<C>(gs[u][channel]); },
            [&](int channel) {
                const int step = (channel - (channel & (V - 1))) / V;
                return step == 0 || unsigned(places[u] + step) < p.per_row.value;
            },
            [&](int channel, C value) { results[channel] = value; });
        const int pack = first + u * THREADS;
        if (pack < p.count) Pack<X, V>::of(results).store(out + int64(pack) * V);
    }
}
