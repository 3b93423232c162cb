// LRN for any number of columns and any alignment. A thread takes a run of channels in one column.
//
// Rows of odd length start anywhere, so a tile passes through shared memory, where each row keeps its offset
// from a 16-byte boundary: all traffic to global memory is then in aligned packs. A tile is either whole
// rows, which are one segment of memory, or a range of columns, which is a segment for each row.
#include "lrn/run.cuh"

constexpr int MAX_THREADS = 256;

template <class C> struct alignas(8) Tiling {
    Formula<C> formula;
    int64 images, columns;
    int channels;
    int tile_images;  // more than 1 only if a tile has all channels
    int owned;        // the columns that a tile stores; it computes those that its last packs reach, too
    int pitch;        // between rows in shared memory; equal to `columns` modulo a pack
    int g_start, out_start;  // bytes into shared memory
    Divisor<> tile_columns, tile_runs, column_tiles, run_tiles, row_packs;
};

// Some rows of a tile in one array.
template <class T, int V, class C> struct Rows {
    const Tiling<C>& p;
    int64 origin;  // the offset of the first element
    int count, skew;

    INLINE Rows(const Tiling<C>& p, const T* array, int64 first_row, int count, int64 first_column)
        : p(p), origin(first_row * p.columns + first_column), count(count),
          skew((uint64(array) / sizeof(T) + origin) % V) {}

    // Calls visit(index in shared memory, offset in the array, place in its segment) for each aligned pack.
    template <class Visit> INLINE void for_each_pack(Visit visit) const {
        if (p.column_tiles.value == 1) {
            for (int index = threadIdx.x * V; index < skew + count * p.pitch; index += blockDim.x * V)
                visit(index, origin + (index - skew), index - skew);
            return;
        }
        for (int item = threadIdx.x; item < count * p.row_packs.value; item += blockDim.x) {
            int row = item;
            const int pack = p.row_packs.take(row), start = skew + row * p.pitch, place = pack * V - (start & (V - 1));
            visit(start + place, origin + row * p.columns + place, place);
        }
    }

    INLINE void load(T* shared, const T* array) const {
        const int64 last = p.images * p.channels * p.columns - V;
        for_each_pack([&](int index, int64 offset, int) {
            if (offset >= 0 && offset <= last) return copy_async(&pack_at<V>(shared + index), &pack_at<V>(array + offset), true);
#pragma unroll 1
            for (int v = 0; v < V; ++v)
                if (offset + v >= 0 && offset + v < last + V) shared[index + v] = array[offset + v];
        });
    }

    // A pack belongs to the tile that holds its first element within the row.
    INLINE void store(T* array, const T* shared, int64 first_column) const {
        const bool whole = p.column_tiles.value == 1;
        const int length = whole ? count * p.pitch : least<int64>(p.columns - first_column, p.owned + V);
        const int begin = first_column == 0 ? -V : 0, end = whole ? length : least(p.owned, length);
        for_each_pack([&](int index, int64 offset, int place) {
            if (place < begin || place >= end) return;
            const Pack<T, V> pack = pack_at<V>(shared + index);
            if (place >= 0 && place + V <= length) {
                pack_at<V>(array + offset) = pack;
            } else {
#pragma unroll
                for (int v = 0; v < V; ++v)
                    if (unsigned(place + v) < length) array[offset + v] = pack[v];
            }
        });
    }
};

template <class W, class C, class X, class G, int V, int RUN>
__global__ void __launch_bounds__(MAX_THREADS)
lrn_tiled(const Tiling<C> p, X* __restrict__ out, const X* __restrict__ x, const G* __restrict__ g) {
    X* x_tile = shared_memory<X>();
    G* g_tile = reinterpret_cast<G*>(shared_memory<char>() + p.g_start);
    X* out_tile = reinterpret_cast<X*>(shared_memory<char>() + p.out_start);

    int block = blockIdx.x;
    const int64 first_column = int64(p.column_tiles.take(block)) * p.owned;
    const int first_channel = p.run_tiles.take(block) * p.tile_runs.value * RUN;
    const int64 first_image = int64(block) * p.tile_images, first_row = first_image * p.channels + first_channel;
    const int images = least<int64>(p.tile_images, p.images - first_image);
    const int channels = least(p.tile_runs.value * RUN, p.channels - first_channel);
    const int rows = (images - 1) * p.channels + channels, beyond = p.channels - first_channel - channels;

    const int x_lead = least(W::X_BEFORE, first_channel), g_lead = least(W::G_BEFORE, first_channel);
    const Rows<X, V, C> x_rows(p, x, first_row - x_lead, x_lead + rows + least(W::X_AFTER, beyond), first_column);
    const Rows<G, V, C> g_rows(p, g, first_row - g_lead, g_lead + rows + least(W::G_AFTER, beyond), first_column);
    const Rows<X, V, C> out_rows(p, out, first_row, rows, first_column);
    x_rows.load(x_tile, x);
    if constexpr (W::GRADIENT) g_rows.load(g_tile, g);

    int image = threadIdx.x;
    const int column = p.tile_columns.take(image), run_start = p.tile_runs.take(image) * RUN;
    finish_copies();

    if (image < images && run_start < channels && first_column + column < p.columns) {
        const int own = (image * p.channels + run_start) * p.pitch + column;
        const X* x_run = x_tile + x_rows.skew + x_lead * p.pitch + own;
        const G* g_run = g_tile + g_rows.skew + g_lead * p.pitch + own;
        X* out_run = out_tile + out_rows.skew + own;
        const int preceding = first_channel + run_start, remaining = p.channels - preceding;
        const auto inside = [&](int channel) { return channel < 0 ? preceding >= -channel : channel < remaining; };
        W::template normalize<RUN>(
            p.formula, [&](int channel) { return convert<C>(load_if(inside(channel), x_run + channel * p.pitch)); },
            [&](int channel) { return convert<C>(load_if(inside(channel), g_run + channel * p.pitch)); }, inside,
            [&](int channel, C value) {
                const X rounded = convert<X>(value);
                if (inside(channel)) out_run[channel * p.pitch] = rounded;
            });
    }
    __syncthreads();
    out_rows.store(out, out_tile, first_column);
}
