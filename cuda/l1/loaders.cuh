// Tiles in shared memory, and their copies from and to arrays of any strides and type.
#pragma once
#include "l1/problem.cuh"

constexpr int THREADS = 128;

// What the strips of a tile have in common, in the array.
struct TileSteps {
    Offset row_stride, element_stride;
    int step;   // in pixels, between a strip's elements
    int rows;   // that exist
    bool full;  // all of them do; known at compile time
};

// Element i of a strip is at `offset + i * element_stride`, and exists if 0 <= start + i * step < extent.
struct StripAddress {
    Offset offset;
    int start, extent;

    // Of row `first + row`. Only `first` differs between threads, so the second product is computed once.
    INLINE Offset to_row(const TileSteps& steps, int first, int row) const {
        return first * steps.row_stride + row * steps.row_stride;
    }
    INLINE bool has_row(const TileSteps& steps, int first, int row) const {
        return steps.full || row < steps.rows - first;
    }
};

// V elements to shared memory, converted to C; zeros unless they exist. They are there after finish_copies().
template <int V, class C, class T> INLINE void fetch(C* shared, const T* address, bool exists) {
    if constexpr (SAME<C, T>) copy_async<V>(shared, address, exists);
    else Pack<T, V>::load_if(exists, address).template as<C, C>().store(shared);
}

// Strips and rows are whole 16-byte packs, padded so that their neighbours start in other banks.
__host__ __device__ constexpr int strip_pitch(int length) {
    return round_up(length, 4) + (round_up(length, 4) % 16 ? 0 : 4);
}
__host__ __device__ constexpr int row_pitch(int elements) { return round_up(elements, 8) + 4; }

// ROWS x STRIPS x LENGTH elements, copied in aligned packs of V along a strip. INTERLEAVED puts the strips
// innermost instead, as the weights need: a strip of theirs is one output's taps.
template <int ROWS, int STRIPS, int LENGTH, int V, bool INTERLEAVED = false> struct SharedTile {
    static constexpr int STRIP_PITCH = INTERLEAVED ? 1 : strip_pitch(LENGTH);
    static constexpr int ELEMENT_PITCH = INTERLEAVED ? STRIPS : 1;
    static constexpr int ROW_PITCH = row_pitch(STRIPS * (INTERLEAVED ? LENGTH : STRIP_PITCH));
    static constexpr int SIZE = ROWS * ROW_PITCH;
    static constexpr int PACKS = LENGTH / V, COLUMNS = STRIPS * PACKS;

    // A column is one pack in every row. More threads on each leave fewer idle, but each has to find its
    // address, which costs about as much as copying four rows.
    static __host__ __device__ constexpr int column_threads() {
        const auto cost = [](int n) { return ceil_div(COLUMNS * n, THREADS) * (4 + ROWS / n); };
        int best = 1;
        for (int n = 2; n <= ROWS; n *= 2) best = cost(n) < cost(best) ? n : best;
        return best;
    }

    // Calls visit(index in the tile, address in the array, whether that exists) for each pack.
    // locate(strip) gives a StripAddress.
    template <Order ORDER, class T, class Locate, class Visit>
    static INLINE void for_each(T* array, const TileSteps& steps, Locate locate, Visit visit) {
        constexpr int SHARERS = column_threads();
        constexpr int ITEMS = ORDER == STRIPS_INNERMOST ? COLUMNS * SHARERS : ROWS * STRIPS;
#pragma unroll
        for (int pass = 0; pass < ITEMS; pass += THREADS) {
            const unsigned item = pass + threadIdx.x % THREADS;
            if (pass + THREADS > ITEMS && item >= ITEMS) break;
            if constexpr (ORDER == STRIPS_INNERMOST) {
                const unsigned column = SHARERS == 1 ? item : item % COLUMNS;
                const int first = SHARERS == 1 ? 0 : item / COLUMNS * (ROWS / SHARERS);
                const int strip = column / PACKS, i = column % PACKS * V;
                const auto at = locate(strip);
                const bool exists = unsigned(at.start + i * steps.step) < at.extent;
                const Offset offset = at.offset + (V > 1 ? i : i * steps.element_stride);
#pragma unroll
                for (int row = 0; row < ROWS / SHARERS; ++row)
                    visit((first + row) * ROW_PITCH + strip * STRIP_PITCH + i * ELEMENT_PITCH,
                          array + (offset + at.to_row(steps, first, row)),
                          exists && at.has_row(steps, first, row));
            } else {
                const int row = item % ROWS, strip = item / ROWS;
                const auto at = locate(strip);
                const unsigned extent = at.has_row(steps, row, 0) ? at.extent : 0;
                const Offset offset = at.offset + at.to_row(steps, row, 0);
#pragma unroll
                for (int i = 0; i < LENGTH; i += V)
                    visit(row * ROW_PITCH + strip * STRIP_PITCH + i * ELEMENT_PITCH,
                          array + (offset + i * steps.element_stride),
                          unsigned(at.start + i * steps.step) < extent);
            }
        }
    }

    template <class Array, class C, class Locate>
    static INLINE void load(C* tile, const typename Array::Type* array, const TileSteps& steps,
                            Locate locate) {
        for_each<Array::ORDER>(array, steps, locate, [&](int index, auto* address, bool exists) {
            fetch<V>(tile + index, address, exists);
        });
    }

    template <class Array, class C, class Locate>
    static INLINE void store(typename Array::Type* array, const C* tile, const TileSteps& steps,
                             Locate locate) {
        for_each<Array::ORDER>(array, steps, locate, [&](int index, auto* address, bool exists) {
            Pack<C, V>::load(tile + index)
                .template as<typename Array::Type, C>()
                .store_global(exists, address);
        });
    }

    // Between registers and the start of a strip, in whole packs. SINGLY leaves it to the compiler to join
    // the reads, after which it orders the arithmetic otherwise: about 3% better for anchored sums, and as
    // much worse for strided forward ones.
    template <bool SINGLY = false, class C, int N> static INLINE void read(C (&values)[N], const C* strip) {
        if constexpr (SINGLY) {
            const C* aligned = static_cast<const C*>(__builtin_assume_aligned(strip, 16));
#pragma unroll
            for (int i = 0; i < N; ++i) values[i] = aligned[i];
        } else {
#pragma unroll
            for (int i = 0; i < N; i += PACK<C>) {
                const auto pack = Pack<C, PACK<C>>::load(strip + i);
#pragma unroll
                for (int v = 0; v < PACK<C>; ++v)
                    if (i + v < N) values[i + v] = pack[v];
            }
        }
    }

    template <class C, int N> static INLINE void write(C* strip, const C (&values)[N]) {
#pragma unroll
        for (int i = 0; i < N; i += PACK<C>) {
            C pack[PACK<C>] = {};
#pragma unroll
            for (int v = 0; v < PACK<C>; ++v)
                if (i + v < N) pack[v] = values[i + v];
            Pack<C, PACK<C>>::of(pack).store(strip + i);
        }
    }
};

// A tile that keeps its rows innermost, so that a channels-last array arrives in packs of four. Eight rows of
// four strips, read element by element, lie in different banks.
template <int ROWS, int STRIPS, int LENGTH> struct TransposedTile {
    static constexpr int ROW_PITCH = 1, STRIP_PITCH = LENGTH * ROWS + 8, SIZE = STRIPS * STRIP_PITCH;

    template <class Array, class C, class Locate>
    static INLINE void load(C* tile, const typename Array::Type* array, const TileSteps& steps,
                            Locate locate) {
        constexpr int COLUMNS = ROWS / 4 * STRIPS, SHARERS = THREADS / COLUMNS;
        static_assert(SHARERS > 0);
        const unsigned item = threadIdx.x % THREADS;
        const int row = item % (ROWS / 4) * 4, strip = item % COLUMNS / (ROWS / 4), first = item / COLUMNS;
        const StripAddress at = locate(strip);
        const unsigned extent = steps.full || row < steps.rows ? at.extent : 0;
#pragma unroll
        for (int pass = 0; pass < LENGTH; pass += SHARERS) {
            const int i = first + pass;
            if (pass + SHARERS <= LENGTH || i < LENGTH)
                fetch<4>(tile + strip * STRIP_PITCH + i * ROWS + row,
                         array + (at.offset + row + i * steps.element_stride),
                         unsigned(at.start + i * steps.step) < extent);
        }
    }

    // Volatile, or the compiler keeps earlier reads in registers, and spills.
    template <class C, int N> static INLINE void read(C (&values)[N], const volatile C* strip) {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = strip[i * ROWS];
    }
};

// The tile that suits an array's order.
template <Order ORDER, int ROWS, int STRIPS, int LENGTH, int V>
struct TileFor : SharedTile<ROWS, STRIPS, LENGTH, V> {};
template <int ROWS, int STRIPS, int LENGTH>
struct TileFor<ROWS_IN_PACKS, ROWS, STRIPS, LENGTH, 1> : TransposedTile<ROWS, STRIPS, LENGTH> {};
