// A bitonic sort in place of each row of (key, index) pairs, by key and then index.
//
// Every comparison puts the lesser pair first, so a row of any length behaves as if infinite keys filled it
// up to a power of two. Two sorted halves of a span are merged by comparing mirror images, and then places a
// quarter of the span apart, an eighth, and so on.
#include "common/indexing.cuh"

constexpr int MOST_THREADS = 512;

struct alignas(8) Sorting {
    int length;             // of a row
    int tile;               // a power of two: a block has half as many comparisons in each step
    uint32 span, distance;  // of the first step
    Divisor<> row_tiles;
};

template <class Key, class Index>
INLINE void compare(Key* keys, Index* indices, uint32 length, uint32 comparison, uint32 span,
                    uint32 distance) {
    const uint32 low = 2 * comparison - (comparison & distance - 1);
    const uint32 high = low ^ (2 * distance == span ? span - 1 : distance);
    if (high >= length) return;
    const Key key = keys[low], other_key = keys[high];
    const Index index = indices[low], other_index = indices[high];
    if (other_key < key || (other_key == key && other_index < index))
        keys[low] = other_key, keys[high] = key, indices[low] = other_index, indices[high] = index;
}

// One step whose distance is a tile or more, or else all the steps up to the next such, in shared memory.
template <class Key, class Index>
__global__ void __launch_bounds__(MOST_THREADS) sort_pairs(const Sorting p, Key* keys, Index* indices) {
    int row = blockIdx.x;
    const int first = p.row_tiles.take(row) * p.tile, comparisons = p.tile / 2;
    keys += int64(row) * p.length, indices += int64(row) * p.length;
    if (p.distance >= p.tile) {
        for (int i = threadIdx.x; i < comparisons; i += blockDim.x)
            compare(keys, indices, p.length, first / 2 + i, p.span, p.distance);
        return;
    }

    const int length = least(p.tile, p.length - first);
    Key* tile_keys = shared_memory<Key>();
    int* tile_indices = reinterpret_cast<int*>(tile_keys + p.tile);
    for (int i = threadIdx.x; i < length; i += blockDim.x)
        tile_keys[i] = keys[first + i], tile_indices[i] = indices[first + i];
    for (uint32 span = p.span, distance = p.distance; distance < p.tile; distance = span, span *= 2)
        for (; distance > 0; distance /= 2) {
            __syncthreads();
            for (int i = threadIdx.x; i < comparisons; i += blockDim.x)
                compare(tile_keys, tile_indices, length, i, span, distance);
        }
    __syncthreads();
    for (int i = threadIdx.x; i < length; i += blockDim.x)
        keys[first + i] = tile_keys[i], indices[first + i] = tile_indices[i];
}
