// Rounds the source and the weight of a sum to a format, and stores them as cuda/l1/packed/sum.cu reads them:
//
//     source      [group][chunk][image][y][x], with its padding, and without the pixels that a stride skips
//     weight      [group][chunk][y tap][x tap][column]
//     constants   [group][segment][output], whose sum over the segments is added to the output's results
//
// An element is a chunk: 16 bytes of adjacent channels. Every 16 outputs have 16 columns for each plane, in
// the order of `column_of`, and the last 16 are filled up.
#include "l1/packed/formats.cuh"

// Levels are rounded here, by an addition that leaves them in the low bits.
template <class Value> INLINE uint4 chunk_of(const float (&values)[PACK<Value>]) {
    if constexpr (SAME<Value, float16> || SAME<Value, bfloat16>) {
        return Pack<Value, 8>::of(values).bits();
    } else {
        uint32 words[4] = {};
#pragma unroll
        for (int i = 0; i < PACK<Value>; ++i)
            words[i * sizeof(Value) / 4] |= uint32(Value(from_bits<uint32>(values[i] + 0x1.8p23f)))
                                            << i * sizeof(Value) % 4 * 8;
        return make_uint4(words[0], words[1], words[2], words[3]);
    }
}

constexpr uint32 GOLDEN = 0x9e3779b9;  // steps of it spread a chunk's seeds evenly

// The chunks of the source that a thread has in flight, a grid apart.
template <class Source, class Format> struct SourceBatch {
    static constexpr int WIDTH = PACK<typename Format::Value>, SIZE = 16 / WIDTH;
    typename Source::template Loaded<WIDTH> loaded[SIZE];
    int places[SIZE];  // in the packed source, or -1

    INLINE void load(const Packing& p, int item, const typename Source::Type* source) {
#pragma unroll
        for (int i = 0; i < SIZE; ++i, item += gridDim.x * blockDim.x) {
            places[i] = -1;
            if (item >= p.items) continue;
            int group = item, image = p.run.take(group);
            const int chunk = p.chunks.take(group);
            image += p.runs.take(group) * p.run.value;
            places[i] = (group * p.chunks.value + chunk) * p.runs.value * p.run.value + image;
            const int x = p.columns.first + p.columns.count.take(image) * p.columns.step;
            const int y = p.rows.first + p.rows.count.take(image) * p.rows.step;
            const bool exists =
                image < p.images && unsigned(y) < p.rows.extent && unsigned(x) < p.columns.extent;
            loaded[i] =
                Source::template read<WIDTH>(source + p.source.offset(group, image, chunk * WIDTH, y, x),
                                             p.source, exists ? p.channels - chunk * WIDTH : 0);
        }
    }

    INLINE void store(const Format& format, uint4* packed, bool& fits) const {
#pragma unroll
        for (int i = 0; i < SIZE; ++i) {
            if (places[i] < 0) break;
            float values[WIDTH];
#pragma unroll
            for (int v = 0; v < WIDTH; ++v)
                values[v] = format.source(loaded[i][v], scrambled(places[i]) + v * GOLDEN, fits);
            packed[places[i]] = chunk_of<typename Format::Value>(values);
        }
    }
};

// The lanes take eight outputs by four chunks.
template <class Weight, class Format, class Bias>
INLINE void pack_weights(const Packing& p, const Format& format, int task, uint4* packed, float* constants,
                         const typename Weight::Type* weight, const Bias* bias, bool& fits) {
    constexpr int WIDTH = PACK<typename Format::Value>;
    int group = task;
    const int segment = p.segments.take(group), output = p.eights.take(group) * 8 + threadIdx.x % 8;
    const int outputs = p.eights.value * 8, length = p.chunks.value * p.y.taps * p.x.taps;
    const int begin = segment * p.segment_chunks, end = least(begin + p.segment_chunks, length);
    packed += (group * length * outputs + output / 16 * 16) * Format::PLANES + column_of(output);
    float constant = 0;
#pragma unroll 2
    for (int k = begin + threadIdx.x % WARP / 8; k < end; k += 4) {
        int chunk = k;
        const int x_tap = p.x_taps.take(chunk), y_tap = p.y_taps.take(chunk);
        const auto loaded =
            Weight::template read<WIDTH>(weight + p.weight.offset(group, output, chunk * WIDTH, y_tap, x_tap),
                                         p.weight, output < p.outputs ? p.channels - chunk * WIDTH : 0);
        const uint32 seed = scrambled(~(k * outputs + output));
#pragma unroll
        for (int plane = 0; plane < Format::PLANES; ++plane) {
            float values[WIDTH];
#pragma unroll
            for (int i = 0; i < WIDTH; ++i)
                values[i] = format.weight(loaded[i], plane, seed + i * GOLDEN, fits, constant);
            packed[k * outputs * Format::PLANES + plane * 16] = chunk_of<typename Format::Value>(values);
        }
    }
    if constexpr (!Format::GRADIENT) {
        constant = warp_sum(constant, 8);
        constant += read_if<float>(bias && segment == 0 && output < p.outputs,
                                   bias + (group * p.outputs + output) * p.bias_stride);
        if (threadIdx.x % WARP < 8)
            constants[(group * p.segments.value + segment) * outputs + output] = constant;
    }
}

template <class Format, class Source, class Weight, class X, class Bias>
__global__ void __launch_bounds__(1024, 1)
    pack_operands(const Packing p, Verdict<Format>* __restrict__ verdict, uint4* __restrict__ packed_source,
                  uint4* __restrict__ packed_weight, float* __restrict__ constants,
                  const typename Source::Type* __restrict__ source,
                  const typename Weight::Type* __restrict__ weight, const X* __restrict__ x,
                  const Bias* __restrict__ bias, const Reach<float>* __restrict__ surveys) {
    const int threads = gridDim.x * blockDim.x;
    int item = blockIdx.x * blockDim.x + threadIdx.x;
    Sample sample{};
    if (sample.draws()) sample.draw = draw_term<Format::GRADIENT>(p, source, weight, x);
    SourceBatch<Source, Format> batch;
    batch.load(p, item, source);  // memory stays busy while the format is chosen
    const Format format = Format::choose(p, sample, surveys);
    bool fits = format.fits;
    batch.store(format, packed_source, fits);

    // The weight may have come packed.
    const int tasks = packed_weight ? p.groups * p.eights.value * p.segments.value : 0;
    for (int task = threadIdx.x / WARP * gridDim.x + gridDim.x - 1 - blockIdx.x; task < tasks;
         task += threads / WARP)
        pack_weights<Weight>(p, format, task, packed_weight, constants, weight, bias, fits);
#pragma unroll 1
    while ((item += batch.SIZE * threads) < p.items)
        batch.load(p, item, source), batch.store(format, packed_source, fits);

    const bool misfit = across_block<Plus>(int(!fits));
    for (int block = blockIdx.x + threadIdx.x * gridDim.x; block < MOST_PACK_BLOCKS; block += threads)
        verdict->misfits[block] = misfit;
    if (blockIdx.x == 0 && threadIdx.x == 0) verdict->format = format;
}
