// The problem of l1/problem.cuh, tiled like a matrix product of pixels by outputs, over channels and taps.
//
// Shared memory holds the strips' origins, then two stages of sources and weights. At the end the results
// take the stages' room, so that they leave in the order that suits the array.
#include "l1/arithmetic.cuh"
#include "l1/epilogues.cuh"
#include "l1/mainloop.cuh"
#include "l1/runs.cuh"
#include "l1/tile.cuh"

// Where a strip's first tap reads the source. Finding that takes divisions, so it is done once.
struct alignas(16) Origin {
    Offset offset;
    int y, x;
};

// Copies a block's stages to shared memory, one after another.
template <class Tile, class Arrays> struct Loader {
    using S = typename Tile::Strip;
    const Block<Tile>& block;
    const typename Arrays::Source::Type* source;
    const typename Arrays::Weight::Type* weight;
    Stage stage;

    // A barrier must follow.
    static INLINE void find_origins(const Block<Tile>& block) {
        if (threadIdx.x >= Tile::STRIPS) return;
        const StripPosition at = block.position(threadIdx.x);
        const int y = block.y.origin + at.y * block.y.advance;
        const int x = (block.x.origin + at.x * block.x.advance - S::SHIFT) / S::PHASES;
        shared_memory<Origin>()[threadIdx.x] = {block.p.source.of_pixel(at.image, y, x), y, x};
    }

    template <class Operand> INLINE void start(Operand* buffer) {
        const auto& p = block.p;
        const Phase &y = block.y, &x = block.x;
        const int channels = block.channels(stage), taps = block.taps(stage);
        const int down = stage.y_tap * y.spacing, across = stage.x_tap * x.spacing;
        const Offset in_source = stage.channel * p.source.channel + p.source.of_pixel(0, down, across);
        const Offset in_weight =
            stage.channel * p.weight.channel +
            p.weight.of_pixel(0, y.tap + stage.y_tap * y.tap_step, x.tap + stage.x_tap * x.tap_step);

        const TileSteps source_steps{p.source.channel, p.source_step * p.source.x, p.source_step, channels,
                                     Tile::FULL};
        Tile::Sources::template load<typename Arrays::Source>(buffer, source, source_steps, [&](int strip) {
            const Origin at = shared_memory<Origin>()[strip];
            return StripAddress{at.offset + in_source, at.x + across,
                                unsigned(at.y + down) < y.extent ? x.extent : 0};
        });
        const TileSteps weight_steps{p.weight.channel, x.tap_step * p.weight.x, 1, channels, Tile::FULL};
        buffer += Tile::Sources::SIZE;
        Tile::Weights::template load<typename Arrays::Weight>(buffer, weight, weight_steps, [&](int n) {
            return StripAddress{in_weight + n * p.weight.output, 0,
                                Tile::FULL || n < block.outputs ? taps : 0};
        });
        block.advance(stage);
    }
};

// A thread's registers: one strip of sums for each of its outputs.
template <class Tile, class Arithmetic> struct Accumulators {
    using S = typename Tile::Strip;
    using Operand = typename Arithmetic::Operand;
    using Accumulator = typename Arithmetic::Accumulator;
    Accumulator sums[Tile::THREAD_OUTPUTS][S::LENGTH] = {};
    Operand anchors[Tile::THREAD_OUTPUTS][S::LENGTH] = {};

    // Anchored terms read as many operands as the register banks can deliver. A value that moves in a pack is
    // tied to one bank, and adding 0 copies it to a register of the compiler's choice, which gains up to 8%.
    // It gains nothing where the fragment for several taps of one phase comes in packs too.
    template <class C> static INLINE C untied(C value) {
        constexpr bool PAYS = S::TAPS == 1 || S::PACK_WIDTH == 1 || S::PHASES > 1;
        return Arithmetic::ANCHORED && PAYS ? value + 0 : value;
    }

    template <class T> INLINE void read_anchors(const Block<Tile>& block, const T* extra) {
        const Strides& strides = block.p.extra;
        const StripAddress at = block.address(strides, Tile::own_strip(), block.y, block.x);
        extra += block.corner(strides);
#pragma unroll
        for (int n = 0; n < Tile::THREAD_OUTPUTS; ++n) {
            const int output = Tile::own_output(n);
            read_strip<Tile::RESULT_PACK>(anchors[n], extra + (at.offset + output * strides.output),
                                          block.x.step * strides.x, at.start, 1,
                                          Tile::FULL || output < block.outputs ? at.extent : 0);
#pragma unroll
            for (int m = 0; m < S::LENGTH; ++m) anchors[n][m] = untied(anchors[n][m]);
        }
    }

    INLINE void add_stage(const Operand* buffer, int channels, int taps) {
        using Sources = typename Tile::Sources;
        using Weights = typename Tile::Weights;
        // In an unrolled loop, reading the weights singly would only lengthen the compile.
        constexpr bool WEIGHTS_SINGLY = Arithmetic::ANCHORED && Tile::UNROLL == 1;
        const Operand* source_row = buffer + Tile::own_strip() * Sources::STRIP_PITCH;
        const Operand* weight_row = buffer + Sources::SIZE + Tile::own_output(0);
#pragma unroll Tile::UNROLL
        for (int c = 0; c < channels;
             ++c, source_row += Sources::ROW_PITCH, weight_row += Weights::ROW_PITCH) {
            Operand fragment[S::INPUTS];
            Sources::template read<Arithmetic::ANCHORED>(fragment, source_row);
#pragma unroll
            for (int tap = 0; tap < S::TAPS; ++tap) {
                if (tap > 0 && tap >= taps) break;
#pragma unroll
                for (int n = 0; n < Tile::THREAD_OUTPUTS; n += 4) {
                    Operand weights[4];
                    Weights::template read<WEIGHTS_SINGLY>(
                        weights, weight_row + tap * Tile::OUTPUTS + n * Tile::STRIP_THREADS);
#pragma unroll
                    for (int i = 0; i < least(4, Tile::THREAD_OUTPUTS); ++i)
                        S::template add_tap<Arithmetic>(sums[n + i], fragment, tap, weights[i],
                                                        anchors[n + i]);
                }
            }
        }
    }

    // Through the epilogue, into the tile of results.
    template <class Epilogue, class T>
    INLINE void finish(Accumulator* results, const Block<Tile>& block, const Epilogue& epilogue,
                       const T* extra) {
        using Results = typename Tile::Results;
        const auto& p = block.p;
        const StripAddress at = block.address(p.out, Tile::own_strip(), block.y, block.x);
        const Offset in_extra = block.corner(p.extra), in_out = block.corner(p.out) + at.offset;
#pragma unroll
        for (int n = 0; n < Tile::THREAD_OUTPUTS; ++n) {
            const int output = Tile::own_output(n);
            const auto result = epilogue.template for_strip<Accumulator>(
                extra, {output < block.outputs, block.split, in_extra + output * p.extra.output,
                        in_out + output * p.out.output, block.x.step * p.out.x, at.extent - at.start});
#pragma unroll
            for (int m = 0; m < S::LENGTH; ++m) sums[n][m] = result(untied(sums[n][m]), m);
            Results::write(results + output * Results::ROW_PITCH + Tile::own_strip() * Results::STRIP_PITCH,
                           sums[n]);
        }
    }

    // For an epilogue that stores no sums, but takes them from the registers.
    template <class Epilogue, class Out> INLINE void hand_over(Out* out, const Block<Tile>& block) const {
        const auto& p = block.p;
        const StripAddress at = block.address(p.out, Tile::own_strip(), block.y, block.x);
        Epilogue::template take<Tile::STRIP_THREADS>(out, sums, at.offset, at.extent - at.start, [&](int n) {
            const int output = Tile::own_output(n);
            return Tile::FULL || output < block.outputs ? (block.first_output + output) * p.extra.output : -1;
        });
    }
};

template <class Tile, class Out, class Accumulator>
INLINE void store_results(const Block<Tile>& block, typename Out::Type* out, const Accumulator* results) {
    const auto& p = block.p;
    const TileSteps steps{p.out.output, block.x.step * p.out.x, 1, block.outputs, Tile::FULL};
    Tile::Results::template store<Out>(
        out, results, steps, [&](int strip) { return block.address(p.out, strip, block.y, block.x); });

    // With one tap and no padding, only the first phase has terms. It runs alone, and clears the others.
    if constexpr (Tile::DIRECTION == PHASED && Tile::Strip::TAPS == 1) {
        const bool alone = p.grid.y_phase.extent.value * p.grid.x_phase.extent.value == 1;
        for (int y_phase = 0; alone && y_phase < least(p.y.stride, p.y.pixels); ++y_phase)
            for (int x_phase = y_phase == 0; x_phase < least(block.x.step, p.x.pixels); ++x_phase) {
                const Phase y = phase_of<PHASED>(p.y, y_phase), x = phase_of<Tile::ALONG_X>(p.x, x_phase);
                Tile::Results::template for_each<Out::ORDER>(
                    out, steps, [&](int strip) { return block.address(p.out, strip, y, x); },
                    [](int, auto* address, bool exists) {
                        Pack<typename Out::Type, Tile::RESULT_PACK>{}.store_global(exists, address);
                    });
            }
    }
}

// Blocks that start together also wait for memory together. Delaying each of a multiprocessor's first blocks
// a little more lets one sum while the next loads.
template <class Tile> INLINE void stagger(const Grid& grid) {
    const int arrival = grid.multiprocessors.quotient(blockIdx.x);
    if (arrival > 0 && arrival < Tile::RESIDENT_BLOCKS) pause(arrival * grid.stagger_cycles);
}

template <class Tile, class Arithmetic, class Epilogue, class Arrays, class... More>
__global__ void __launch_bounds__(THREADS, Tile::RESIDENT_BLOCKS)
    l1_tiled(const Problem<Grid> p, typename Arrays::Out::Type* __restrict__ out,
             const typename Arrays::Source::Type* __restrict__ source,
             const typename Arrays::Weight::Type* __restrict__ weight,
             const typename Arrays::Extra::Type* __restrict__ extra, const More*... more) {
    const Epilogue epilogue(more...);
    if (!epilogue.wanted()) return;
    const Block<Tile> block{p};
    stagger<Tile>(p.grid);
    source += p.group_offset(p.source, block.index);
    weight += block.corner(p.weight);
    out += block.corner(p.out) + block.split * p.split_stride;
    Origin* after_origins = shared_memory<Origin>() + Tile::STRIPS;
    auto* buffers = reinterpret_cast<typename Arithmetic::Operand*>(after_origins);
    auto* results = reinterpret_cast<typename Arithmetic::Accumulator*>(after_origins);

    Loader<Tile, Arrays>::find_origins(block);
    Accumulators<Tile, Arithmetic> accumulators;
    if (block.stages() > 0) {
        Stage stage = block.first_stage();
        Loader<Tile, Arrays> loader{block, source, weight, stage};
        __syncthreads();
        loader.start(buffers);
        if constexpr (Arithmetic::ANCHORED) accumulators.read_anchors(block, extra);
        main_loop<true>(
            block.stages(), [&](int, int buffer) { loader.start(buffers + buffer * Tile::STAGE_SIZE); },
            [&](int, int buffer) {
                accumulators.add_stage(buffers + buffer * Tile::STAGE_SIZE, block.channels(stage),
                                       block.taps(stage));
                block.advance(stage);
            });
    }

    if constexpr (TAKES_SUMS<Epilogue>) {
        accumulators.template hand_over<Epilogue>(out, block);
    } else {
        __syncthreads();
        accumulators.finish(results, block, epilogue, extra);
        __syncthreads();
        store_results<Tile, typename Arrays::Out>(block, out, results);
    }
}
