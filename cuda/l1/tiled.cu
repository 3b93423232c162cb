// The problem of l1/problem.cuh, tiled like a matrix product.
//
// A thread holds the sums of one strip for OUTPUTS outputs, and LANES threads share a strip. A stage is ROWS
// channels at one y tap and one chunk of x taps, copied to shared memory while the stage before is summed.
#include "l1/panel.cuh"
#include "l1/problem.cuh"

enum { OUTPUT_TILE, STRIP_TILE, SPLIT, X_PHASE, Y_PHASE, TURN };

// Where a strip's first tap reads the source.
struct alignas(16) Origin {
    Offset offset;
    int y, x;
};

// Phases differ in work. Starting from that of the first tap, which has the most, evens out the last wave.
INLINE int phase_of(int block, const Digit& digit, const Window& window) {
    int padding = window.padding;
    int turned = digit.of(block) + digit.extent.value - digit.extent.take(padding);
    return digit.extent.take(turned);
}

// The largest power of two, up to `most`, that unrolls a loop to no more than `limit` instructions.
__host__ __device__ constexpr int unrolling(int instructions, int limit, int most) {
    return most > 1 && most * instructions > limit ? unrolling(instructions, limit, most / 2) : most;
}

// OUT_V: the result and the anchors move in packs of this many places.
// WHOLE: no stage or tile of outputs is partial.
// RESIDENT: the blocks that share a multiprocessor's registers.
template <class Term, Direction DIRECTION, class C, class S, int OUTPUTS, int LANES, int ROWS, int OUT_V,
          bool WHOLE, int RESIDENT, class Source, class Weight, class Extra, class Out>
__global__ void __launch_bounds__(THREADS, RESIDENT)
    adder_tiled(const Problem p, typename Out::Type* __restrict__ out,
                const typename Source::Type* __restrict__ source,
                const typename Weight::Type* __restrict__ weight, const Extra* __restrict__ extra) {
    constexpr int STRIPS = THREADS / LANES, TILE_OUTPUTS = round_up(OUTPUTS, 4) * LANES;
    using Sources = Panel<ROWS, STRIPS, S::SLOTS, S::V>;
    using Weights = Panel<ROWS, TILE_OUTPUTS, S::TAPS, 1, 1, TILE_OUTPUTS>;
    using Results = Panel<TILE_OUTPUTS, STRIPS, S::PLACES, OUT_V>;
    constexpr int STAGE = Sources::SIZE + Weights::SIZE;
    constexpr Direction ALONG_X = S::PERIOD > 1 ? BACKWARD : DIRECTION;
    // Only every other place has terms. Moved in packs, their anchors and sums would share one register bank.
    constexpr bool SPARSE = S::PERIOD > 1 && S::TAPS == 1;
    Origin* origins = shared_memory<Origin>();
    C* panels = reinterpret_cast<C*>(origins + STRIPS);

    const int block = blockIdx.x, split = p.digits[SPLIT].of(block);
    const int first_strip = p.digits[STRIP_TILE].of(block) * STRIPS;
    const int first_output = p.digits[OUTPUT_TILE].of(block) * TILE_OUTPUTS;
    const int outputs = p.outputs - first_output;
    const Walk y = walk<DIRECTION>(p.y, phase_of(block, p.digits[Y_PHASE], p.y));
    const Walk x = walk<ALONG_X>(p.x, phase_of(block, p.digits[X_PHASE], p.x));

    // A multiprocessor's first blocks start in turn. One then sums while the next waits for memory, where all
    // would otherwise wait together.
    constexpr int TURN_CYCLES = 1400;
    if (const int turn = p.digits[TURN].of(block); turn > 0 && turn < RESIDENT) pause(turn * TURN_CYCLES);

    source += p.group_offset(p.source, block);
    weight += p.group_offset(p.weight, block) + first_output * p.weight.output;
    out += p.group_offset(p.out, block) + first_output * p.out.output + split * p.split_stride;
    if (extra) extra += p.group_offset(p.extra, block) + first_output * p.extra.output;

    struct Place {
        int image, y, x;
        bool exists;
    };
    const auto place = [&](int strip) {
        strip += first_strip;
        int image = least(strip, p.strips - 1);
        const int at_x = p.row_strips.take(image) * S::PLACES, at_y = p.image_rows.take(image);
        return Place{image, at_y, at_x, strip < p.strips};
    };
    const Steps result_steps{p.out.output, x.step * p.out.x, 1, outputs, WHOLE};
    const auto result_lines = [&](const Strides& strides, const Walk& y, const Walk& x) {
        return [&](int strip) {
            const Place at = place(strip);
            const Offset offset =
                strides.of_pixel(at.image, y.first + at.y * y.step, x.first + at.x * x.step);
            return Line{offset, at.x, at.exists && at.y < y.count ? x.count : 0};
        };
    };

    if (threadIdx.x < STRIPS) {
        const Place at = place(threadIdx.x);
        const int at_y = y.origin + at.y * y.advance;
        const int at_x = (x.origin + at.x * x.advance - S::SHIFT) / S::PERIOD;
        origins[threadIdx.x] = {p.source.of_pixel(at.image, at_y, at_x), at_y, at_x};
    }

    // A thread's outputs come in fours, so that the lanes of a strip read adjacent packs of weights.
    const int lane = threadIdx.x % LANES, strip = threadIdx.x / LANES;
    const auto output = [&](int n) { return n / 4 * 4 * LANES + 4 * lane + n % 4; };
    const auto own_results = [&](int n) {
        return panels + output(n) * Results::ROW_PITCH + strip * Results::STRIP_PITCH;
    };

    const int chunks = ceil_div(x.taps, S::TAPS), stages = ceil_div(p.channels, ROWS) * y.taps * chunks;
    const int share = p.digits[SPLIT].share(stages), begin = split * share;
    const int count = least(share, stages - begin);

    int x_tap = 0, y_tap = 0, channel = 0, rows = 0, taps = 0;
    const auto start_copies = [&](C* stage) {
        rows = WHOLE ? ROWS : least(ROWS, p.channels - channel), taps = x.taps - x_tap;
        const int down = y_tap * y.spacing, across = x_tap * x.spacing;
        const Offset moved = channel * p.source.channel + p.source.of_pixel(0, down, across);
        const Offset corner = channel * p.weight.channel +
                              p.weight.of_pixel(0, y.tap + y_tap * y.tap_step, x.tap + x_tap * x.tap_step);
        Sources::template load<Source>(stage, source,
                                       Steps{p.source.channel, p.sample * p.source.x, p.sample, rows, WHOLE},
                                       [&](int strip) {
                                           const Origin at = origins[strip];
                                           return Line{at.offset + moved, at.x + across,
                                                       unsigned(at.y + down) < y.extent ? x.extent : 0};
                                       });
        Weights::template load<Weight>(
            stage + Sources::SIZE, weight, Steps{p.weight.channel, x.tap_step * p.weight.x, 1, rows, WHOLE},
            [&](int n) {
                const int extent = S::RAGGED ? taps : S::TAPS;
                return Line{corner + n * p.weight.output, 0, WHOLE || n < outputs ? extent : 0};
            });
        if ((x_tap += S::TAPS) >= x.taps) x_tap = 0, ++y_tap;
        if (y_tap == y.taps) y_tap = 0, channel += ROWS;
    };

    C sums[OUTPUTS][S::PLACES] = {}, anchors[OUTPUTS][S::PLACES] = {};
    if (count > 0) {
        if (begin > 0) {
            x_tap = begin % chunks * S::TAPS;
            y_tap = begin / chunks % y.taps;
            channel = begin / chunks / y.taps * ROWS;
        }
        __syncthreads();
        start_copies(panels);
        if constexpr (Term::ANCHOR) {
            const Line line = result_lines(p.extra, y, x)(strip);
#pragma unroll
            for (int n = 0; n < OUTPUTS; ++n)
                read_strip<SPARSE ? 1 : OUT_V>(anchors[n], extra + (line.offset + output(n) * p.extra.output),
                                               x.step * p.extra.x, line.start, 1,
                                               WHOLE || output(n) < outputs ? line.extent : 0);
        }
        for (int stage = 1; stage <= count; ++stage) {
            finish_copies();
            const int loaded_rows = WHOLE ? ROWS : rows, loaded_taps = taps;
            if (stage < count) start_copies(panels + stage % 2 * STAGE);

            const C* loaded = panels + (stage + 1) % 2 * STAGE;
            const C* source_row = loaded + strip * Sources::STRIP_PITCH;
            const C* weight_row = loaded + Sources::SIZE + output(0);
            // The loop must stay in the instruction cache, beside the longer copy code of narrow tiles.
            constexpr int ROW_INSTRUCTIONS = OUTPUTS * S::PLACES * S::TAPS * Term::INSTRUCTIONS / S::PERIOD;
            constexpr int MOST_ROWS = Term::ANCHOR && ROW_INSTRUCTIONS > 256 ? 1 : ROWS;
            constexpr int UNROLL = unrolling(ROW_INSTRUCTIONS, LANES < 8 ? 1200 : 1600, MOST_ROWS);
#pragma unroll UNROLL
            for (int row = 0; row < loaded_rows;
                 ++row, source_row += Sources::ROW_PITCH, weight_row += Weights::ROW_PITCH) {
                C slots[S::SLOTS];
                Sources::read(slots, source_row);
#pragma unroll
                for (int tap = 0; tap < S::TAPS; ++tap) {
                    if (S::RAGGED && tap > 0 && tap >= loaded_taps) break;
#pragma unroll
                    for (int n = 0; n < OUTPUTS; n += 4) {
                        C weights[4];
                        Weights::read(weights, weight_row + tap * TILE_OUTPUTS + n * LANES);
#pragma unroll
                        for (int i = 0; i < least(4, OUTPUTS); ++i)
                            add_tap<Term, S>(sums[n + i], slots, tap, weights[i], anchors[n + i]);
                    }
                }
            }
        }
    }

    __syncthreads();
#pragma unroll
    for (int n = 0; n < OUTPUTS; ++n) {
        const bool biased = !Term::ANCHOR && extra && split == 0 && output(n) < outputs;
        const C bias = read_if<C>(biased, extra + output(n) * p.extra.output);
#pragma unroll
        for (int m = 0; m < S::PLACES; ++m)
            sums[n][m] = Term::ANCHOR && !SPARSE ? sums[n][m] : bias + Term::SIGN * sums[n][m];
        write_packs(own_results(n), sums[n]);
    }
    __syncthreads();
    Results::template store<Out>(out, panels, result_steps, result_lines(p.out, y, x));

    // With a single tap, only the first phase has any work, and its blocks clear the others.
    if constexpr (DIRECTION == PHASED && S::TAPS == 1) {
        const bool alone = p.digits[Y_PHASE].extent.value * p.digits[X_PHASE].extent.value == 1;
        for (int y_phase = 0; alone && y_phase < least(p.y.stride, p.y.pixels); ++y_phase)
            for (int x_phase = y_phase == 0; x_phase < least(x.step, p.x.pixels); ++x_phase)
                Results::template for_each<Out::ACROSS>(
                    out, result_steps,
                    result_lines(p.out, walk<PHASED>(p.y, y_phase), walk<ALONG_X>(p.x, x_phase)),
                    [](int, auto* address, bool exists) {
                        Pack<typename Out::Type, OUT_V>{}.store_global(exists, address);
                    });
    }
}
