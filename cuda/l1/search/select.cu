// A block keeps the k least of one query's keys, with their indices, in the order in which they came. Ties go
// to the earlier. It finds the k-th key digit by digit (a radix select), and then compacts.
//
// A Key is the bits of a distance, as in l1/runs.cuh. Those kept by an earlier launch come before the new
// ones.
#include "common/reduce.cuh"

constexpr int MOST_THREADS = 512, DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS;
constexpr int ITEMS = 8;  // that a thread loads together

struct alignas(8) Selection {
    int k, kept;
    int count;      // of a query's new keys
    int bits;       // that a key can have
    int first_row;  // of the new keys, unless they are those of chosen runs
    int run_shift;  // the logarithm of a run's length
    int rows;       // of the data, which may end inside the last run
};

// Every NaN becomes the same one, so that they tie.
template <class Key> INLINE Key canonical(Key key) {
    return least(key, Key(sizeof(Key) == 4 ? 0x7fc00000 : 0x7ff8000000000000));
}

// Of this lane and those before it.
INLINE int warp_prefix_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int other = __shfl_up_sync(~0u, value, distance);
        if (threadIdx.x % WARP >= distance) value += other;
    }
    return value;
}

// Keys are wanted if `key >> shift` is below the prefix, and so are the first `ties` of those that equal it.
template <class Key> struct Threshold {
    Key prefix;
    int shift, ties;

    // Adds the digit at which the counts reach `ties`. Returns whether all the keys with it are wanted.
    INLINE bool narrow(const int* counts, int digit_bits) {
        constexpr int EACH = DIGITS / WARP;
        const int first = threadIdx.x % WARP * EACH;
        int sum = 0;
#pragma unroll
        for (int i = 0; i < EACH; ++i) sum += counts[first + i];
        int before = warp_prefix_sum(sum) - sum, digit = 0, rest = 0;
#pragma unroll
        for (int i = 0; i < EACH; before += counts[first + i++])
            if (before < ties && ties <= before + counts[first + i]) digit = first + i, rest = ties - before;
        digit = warp_sum(digit), ties = warp_sum(rest);
        prefix = prefix << digit_bits | digit, shift -= digit_bits;
        return counts[digit] == ties;
    }
};

// `histograms` has room for the counts of each digit of a key.
template <class Key, class KeyAt>
INLINE Threshold<Key> find_threshold(const Selection& p, uint32 total, KeyAt key_at, int* histograms) {
    Threshold<Key> threshold{0, p.bits, p.k};
    if (total <= p.k) return threshold;
    for (int i = threadIdx.x; i < ceil_div(p.bits, DIGIT_BITS) * DIGITS; i += blockDim.x) histograms[i] = 0;
    __syncthreads();
    for (int* counts = histograms; threshold.shift > 0; counts += DIGITS) {
        const int digit_bits = least(threshold.shift, DIGIT_BITS), shift = threshold.shift - digit_bits;
        for (uint32 first = threadIdx.x; first < total; first += ITEMS * blockDim.x) {
            Key keys[ITEMS];
#pragma unroll
            for (int i = 0; i < ITEMS; ++i) keys[i] = key_at(first + i * blockDim.x);
#pragma unroll
            for (int i = 0; i < ITEMS; ++i) {
                const Key digit = (canonical(keys[i]) >> shift) - (threshold.prefix << digit_bits);
                if (digit < 1 << digit_bits && first + i * blockDim.x < total) atomicAdd(counts + digit, 1);
            }
        }
        __syncthreads();
        if (threshold.narrow(counts, digit_bits)) break;
    }
    return threshold;
}

// RESUMES: some keys are kept; otherwise `best` may be null. With `runs`, the new keys are those of k runs in
// ascending order.
template <class Key, class Index, bool RESUMES>
__global__ void __launch_bounds__(MOST_THREADS)
    select_least(const Selection p, Key* best, Index* indices, const Key* __restrict__ fresh,
                 const int32* __restrict__ runs) {
    const int64 query = blockIdx.x;
    const bool keeps_keys = best;
    const uint32 kept = RESUMES ? p.kept : 0;
    best += query * p.k, indices += query * p.k, fresh += query * p.count;
    uint32 total = kept + p.count;
    if (runs) runs += query * p.k, total -= greatest((int64(runs[p.k - 1] + 1) << p.run_shift) - p.rows, 0ll);

    const auto key_at = [&](uint32 i) {
        i = least(i, total - 1);
        return *(i < kept ? best + i : fresh + (i - kept));
    };
    const auto index_at = [&](uint32 i) -> int {
        if (runs) return runs[i >> p.run_shift] << p.run_shift | i & (1 << p.run_shift) - 1;
        return i < kept ? indices[i] : p.first_row + (i - kept);
    };
    int* warp_counts = shared_memory<int>();
    const Threshold<Key> threshold = find_threshold<Key>(p, total, key_at, warp_counts + 2 * WARP);

    // A key moves only forward, and after the barrier by which its new place has been read.
    constexpr int TIE = 1 << 16;  // one scan counts the keys below the threshold, and in these the ties
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    uint32 all_below = 0, all_ties = 0;
    for (uint32 start = 0, turn = 0; start < total; start += ITEMS * blockDim.x, turn ^= WARP) {
        const uint32 first = start + ITEMS * threadIdx.x;
        Key keys[ITEMS];
        int kinds[ITEMS], rows[ITEMS], own = 0;
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) keys[i] = key_at(first + i);
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) {
            const Key high = canonical(keys[i]) >> threshold.shift;
            kinds[i] = first + i >= total || high > threshold.prefix ? 0 : high < threshold.prefix ? 1 : TIE;
            own += kinds[i];
        }
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) rows[i] = kinds[i] ? index_at(first + i) : 0;
        int before = warp_prefix_sum(own) - own;
        if (lane == WARP - 1) warp_counts[turn + warp] = before + own;
        __syncthreads();
        const int counted = lane < blockDim.x / WARP ? warp_counts[turn + lane] : 0;
        const int through = warp_prefix_sum(counted), all = __shfl_sync(~0u, through, WARP - 1);
        before += __shfl_sync(~0u, through - counted, warp);
#pragma unroll
        for (int i = 0; own && i < ITEMS; before += kinds[i++]) {
            const uint32 ties = all_ties + before / TIE;
            if (kinds[i] == 0 || (kinds[i] == TIE && ties >= threshold.ties)) continue;
            const uint32 place = all_below + before % TIE + least<uint32>(ties, threshold.ties);
            if (keeps_keys) best[place] = canonical(keys[i]);
            indices[place] = rows[i];
        }
        all_below += all % TIE, all_ties += all / TIE;
    }
}
