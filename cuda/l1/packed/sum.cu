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
    Divisor<> columns, rows;                               // of the longest phase
    Divisor<> y_taps, x_taps, fewer_y_taps, fewer_x_taps;  // a phase has the most, one fewer, or none
    int first_x_phase, first_y_phase;
    // Blocks are numbered by these, from the fastest, and then by group. Tiles of pixels come in runs.
    Divisor<> output_tiles, run_tiles, x_phases, y_phases, runs, splits;
};

// A block's place in the problem.
template <Direction DIRECTION, class T> struct Block {
    int first_output, first_pixel, split, group;
    Phase y, x;
    Divisor<> y_taps, x_taps;

    INLINE Block(const PackedSum& p) {
        group = blockIdx.x;
        first_output = p.output_tiles.take(group) * T::OUTPUTS;
        const int in_run = p.run_tiles.take(group);
        int x_phase = p.x_phases.take(group) + p.first_x_phase,
            y_phase = p.y_phases.take(group) + p.first_y_phase;
        x = phase_of<DIRECTION>(p.x, p.x_phases.take(x_phase));
        y = phase_of<DIRECTION>(p.y, p.y_phases.take(y_phase));
        first_pixel = (p.runs.take(group) * p.run_tiles.value + in_run) * T::PIXELS;
        split = p.splits.take(group);
        y_taps = DIRECTION != PHASED || y.taps == p.y_taps.value ? p.y_taps : p.fewer_y_taps;
        x_taps = DIRECTION != PHASED || x.taps == p.x_taps.value ? p.x_taps : p.fewer_x_taps;
    }

    INLINE int own_output() const { return first_output + T::warp_output() + threadIdx.x % 4 * 4; }

    struct Pixel {
        int image, row, column;
        bool exists;  // or else the others are those of one that does
    };

    INLINE Pixel pixel(const PackedSum& p, int in_tile) const {
        int image = least(first_pixel + in_tile, p.pixels - 1);
        const int column = p.columns.take(image), row = p.rows.take(image);
        const bool exists = first_pixel + in_tile < p.pixels;
        if constexpr (DIRECTION != PHASED) return {image, row, column, exists};
        return {image, least(row, y.count - 1), least(column, x.count - 1),
                exists && row < y.count && column < x.count};
    }

    // Calls visit(row, quad, offset, how many outputs exist from there) for each of this thread's fours of
    // results. Four lanes have the same pixels, so each finds a quarter of them.
    template <class Visit>
    INLINE void each_quad(const PackedSum& p, const Layout& layout, Visit visit) const {
        constexpr Offset ABSENT = Offset(1) << (8 * sizeof(Offset) - 1);
        const int lane = threadIdx.x % WARP, output = own_output();
#pragma unroll
        for (int first = 0; first < T::ROWS; first += 4) {
            const Pixel at = pixel(p, T::warp_pixel() + 8 * first + lane);
            const Offset found = at.exists ? layout.offset(group, at.image, 0, y.first + at.row * y.step,
                                                           x.first + at.column * x.step)
                                           : ABSENT;
#pragma unroll
            for (int row = 0; row < 4; ++row) {
                const Offset offset = __shfl_sync(~0u, found, 8 * row + lane / 4);
#pragma unroll
                for (int quad = 0; quad < T::QUADS; ++quad)
                    visit(first + row, quad, offset + (output + 16 * quad) * layout.channel,
                          offset == ABSENT ? 0 : p.outputs - output - 16 * quad);
            }
        }
    }
};

// A warp copies whole chunks of a stage, so that it finds each chunk's tap once. Taps come before chunks in
// the sum: neighbouring taps read the same memory, and find it in the L1 cache.
template <class Format, class T> struct Loader {
    static constexpr int COLUMNS = T::OUTPUTS * Format::PLANES, WARPS = T::THREADS / WARP;
    const uint4 *source, *weight;
    uint32 pixels[T::PIXELS / WARP];

    template <class B>
    INLINE Loader(const PackedSum& p, const B& block, const uint4* source, const uint4* weight)
        : source(source), weight(weight) {
#pragma unroll
        for (int i = 0; i < T::PIXELS; i += WARP) {
            const auto at = block.pixel(p, i + threadIdx.x % WARP);
            pixels[i / WARP] = (at.image * p.height + block.y.origin + at.row * block.y.advance) * p.width +
                               block.x.origin + at.column * block.x.advance;
        }
    }

    // The chunks of the sum from `first`; those from `end` on are zeros.
    template <class B>
    INLINE void start(const PackedSum& p, const B& block, int first, int end, uint4* stage) const {
        const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
        const Phase &y = block.y, &x = block.x;
        const int present = (p.padded_outputs - block.first_output) * Format::PLANES;
        stage += warp * PITCH<Format, T> + lane;
#pragma unroll
        for (int step = 0; step < T::CHUNKS; step += WARPS, stage += WARPS * PITCH<Format, T>) {
            if (step + WARPS > T::CHUNKS && warp >= T::CHUNKS - step) break;
            int chunk = first + step + warp;
            const bool exists = chunk < end;
            const int x_tap = block.x_taps.take(chunk), y_tap = block.y_taps.take(chunk);
            chunk += block.group * p.chunks;
            const uint32 in_source = chunk * p.plane + y_tap * y.spacing * p.width + x_tap * x.spacing;
            const uint32 tap =
                (chunk * p.y.taps + y.tap + y_tap * y.tap_step) * p.x.taps + x.tap + x_tap * x.tap_step;
            const uint4* columns =
                weight + ((tap * p.padded_outputs + block.first_output) * Format::PLANES + lane);
#pragma unroll
            for (int i = 0; i < T::PIXELS; i += WARP)
                copy_bits_async(stage + i, source + (in_source + pixels[i / WARP]), exists);
#pragma unroll
            for (int i = 0; i < COLUMNS; i += WARP)
                if (i + WARP <= COLUMNS || lane < COLUMNS - i)
                    copy_bits_async(stage + T::PIXELS + i, columns + i, exists && lane < present - i);
        }
    }
};

// What is added to the results of each of this thread's outputs.
template <class T, class B>
INLINE void add_constants(float (&sums)[4 * T::QUADS], const PackedSum& p, const B& block,
                          const float* constants) {
    constants += block.group * p.segments * p.padded_outputs + block.own_output();
#pragma unroll 3
    for (int segment = 0; segment < p.segments; ++segment, constants += p.padded_outputs)
#pragma unroll
        for (int quad = 0; quad < T::QUADS; ++quad) {
            const auto four =
                Pack<float, 4>::load_if(block.own_output() + 16 * quad < p.outputs, constants + 16 * quad);
#pragma unroll
            for (int j = 0; j < 4; ++j) sums[4 * quad + j] += four[j];
        }
}

// An epilogue changes a thread's results in place, given the pointers that end the kernel's arguments.
struct AsSummed {
    template <class... Any> static INLINE void apply(const Any&...) {}
};

// scale * result + shift + residual, as `Affine` of l1/epilogues.cuh. The residual has the result's strides.
template <bool RELU, class Residual> struct Fused {
    template <int ROWS, int OUTPUTS, class B, class Scale, class Shift>
    static INLINE void apply(float (&results)[ROWS][OUTPUTS], const PackedSum& p, const B& block,
                             const Scale* scales, const Shift* shifts,
                             const typename Residual::Type* residual = nullptr) {
        typename Residual::template Loaded<4> added[ROWS][OUTPUTS / 4] = {};
        if (residual && block.split == 0)
            block.each_quad(p, p.out, [&](int row, int quad, Offset offset, int outputs) {
                added[row][quad] = Residual::template read<4>(residual + offset, p.out, outputs);
            });
#pragma unroll
        for (int j = 0; j < OUTPUTS; ++j) {
            const int output = block.own_output() + j / 4 * 16 + j % 4,
                      filter = block.group * p.outputs + output;
            const float scale = read_if<float>(output < p.outputs, scales + filter);
            const float shift = read_if<float>(output < p.outputs && block.split == 0, shifts + filter);
#pragma unroll
            for (int row = 0; row < ROWS; ++row)
                results[row][j] = rectified<RELU>(scale * results[row][j] + shift + added[row][j / 4][j % 4]);
        }
    }
};

// Operands that do not fit the format give NaN, and open the gate for any exact kernel that follows.
template <class Format, Direction DIRECTION, class T, class Epilogue, class Out, class X, class... More>
__global__ void __launch_bounds__(T::THREADS, T::RESIDENT)
    packed_sum(const PackedSum p, typename Out::Type* __restrict__ out, Verdict<Format>* __restrict__ verdict,
               const uint4* __restrict__ source, const uint4* __restrict__ weight,
               const float* __restrict__ constants, const typename X::Type* __restrict__ x,
               const More*... more) {
    constexpr int STAGE = T::CHUNKS * PITCH<Format, T>;
    const Block<DIRECTION, T> block(p);
    if (DIRECTION == PHASED && block.first_pixel >= p.pixels) return;  // past the end of the last run
    const int length = p.chunks * block.y.taps * block.x.taps;
    const int share = p.splits.quotient(length + p.splits.value - 1), begin = block.split * share;
    const int count = greatest(least(share, length - begin), 0);
    const Loader<Format, T> loader(p, block, source, weight);
    uint4* stages = shared_memory<uint4>();
    const auto start = [&](int stage, int buffer) {
        loader.start(p, block, begin + stage * T::CHUNKS, begin + count, stages + buffer * STAGE);
    };
    if (count > 0) start(0, 0);

    const Format format = verdict->format;
    Fragment<Format, T> fragment;
    typename X::template Loaded<4> xs[T::ROWS][T::QUADS] = {};
    float offsets[4 * T::QUADS] = {};
    if constexpr (Format::GRADIENT) {
        block.each_quad(p, p.input, [&](int row, int quad, Offset offset, int outputs) {
            xs[row][quad] = X::template read<4>(x + offset, p.input, count > 0 ? outputs : 0);
#pragma unroll
            for (int j = 0; j < 4; ++j) fragment.anchor(row, 4 * quad + j, xs[row][quad][j]);
        });
    } else if (constants && block.split == 0) {
        add_constants<T>(offsets, p, block, constants);
    }
    const bool fits = verdict->fits();
    if (blockIdx.x == 0 && threadIdx.x == 0) verdict->gate = !fits;

    main_loop<true>(fits ? ceil_div(count, T::CHUNKS) : 0, start, [&](int stage, int buffer) {
        fragment.add_stage(stages + buffer * STAGE, least(T::CHUNKS, count - stage * T::CHUNKS));
    });

    float results[T::ROWS][4 * T::QUADS];
#pragma unroll
    for (int row = 0; row < T::ROWS; ++row) {
        const auto source_sum = fragment.source_sum(row);
#pragma unroll
        for (int j = 0; j < 4 * T::QUADS; ++j)
            results[row][j] = (fits ? offsets[j] : from_bits<float>(0x7fc00000)) +
                              fragment.result(format, row, j, source_sum, xs[row][j / 4][j % 4]);
    }
    Epilogue::apply(results, p, block, more...);
    out += block.split * p.split_stride;
    block.each_quad(p, p.out, [&](int row, int quad, Offset offset, int outputs) {
        Out::write(out + offset, p.out, outputs, results[row] + 4 * quad);
    });
}
