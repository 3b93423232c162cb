// The forward pass or the input gradient, on the operands that cuda/l1/packed/pack.cu has left.
//
// It is an implicit matrix product: a tile's rows are pixels of the result, in one flat run over the images,
// and the sum goes over chunks and taps. The source holds its padding, so no load is checked.
#include "l1/mainloop.cuh"
#include "l1/packed/fragments.cuh"

struct alignas(8) PackedSum {
    Layout out, input;
    int64 split_stride;  // between partial results
    Window y, x;         // over the packed source
    int width, height;   // of a packed image
    int plane;           // chunks from one of a pixel's chunks to its next
    int chunks;          // in a pixel
    int pixels;          // in the longest phase, over all images
    int outputs, padded_outputs, segments;
    Divisor<> columns, rows;  // of the longest phase
    // Blocks are numbered by these, from the fastest, and then by group.
    Divisor<> output_tiles, x_phases, y_phases, pixel_tiles, splits;
};

// A block's place in the problem.
template <Direction DIRECTION, class T> struct Block {
    int first_output, first_pixel, split, group;
    Phase y, x;

    INLINE Block(const PackedSum& p) {
        group = blockIdx.x;
        first_output = p.output_tiles.take(group) * T::OUTPUTS;
        x = phase_of<DIRECTION>(p.x, p.x_phases.take(group));
        y = phase_of<DIRECTION>(p.y, p.y_phases.take(group));
        first_pixel = p.pixel_tiles.take(group) * T::PIXELS;
        split = p.splits.take(group);
    }

    // The offset of a pixel of the tile in the packed source. One that does not exist takes another's.
    INLINE int in_source(const PackedSum& p, int pixel) const {
        int image = least(first_pixel + pixel, p.pixels - 1);
        const int column = least(p.columns.take(image), x.count - 1),
                  row = least(p.rows.take(image), y.count - 1);
        return (image * p.height + y.origin + row * y.advance) * p.width + x.origin + column * x.advance;
    }

    // Calls visit(row, quad, offset, how many outputs exist from there) for each of this thread's fours of
    // results.
    template <class Visit>
    INLINE void each_quad(const PackedSum& p, const Layout& layout, Visit visit) const {
        const int output = first_output + T::warp_output() + threadIdx.x % 4 * 4;
#pragma unroll
        for (int i = 0; i < T::ROWS; ++i) {
            int image = first_pixel + T::warp_pixel() + threadIdx.x % WARP / 4 + 8 * i;
            bool exists = image < p.pixels;
            const int column = p.columns.take(image), row = p.rows.take(image);
            if (DIRECTION == PHASED) exists &= column < x.count && row < y.count;
            const Offset offset =
                layout.offset(group, image, output, y.first + row * y.step, x.first + column * x.step);
#pragma unroll
            for (int quad = 0; quad < T::QUADS; ++quad)
                visit(i, quad, offset + 16 * quad * layout.channel,
                      exists ? p.outputs - output - 16 * quad : 0);
        }
    }
};

// A thread copies the same pixels and columns at every chunk, so all of a block's threads move by the same
// steps. Taps come before chunks: neighbouring taps read the same memory, and find it in the L1 cache.
template <class Format, class T> struct Loader {
    static constexpr int COLUMNS = T::OUTPUTS * Format::PLANES, PASSES = ceil_div(T::PIXELS, T::THREADS);
    const uint4 *sources[PASSES], *weights;
    int left;  // chunks still to copy
    int x_tap = 0, y_tap = 0, in_source = 0, in_weight = 0;

    template <class B>
    INLINE Loader(const PackedSum& p, const B& block, int begin, int count, const uint4* source,
                  const uint4* weight)
        : left(count) {
        const Phase &x = block.x, &y = block.y;
        int chunk = block.group * p.chunks;
        if (begin > 0 && count > 0)
            x_tap = begin % x.taps, y_tap = begin / x.taps % y.taps, chunk += begin / x.taps / y.taps;
        in_source = chunk * p.plane + y_tap * y.spacing * p.width + x_tap * x.spacing;
        in_weight = (chunk * p.y.taps + y.tap + y_tap * y.tap_step) * p.x.taps + x.tap + x_tap * x.tap_step;
#pragma unroll
        for (int i = 0; i < PASSES; ++i)
            sources[i] = source + block.in_source(p, threadIdx.x + i * T::THREADS);
        weights = weight + block.first_output * Format::PLANES + column();
    }

    // Columns start at the last threads, which have no pixel in a narrow tile.
    static INLINE int column() { return (threadIdx.x + COLUMNS) % T::THREADS; }

    INLINE void start(const PackedSum& p, const Phase& y, const Phase& x, uint4* stage) {
#pragma unroll
        for (int chunk = 0; chunk < T::CHUNKS; ++chunk, stage += PITCH<Format, T>) {
#pragma unroll
            for (int i = 0; i < T::PIXELS; i += T::THREADS)
                if (i + T::THREADS <= T::PIXELS || threadIdx.x < T::PIXELS - i)
                    copy_bits_async(stage + i + threadIdx.x, sources[i / T::THREADS] + in_source,
                                    chunk < left);
#pragma unroll
            for (int i = 0; i < COLUMNS; i += T::THREADS)
                if (i + T::THREADS <= COLUMNS || column() < COLUMNS - i)
                    copy_bits_async(stage + T::PIXELS + i + column(),
                                    weights + in_weight * (p.padded_outputs * Format::PLANES) + i,
                                    chunk < left);
            in_source += x.spacing, in_weight += x.tap_step;
            if (++x_tap < x.taps) continue;
            x_tap = 0;
            in_source += y.spacing * p.width - x.taps * x.spacing;
            in_weight += y.tap_step * p.x.taps - x.taps * x.tap_step;
            if (++y_tap < y.taps) continue;
            y_tap = 0;
            in_source += p.plane - y.taps * y.spacing * p.width;
            in_weight += (p.y.taps - y.taps * y.tap_step) * p.x.taps;
        }
        left -= T::CHUNKS;
    }
};

// What is added to the results of each of this thread's outputs.
template <class T, class B>
INLINE void add_constants(float (&sums)[4 * T::QUADS], const PackedSum& p, const B& block,
                          const float* constants) {
    constants += block.group * p.segments * p.padded_outputs + block.first_output + T::warp_output() +
                 threadIdx.x % 4 * 4;
#pragma unroll 4
    for (int segment = 0; segment < p.segments; ++segment, constants += p.padded_outputs)
#pragma unroll
        for (int j = 0; j < 4 * T::QUADS; ++j) sums[j] += Pack<float, 4>::load(constants + j / 4 * 16)[j % 4];
}

// Operands that do not fit the format give NaN, and open the gate for any exact kernel that follows.
template <class Format, Direction DIRECTION, class T, class Out, class X>
__global__ void __launch_bounds__(T::THREADS, T::RESIDENT)
    packed_sum(const PackedSum p, typename Out::Type* __restrict__ out, Verdict<Format>* __restrict__ verdict,
               const uint4* __restrict__ source, const uint4* __restrict__ weight,
               const float* __restrict__ constants, const typename X::Type* __restrict__ x) {
    constexpr int STAGE = T::CHUNKS * PITCH<Format, T>;
    const Block<DIRECTION, T> block(p);
    const bool fits = verdict->fits();
    const Format format = verdict->format;
    if (blockIdx.x == 0 && threadIdx.x == 0) verdict->gate = !fits;

    const int length = p.chunks * block.y.taps * block.x.taps;
    const int share = p.splits.quotient(length + p.splits.value - 1), begin = block.split * share;
    const int count = greatest(least(share, length - begin), 0);
    Loader<Format, T> loader(p, block, begin, count, source, weight);
    uint4* stages = shared_memory<uint4>();

    Fragment<Format, T> fragment;
    typename X::template Loaded<4> xs[T::ROWS][T::QUADS] = {};
    float offsets[4 * T::QUADS] = {};
    if constexpr (Format::GRADIENT) {
        block.each_quad(p, p.input, [&](int row, int quad, Offset offset, int outputs) {
            xs[row][quad] = X::template read<4>(x + offset, p.input, count > 0 ? outputs : 0);
#pragma unroll
            for (int j = 0; j < 4; ++j) fragment.anchor(row, 4 * quad + j, xs[row][quad][j]);
        });
    } else if (block.split == 0 && fits) {
        add_constants<T>(offsets, p, block, constants);
    }

    main_loop(
        fits ? ceil_div(count, T::CHUNKS) : 0,
        [&](int, int buffer) { loader.start(p, block.y, block.x, stages + buffer * STAGE); },
        [&](int stage, int buffer) {
            fragment.add_stage(stages + buffer * STAGE, least(T::CHUNKS, count - stage * T::CHUNKS));
        });

    out += block.split * p.split_stride;
    block.each_quad(p, p.out, [&](int row, int quad, Offset offset, int outputs) {
        const auto source_sum = fragment.source_sum(row);
        float results[4];
#pragma unroll
        for (int j = 0; j < 4; ++j)
            results[j] = (fits ? offsets[4 * quad + j] : from_bits<float>(0x7fc00000)) +
                         fragment.result(format, row, 4 * quad + j, source_sum, xs[row][quad][j]);
        Out::write(out + offset, p.out, outputs, results);
    });
}
