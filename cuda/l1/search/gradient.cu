// The gradients of a search's distances: sums of g * sign(own - other) over the pairs of a query and a
// neighbour. A thread adds one element's pairs in order. For the data, the pairs are first sorted by row.
#include "common/indexing.cuh"
#include "l1/arithmetic.cuh"

constexpr int THREADS = 256;

struct Matrix {
    int64 row, column;  // strides

    INLINE int64 at(int64 at_row, int64 at_column) const { return at_row * row + at_column * column; }
};

struct alignas(8) Neighbours {
    Matrix g, indices, own, other;
    int64 size;  // of the gradient, which is row-major
    Divisor<int64> columns;
    Divisor<> k;
    int pairs, other_rows;

    INLINE int64 of_pair(const Matrix& matrix, int pair) const {
        const int rank = k.take(pair);
        return matrix.at(pair, rank);
    }
};

template <class Index>
__global__ void __launch_bounds__(THREADS)
    list_pairs(const Neighbours p, uint32* __restrict__ rows, int* __restrict__ pairs,
               const Index* __restrict__ indices) {
    const uint32 pair = blockIdx.x * THREADS + threadIdx.x;
    if (pair < p.pairs) rows[pair] = indices[p.of_pair(p.indices, pair)], pairs[pair] = pair;
}

// How many of the sorted rows are below `row`.
INLINE int count_below(const uint32* rows, int count, uint32 row) {
    int low = 0;
    while (low < count) {
        const int middle = low + (count - low) / 2;
        if (rows[middle] < row) low = middle + 1;
        else count = middle;
    }
    return low;
}

// Of the data if given the sorted `rows` and `pairs`, or else of the queries.
template <class C, class Out, class G, class Own, class Other, class Index>
__global__ void __launch_bounds__(THREADS)
    pull_neighbours(const Neighbours p, Out* __restrict__ out, const G* __restrict__ g,
                    const Own* __restrict__ own, const Other* __restrict__ other,
                    const Index* __restrict__ indices, const uint32* __restrict__ rows,
                    const int* __restrict__ pairs) {
    const int64 element = int64(blockIdx.x) * THREADS + threadIdx.x;
    if (element >= p.size) return;
    int64 row = element;
    const int64 column = p.columns.take(row);
    const int begin = rows ? count_below(rows, p.pairs, row) : row * p.k.value;
    int end = rows ? begin : begin + p.k.value;
    if (rows && begin < p.pairs && rows[begin] == row) end = count_below(rows, p.pairs, row + 1);

    const C value = read_if<C>(begin < end, own + p.own.at(row, column));
    C sum = 0;
#pragma unroll 4
    for (int i = begin; i < end; ++i) {
        const int pair = rows ? pairs[i] : i;
        const uint64 other_row = rows ? p.k.quotient(pair) : indices[p.of_pair(p.indices, pair)];
        const C there = read_if<C>(other_row < p.other_rows, other + p.other.at(other_row, column));
        sum = SignOfDifference<C>::add(sum, convert<C>(g[p.of_pair(p.g, pair)]), there, value);
    }
    write_if(true, out + element, sum);
}
