// LRN for any number of columns and any alignment. An item of work is a run of channels in one column.
//
// Rows of odd length start anywhere, so a tile passes through shared memory, where each row keeps its offset
// from a 16-byte boundary: all traffic to global memory is then in aligned packs. A tile is either whole
// rows, which are one segment of memory, or a range of columns, which is a segment for each row.
#include "lrn/run.cuh"

constexpr int MAX_THREADS = 288;

template <class C> struct alignas(8) Tiling {
    Formula<C> formula;
    Offset images, columns;
    int channels;
    int tile_images;  // more than 1 only if a tile has all channels
    int owned;        // the columns that a tile stores; it also computes those that its last packs reach
    int pitch;        // between rows in shared memory; equal to `columns` modulo a pack
    int g_start;      // bytes into shared memory
    int out_start;    // likewise; 0 to write over x, where each column has one item and the same skew in both
    Divisor<> tile_columns, tile_runs, column_tiles, run_tiles, row_packs;
};

// WHOLE rows; LONG segments, which the block walks along; or SHORT ones, of which the block spans V at once.
enum Segments { WHOLE, LONG, SHORT };

// Up to MOST rows of a tile in one array.
template <Segments SEGMENTS, int MOST, class T, int V, class C> struct Rows {
    const Tiling<C>& p;
    Offset origin;  // of the first element
    int count, skew;

    INLINE Rows(const Tiling<C>& p, const T* array, Offset first_row, int count, Offset first_column)
        : p(p),
          origin(first_row * p.columns + first_column),
          count(count),
          skew((uint32(uint64(array) / sizeof(T)) + uint32(origin)) % V) {}

    // Calls visit(shared address, address in the array, place in its segment) for each aligned pack.
    template <class A, class Visit> INLINE void for_each_pack(T* shared, A* array, Visit visit) const {
        if constexpr (SEGMENTS == SHORT) {
            // A thread keeps its place, and takes every V-th row: those have the same skew.
            int row = threadIdx.x;
            const int pack = p.row_packs.take(row), start = skew + row * p.pitch,
                      place = pack * V - start % unsigned(V);
            const int rows = row < V ? count - row : 0;
            shared += start + place, array += origin + row * p.columns + place;
#pragma unroll
            for (int i = 0; i < MOST; i += V)
                if (i < rows) visit(shared + i * p.pitch, array + i * p.columns, place);
        } else {
            const int length = SEGMENTS == WHOLE ? count * p.pitch : p.tile_columns.value;
#pragma unroll 1
            for (int row = 0; row < (SEGMENTS == WHOLE ? 1 : count); ++row) {
                const int start = skew + row * p.pitch;
#pragma unroll 1
                for (int place = threadIdx.x * V - start % unsigned(V); place < length;
                     place += blockDim.x * V)
                    visit(shared + start + place, array + (origin + row * p.columns + place), place);
            }
        }
    }

    INLINE void load(T* shared, const T* array) const {
        const Offset size = p.images * p.channels * p.columns;
        if (origin >= V && origin + count * p.columns + 2 * V <= size)
            return for_each_pack(shared, array,
                                 [](T* to, const T* from, int) { copy_async<V>(to, from, true); });
        // The first and last tiles' packs may reach outside the array.
        for_each_pack(shared, array, [&](T* to, const T* from, int) {
            if (from >= array && from + V <= array + size) return copy_async<V>(to, from, true);
#pragma unroll 1
            for (int v = 0; v < V; ++v)
                if (from + v >= array && from + v < array + size) to[v] = from[v];
        });
    }

    // A pack belongs to the tile that holds its first element within the row.
    INLINE void store(T* array, T* shared, Offset first_column) const {
        const int length =
            SEGMENTS == WHOLE ? count * p.pitch : least<Offset>(p.columns - first_column, p.owned + V);
        const int begin = first_column == 0 ? -V : 0,
                  end = SEGMENTS == WHOLE ? length : least(p.owned, length);
        for_each_pack(shared, array, [&](const T* from, T* to, int place) {
            if (place < begin || place >= end) return;
            const auto pack = Pack<T, V>::load(from);
            if (place >= 0 && place + V <= length) return pack.store(to);
#pragma unroll
            for (int v = 0; v < V; ++v)
                if (unsigned(place + v) < length) to[v] = pack[v];
        });
    }
};

// GRAIN divides both RUN and the channels, so one comparison serves that many. It is 0 if a run is all
// channels. PITCH is the tile's, where knowing it saves instructions that count, or else 0.
template <class W, class C, class X, class G, int V, int RUN, int GRAIN, Segments SEGMENTS, int PITCH>
__global__ void __launch_bounds__(MAX_THREADS, sizeof(C) == 4 ? 3 : 1)
    lrn_tiled(const Tiling<C> p, X* __restrict__ out, const X* __restrict__ x, const G* __restrict__ g) {
    int block = blockIdx.x;
    const Offset first_column = SEGMENTS == WHOLE ? 0 : Offset(p.column_tiles.take(block)) * p.owned;
    const int runs = SEGMENTS == WHOLE ? p.tile_runs.value : 1;
    const int first_channel = p.run_tiles.take(block) * runs * RUN;
    const Offset first_image = Offset(block) * p.tile_images,
                 first_row = first_image * p.channels + first_channel;
    const int images = SEGMENTS == WHOLE ? least<Offset>(p.tile_images, p.images - first_image) : 1;
    const int channels = least(runs * RUN, p.channels - first_channel);
    const int rows = (images - 1) * p.channels + channels, beyond = p.channels - first_channel - channels;

    const int x_lead = least(W::X_BEFORE, first_channel), g_lead = least(W::G_BEFORE, first_channel);
    const Rows<SEGMENTS, W::X_BEFORE + RUN + W::X_AFTER, X, V, C> x_rows(
        p, x, first_row - x_lead, x_lead + rows + least(W::X_AFTER, beyond), first_column);
    const Rows<SEGMENTS, RUN + W::REACH, G, V, C> g_rows(
        p, g, first_row - g_lead, g_lead + rows + least(W::G_AFTER, beyond), first_column);
    const Rows<SEGMENTS, RUN, X, V, C> out_rows(p, out, first_row, rows, first_column);
    X* x_tile = shared_memory<X>();
    G* g_tile = reinterpret_cast<G*>(shared_memory<char>() + p.g_start);
    x_rows.load(x_tile, x);
    if constexpr (W::GRADIENT) g_rows.load(g_tile, g);

    X* x_first = x_tile + x_rows.skew + x_lead * p.pitch;
    X* out_first =
        p.out_start ? reinterpret_cast<X*>(shared_memory<char>() + p.out_start) + out_rows.skew : x_first;
    const G* g_first = g_tile + g_rows.skew + g_lead * p.pitch;
    finish_copies();

#pragma unroll 1
    for (int item = threadIdx.x; item < images * runs * p.tile_columns.value; item += blockDim.x) {
        int image = SEGMENTS == WHOLE ? item : 0;
        const int column = SEGMENTS == WHOLE ? p.tile_columns.take(image) : item;
        const int run_start = SEGMENTS == WHOLE && GRAIN ? p.tile_runs.take(image) * RUN : 0;
        if (run_start >= channels || first_column + column >= p.columns) continue;
        const int own = (image * p.channels + run_start) * p.pitch + column;
        const int preceding = first_channel + run_start, remaining = p.channels - preceding;
        const auto inside = [&](int channel) {
            if constexpr (GRAIN == 0) return channel >= 0 && channel < RUN;
            else if (channel < 0) return preceding >= round_up(-channel, GRAIN);
            else return channel < GRAIN || channel / GRAIN * GRAIN < remaining;
        };
        const auto at = [&](auto* first, int channel) {
            return PITCH ? first + own + channel * PITCH
                         : step_shared(first + own, channel, p.pitch * sizeof(*first));
        };
        W::template normalize<RUN>(
            p.formula, [&](int channel) { return read_if<C>(inside(channel), at(x_first, channel)); },
            [&](int channel) { return read_if<C>(inside(channel), at(g_first, channel)); }, inside,
            [&](int channel, C value) { write_if(inside(channel), at(out_first, channel), value); });
        if (SEGMENTS == SHORT) break;
    }
    __syncthreads();
    out_rows.store(out, out_first - out_rows.skew, first_column);
}
