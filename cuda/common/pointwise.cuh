// One skeleton for every elementwise operator: up to two results from any inputs, with any strides.
//
// Elements are numbered in one order for all operands. A thread takes UNROLL packs of V elements, and loads
// them all before it stores any, so a result may lie on an input. The first result may be summed instead.
#pragma once
#include "common/reduce.cuh"

constexpr int POINTWISE_THREADS = 256;

enum Access {
    ABSENT,
    CONSTANT,  // a value in the parameters
    PACKED,    // a pack is contiguous and aligned
    SPLAT,     // a pack is one element, repeated
    GATHERED,  // each element is found by itself
    SUMMED,    // each block writes the sum of its elements, times the constant
};

// FLAT: an element's number is its offset.
template <class T, int SLOT_, Access ACCESS_, bool FLAT_> struct Operand {
    using Type = T;
    static constexpr int SLOT = SLOT_;
    static constexpr Access ACCESS = ACCESS_;
    static constexpr bool FLAT = FLAT_;
};

template <class C> struct Results {
    C first, second;
};

template <class C, int RANK, int OPERANDS> struct alignas(8) Elements {
    C settings[4];
    C constants[OPERANDS];
    Offset size;
    Offset tile;  // a block's elements at a time; small arrays spread over more blocks than they would fill
    Divisor<Offset> extents[RANK];
    Offset strides[OPERANDS][RANK];

    template <class O> INLINE Offset offset(Offset element) const {
        if constexpr (O::FLAT) return element;
        Offset sum = 0;
#pragma unroll
        for (int axis = RANK - 1; axis > 0; --axis)
            sum += extents[axis].take(element) * strides[O::SLOT][axis];
        return sum + element * strides[O::SLOT][0];
    }
};

// One thread's elements: UNROLL packs of V from `start`, a block's width apart, as far as `end`.
template <class Op, class C, int V, int UNROLL, class Parameters> struct Share {
    const Parameters& p;
    Offset start, end;

    INLINE Offset element(int u) const { return start + u * V * POINTWISE_THREADS; }

    template <class O> struct Loaded {
        static constexpr int WIDTH = O::ACCESS == PACKED ? V : 1, LOADS = O::ACCESS == GATHERED ? V : 1;
        Pack<typename O::Type, WIDTH> packs[UNROLL][LOADS];

        INLINE C at(const Parameters& p, int u, int v) const {
            return O::ACCESS == CONSTANT ? p.constants[O::SLOT] : convert<C>(packs[u][v % LOADS][v % WIDTH]);
        }
    };

    template <class O, class T> INLINE Loaded<O> load(const T* array) const {
        Loaded<O> loaded;
#pragma unroll
        for (int u = 0; u < UNROLL; ++u)
#pragma unroll
            for (int v = 0; v < loaded.LOADS; ++v)
                loaded.packs[u][v] = Pack<T, Loaded<O>::WIDTH>::load_if(
                    O::ACCESS != CONSTANT && element(u) < end, array + p.template offset<O>(element(u) + v));
        return loaded;
    }

    template <class O, class T> INLINE void store(T* array, int u, const C* values) const {
        if constexpr (O::ACCESS == PACKED)
            Pack<T, V>::of(values).store(array + p.template offset<O>(element(u)));
    }

    // Stores the results, and returns the sum of the first.
    template <class First, class Second, class... In>
    INLINE C compute(typename First::Type* first, typename Second::Type* second,
                     const Loaded<In>&... inputs) const {
        C sum = 0;
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            if (element(u) >= end) continue;
            C firsts[V], seconds[V];
#pragma unroll
            for (int v = 0; v < V; ++v) {
                const Results<C> results = Op::apply(p.settings, inputs.at(p, u, v)...);
                firsts[v] = results.first, seconds[v] = results.second;
                sum += results.first;
            }
            store<First>(first, u, firsts);
            store<Second>(second, u, seconds);
        }
        return sum;
    }
};

template <class Op, class C, int RANK, int V, int UNROLL, class First, class Second, class... In>
__global__ void __launch_bounds__(POINTWISE_THREADS)
    pointwise(const Elements<C, RANK, 2 + sizeof...(In)> p, typename First::Type* first,
              typename Second::Type* second, const typename In::Type*... inputs) {
    using Parameters = Elements<C, RANK, 2 + sizeof...(In)>;
    const Offset packed = p.size & ~Offset(V - 1);
    double total = 0;

    // Only a sum has fewer blocks than tiles.
    Offset tile = blockIdx.x * p.tile;
    do {
        const Share<Op, C, V, UNROLL, Parameters> share{p, tile + Offset(threadIdx.x * V),
                                                        least(tile + p.tile, packed)};
        total += share.template compute<First, Second>(first, second, share.template load<In>(inputs)...);
        tile += gridDim.x * p.tile;
    } while (First::ACCESS == SUMMED && tile < packed);

    if (V > 1 && packed < p.size && blockIdx.x == gridDim.x - 1) {
        const Share<Op, C, 1, 1, Parameters> rest{p, packed + Offset(threadIdx.x), p.size};
        total += rest.template compute<First, Second>(first, second, rest.template load<In>(inputs)...);
    }
    if constexpr (First::ACCESS == SUMMED) {
        total = block_sum(total, shared_memory<double>());
        if (threadIdx.x == 0) first[blockIdx.x] = total * p.constants[0];
    }
}
