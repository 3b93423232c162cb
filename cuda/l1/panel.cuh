// Moves tiles between global memory, with any strides and type, and shared memory.
#pragma once
#include "common/indexing.cuh"

constexpr int THREADS = 128;

// How an array is read. ACROSS: its rows (channels) lie closer together than its strips, so lanes take rows.
template <class T, bool ACROSS_> struct Stored {
    using Type = T;
    static constexpr bool ACROSS = ACROSS_;
};

// Its rows are innermost, in aligned packs of four.
template <class T> struct PackedAcross {
    using Type = T;
};

struct Steps {
    Offset row_stride, slot_stride;
    int step, rows;
    bool whole;  // all of the panel's rows exist; known at compile time
};

// Where a strip lies: slot i is at `offset + i * slot_stride`, and exists if 0 <= start + i * step < extent.
struct Line {
    Offset offset;
    int start, extent;

    // Of row `first + row`. Only `first` differs between threads.
    INLINE Offset to_row(const Steps& steps, int first, int row) const {
        return first * steps.row_stride + row * steps.row_stride;
    }
    INLINE bool has_row(const Steps& steps, int first, int row) const {
        return steps.whole || row < steps.rows - first;
    }
};

// V elements to shared memory, converted to C; zeros unless they exist. They are there after finish_copies().
template <int V, class C, class T> INLINE void fetch(C* shared, const T* address, bool exists) {
    if constexpr (SAME<C, T>) copy_async<V>(shared, address, exists);
    else Pack<T, V>::load_if(exists, address).template as<C, C>().store(shared);
}

// A strip's room in shared memory: whole 16-byte packs, and not a number that keeps strips in the same banks.
__host__ __device__ constexpr int strip_pitch(int slots) {
    return round_up(slots, 4) + (round_up(slots, 4) % 16 ? 0 : 4);
}
__host__ __device__ constexpr int row_pitch(int elements) { return round_up(elements, 8) + 4; }

// ROWS x STRIPS x SLOTS elements in shared memory, moved in aligned packs of V slots.
template <int ROWS, int STRIPS, int SLOTS, int V, int STRIP_PITCH_ = strip_pitch(SLOTS), int SLOT_PITCH = 1>
struct Panel {
    static constexpr int STRIP_PITCH = STRIP_PITCH_;
    static constexpr int ROW_PITCH =
        row_pitch(SLOT_PITCH == 1 && STRIP_PITCH > 1 ? STRIPS * STRIP_PITCH : SLOTS * SLOT_PITCH);
    static constexpr int SIZE = ROWS * ROW_PITCH;
    static constexpr int PACKS = SLOTS / V, COLUMNS = STRIPS * PACKS;

    // Threads that share a column. Finding a column costs about as much as moving four of its rows.
    static __host__ __device__ constexpr int sharers() {
        const auto cost = [](int n) { return ceil_div(COLUMNS * n, THREADS) * (4 + ROWS / n); };
        int best = 1;
        for (int n = 2; n <= ROWS; n *= 2) best = cost(n) < cost(best) ? n : best;
        return best;
    }

    // Calls visit(index in the panel, address in the array, whether that exists) for each pack.
    template <bool ACROSS, class T, class Locate, class Visit>
    static INLINE void for_each(T* array, const Steps& steps, Locate locate, Visit visit) {
        constexpr int SHARERS = sharers(), ITEMS = ACROSS ? ROWS * STRIPS : COLUMNS * SHARERS;
#pragma unroll
        for (int pass = 0; pass < ITEMS; pass += THREADS) {
            const unsigned item = pass + threadIdx.x % THREADS;
            if (pass + THREADS > ITEMS && item >= ITEMS) break;
            if constexpr (ACROSS) {
                const int row = item % ROWS, strip = item / ROWS;
                const auto line = locate(strip);
                const unsigned extent = line.has_row(steps, row, 0) ? line.extent : 0;
                const Offset offset = line.offset + line.to_row(steps, row, 0);
#pragma unroll
                for (int slot = 0; slot < SLOTS; slot += V)
                    visit(row * ROW_PITCH + strip * STRIP_PITCH + slot * SLOT_PITCH,
                          array + (offset + slot * steps.slot_stride),
                          unsigned(line.start + slot * steps.step) < extent);
            } else {
                const unsigned column = SHARERS == 1 ? item : item % COLUMNS;
                const int first = SHARERS == 1 ? 0 : item / COLUMNS * (ROWS / SHARERS);
                const int strip = column / PACKS, slot = column % PACKS * V;
                const auto line = locate(strip);
                const bool exists = unsigned(line.start + slot * steps.step) < line.extent;
                const Offset offset = line.offset + (V > 1 ? slot : slot * steps.slot_stride);
#pragma unroll
                for (int row = 0; row < ROWS / SHARERS; ++row)
                    visit((first + row) * ROW_PITCH + strip * STRIP_PITCH + slot * SLOT_PITCH,
                          array + (offset + line.to_row(steps, first, row)),
                          exists && line.has_row(steps, first, row));
            }
        }
    }

    template <class Array, class C, class Locate>
    static INLINE void load(C* panel, const typename Array::Type* array, const Steps& steps, Locate locate) {
        for_each<Array::ACROSS>(array, steps, locate, [&](int index, auto* address, bool exists) {
            fetch<V>(panel + index, address, exists);
        });
    }

    template <class Array, class C, class Locate>
    static INLINE void store(typename Array::Type* array, const C* panel, const Steps& steps, Locate locate) {
        for_each<Array::ACROSS>(array, steps, locate, [&](int index, auto* address, bool exists) {
            Pack<C, V>::load(panel + index)
                .template as<typename Array::Type, C>()
                .store_global(exists, address);
        });
    }

    // N values from the start of a strip, which has room for whole packs.
    template <class C, int N> static INLINE void read(C (&values)[N], const C* strip) {
#pragma unroll
        for (int i = 0; i < N; ++i)
            values[i] = Pack<C, PACK<C>>::load(strip + i / PACK<C> * PACK<C>)[i % PACK<C>];
    }
};

// A panel that keeps rows innermost, so that a PackedAcross array arrives in packs. Eight rows of four
// strips, read element by element, lie in different banks.
template <int ROWS, int STRIPS, int SLOTS> struct CrossedPanel {
    static constexpr int ROW_PITCH = 1, STRIP_PITCH = SLOTS * ROWS + 8, SIZE = STRIPS * STRIP_PITCH;

    template <class Array, class C, class Locate>
    static INLINE void load(C* panel, const typename Array::Type* array, const Steps& steps, Locate locate) {
        constexpr int LINES = ROWS / 4 * STRIPS, SHARERS = THREADS / LINES;
        static_assert(SHARERS > 0);
        const unsigned item = threadIdx.x % THREADS;
        const int row = item % (ROWS / 4) * 4, strip = item % LINES / (ROWS / 4), first = item / LINES;
        const Line line = locate(strip);
        const unsigned extent = steps.whole || row < steps.rows ? line.extent : 0;
#pragma unroll
        for (int i = 0; i < SLOTS; i += SHARERS) {
            const int slot = first + i;
            if (i + SHARERS <= SLOTS || slot < SLOTS)
                fetch<4>(panel + strip * STRIP_PITCH + slot * ROWS + row,
                         array + (line.offset + row + slot * steps.slot_stride),
                         unsigned(line.start + slot * steps.step) < extent);
        }
    }

    // Volatile, or the compiler keeps earlier reads in registers that are needed.
    template <class C, int N> static INLINE void read(C (&values)[N], const volatile C* strip) {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = strip[i * ROWS];
    }
};

template <class Array, int ROWS, int STRIPS, int SLOTS, int V> struct PanelOf {
    using Type = Panel<ROWS, STRIPS, SLOTS, V>;
};
template <class T, int ROWS, int STRIPS, int SLOTS> struct PanelOf<PackedAcross<T>, ROWS, STRIPS, SLOTS, 1> {
    using Type = CrossedPanel<ROWS, STRIPS, SLOTS>;
};

template <class C, int N> INLINE void write_packs(C* shared, const C (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += PACK<C>) {
        C pack[PACK<C>] = {};
#pragma unroll
        for (int v = 0; v < PACK<C>; ++v)
            if (i + v < N) pack[v] = values[i + v];
        Pack<C, PACK<C>>::of(pack).store(shared + i);
    }
}
