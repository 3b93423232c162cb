// LRN with the channels innermost, in whole packs, into an aligned result. A thread computes one pack at a
// time, and finds its neighbours in the L1 cache.
#include "lrn/run.cuh"

constexpr int THREADS = 256;

template <class C> struct alignas(8) Packs {
    Formula<C> formula;
    int count;
    Divisor<> per_row;
};

// The aligned packs that hold a pack's channels with BEFORE and AFTER more, in an array that starts SKEW
// elements past a boundary.
template <class T, int V, int SKEW, int BEFORE, int AFTER> struct Neighbourhood {
    static constexpr int LEFT = ceil_div(greatest(BEFORE - SKEW, 0), V), RIGHT = ceil_div(AFTER + SKEW, V);
    Pack<T, V> packs[LEFT + 1 + RIGHT];

    // With no skew, a pack is all inside the row or all outside it, and then reads as zeros.
    template <class Inside> INLINE void load(const T* own, bool wanted, Inside inside) {
#pragma unroll
        for (int i = -LEFT; i <= RIGHT; ++i)
            packs[LEFT + i] = Pack<T, V>::load_if(wanted && (SKEW || inside(i * V)), own - SKEW + i * V);
    }

    template <class C> INLINE C at(int channel, bool inside) const {
        const int index = LEFT * V + SKEW + channel;
        return SKEW && !inside ? 0 : convert<C>(packs[index / V][index % V]);
    }
};

template <class W, class C, class X, class G, int V, int X_SKEW, int G_SKEW, int UNROLL>
__global__ void __launch_bounds__(THREADS)
    lrn_packed(const Packs<C> p, X* __restrict__ out, const X* __restrict__ x, const G* __restrict__ g) {
    const auto pack_of = [&](int u) { return int(blockIdx.x * UNROLL + u) * THREADS + int(threadIdx.x); };
    const auto within_row = [&](int pack) {
        return [place = p.per_row.take(pack), per_row = p.per_row.value](int channel) {
            const int step = (channel - (channel & (V - 1))) / V;
            return step == 0 || unsigned(place + step) < per_row;
        };
    };
    // Skewed packs reach outside the array at its ends, where elements are read one by one instead.
    const auto at_an_end = [&](int pack) {
        constexpr int MARGIN = X_SKEW || G_SKEW ? ceil_div(W::REACH, V) + 1 : 0;
        return MARGIN && (pack < MARGIN || pack >= p.count - MARGIN);
    };

    Neighbourhood<X, V, X_SKEW, W::X_BEFORE, W::X_AFTER> xs[UNROLL];
    Neighbourhood<G, V, G_SKEW, W::G_BEFORE, W::G_AFTER> gs[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
        const int pack = least(pack_of(u), p.count - 1);
        xs[u].load(x + int64(pack) * V, !at_an_end(pack), within_row(pack));
        if constexpr (W::GRADIENT) gs[u].load(g + int64(pack) * V, !at_an_end(pack), within_row(pack));
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
        const int pack = least(pack_of(u), p.count - 1);
        const int64 offset = int64(pack) * V;
        const auto inside = within_row(pack);
        C results[V];
        const auto normalize = [&](auto x_at, auto g_at) {
            W::template normalize<V>(p.formula, x_at, g_at, inside,
                                     [&](int c, C value) { results[c] = value; });
        };
        if (at_an_end(pack))
            normalize([&](int c) { return read_if<C>(inside(c), x + offset + c); },
                      [&](int c) { return read_if<C>(inside(c), g + offset + c); });
        else
            normalize([&](int c) { return xs[u].template at<C>(c, inside(c)); },
                      [&](int c) { return gs[u].template at<C>(c, inside(c)); });
        if (pack == pack_of(u)) Pack<X, V>::of(results).store(out + offset);
    }
}
