// The problem of l1/problem.cuh with no shared memory, for when little is shared: depthwise layers, few
// rows, tiny arrays. A task is one strip of one output. The planner lays strips along a slow axis, and
// neighbouring tasks along the fastest, so that their loads coalesce.
#include "common/reduce.cuh"
#include "l1/arithmetic.cuh"
#include "l1/epilogues.cuh"
#include "l1/problem.cuh"
#include "l1/runs.cuh"
#include "l1/strip.cuh"

constexpr int THREADS = 128;

template <class Strip_, Direction DIRECTION_, bool ONE_TAP_, int TASK_THREADS_, int UNROLL_, bool TRIMMED_>
struct DirectPolicy {
    using Strip = Strip_;
    static constexpr Direction DIRECTION = DIRECTION_;
    static constexpr bool ONE_TAP = ONE_TAP_;           // on both axes, so the only loop is over channels
    static constexpr int TASK_THREADS = TASK_THREADS_;  // divide a task's channels, where those are innermost
    static constexpr int UNROLL = UNROLL_;     // with one tap, the channels whose loads are in flight
    static constexpr bool TRIMMED = TRIMMED_;  // a task skips the taps that do not reach it
    static constexpr bool SPLITS = ONE_TAP || TRIMMED;  // whether split-K may divide the channels
};

// Of tasks, whose number is in `strips`.
struct Grid {
    Coordinate image, output, split, strip, x_phase, y;
};

template <class Policy, class Arithmetic, class Arrays> struct Task {
    using S = typename Policy::Strip;
    using Operand = typename Arithmetic::Operand;
    static constexpr int STEP = Policy::TASK_THREADS;
    const Problem<Grid>& p;
    const typename Arrays::Source::Type* source;
    const typename Arrays::Weight::Type* weight;

    const int unclamped = blockIdx.x * (THREADS / STEP) + threadIdx.x / STEP, member = threadIdx.x % STEP;
    const int index = least(unclamped, p.strips - 1);  // spare threads must still reach the shuffles
    const int image = p.grid.image.of(index), output = p.grid.output.of(index), out_y = p.grid.y.of(index);
    const int split = Policy::SPLITS ? p.grid.split.of(index) : 0;
    // Where the strip starts, counted in the results of its phase, and how many of them it has.
    const int row = Policy::DIRECTION == PHASED ? p.y.by_stride.quotient(out_y) : out_y;
    const int column = p.grid.strip.of(index) * S::LENGTH;
    const Phase y = reaching(phase_of<Policy::DIRECTION>(p.y, out_y - row * p.y.stride), row, 1);
    Phase x = reaching(phase_of<Policy::DIRECTION>(p.x, p.grid.x_phase.of(index)), column, S::LENGTH);
    const int count = unclamped == index ? greatest(x.count - column, 0) : 0;

    typename Arithmetic::Accumulator sums[S::LENGTH] = {};
    Operand anchors[S::LENGTH] = {};

    static INLINE Phase reaching(const Phase& all, int first, int length) {
        return Policy::TRIMMED ? trimmed(all, first, first + length - 1) : all;
    }

    // Of the strip, in an array of the result's shape.
    INLINE Offset offset(const Strides& strides) const {
        return p.group_offset(strides, index) + output * strides.output +
               strides.of_pixel(image, out_y, x.first + column * x.step);
    }

    INLINE void add_chunk(int channel, int y_tap, int x_tap, bool exists) {
        const int at_y = y.origin + row * y.advance + y_tap * y.spacing;
        const int at_x = x.origin + column * x.advance + x_tap * x.spacing;
        const Offset tap = p.weight.of_pixel(0, y.tap + y_tap * y.tap_step, x.tap + x_tap * x.tap_step);
        const int taps = S::RAGGED ? x.taps - x_tap : S::TAPS;
        Operand fragment[S::INPUTS], weights[S::TAPS];
        read_strip(fragment, source + (channel * p.source.channel + p.source.of_pixel(0, at_y, at_x)),
                   p.source_step * p.source.x, at_x, p.source_step,
                   exists && unsigned(at_y) < y.extent ? x.extent : 0);
        read_strip(weights, weight + (channel * p.weight.channel + tap), x.tap_step * p.weight.x, 0, 1,
                   exists ? taps : 0);
#pragma unroll
        for (int u = 0; u < S::TAPS; ++u)
            if (!S::RAGGED || x_tap + u < x.taps)
                S::template add_tap<Arithmetic>(sums, fragment, u, weights[u], anchors);
    }

    INLINE void add_windows() {
        const int share = Policy::SPLITS ? p.grid.split.share(p.channels) : p.channels, begin = split * share;
        for (int channel = begin + member; channel < begin + least(share, p.channels - begin);
             channel += STEP)
            for (int x_tap = 0; x_tap < x.taps; x_tap += S::TAPS)
#pragma unroll 1
                for (int y_tap = 0; y_tap < y.taps; ++y_tap) add_chunk(channel, y_tap, x_tap, true);
    }

    INLINE void add_channels() {
        constexpr int UNROLL = Policy::UNROLL;
        const int share = p.grid.split.share(p.channels), begin = split * share;
        const int end = y.taps && x.taps ? begin + least(share, p.channels - begin) : 0;
        int channel = begin + member;
#pragma unroll 1
        for (; channel + (UNROLL - 1) * STEP < end; channel += UNROLL * STEP)
#pragma unroll
            for (int i = 0; i < UNROLL; ++i) add_chunk(channel + i * STEP, 0, 0, true);
        // The rest load together too. Zeros add nothing.
        if (channel < end) {
#pragma unroll
            for (int i = 0; i < UNROLL - 1; ++i)
                add_chunk(channel + i * STEP, 0, 0, channel + i * STEP < end);
        }
    }
};

// With one tap, asking for few resident blocks frees registers; the compiler would otherwise save them by
// loading one channel after another.
template <class Policy, class Arithmetic, class Epilogue, class Arrays, class... More>
__global__ void __launch_bounds__(THREADS, Policy::ONE_TAP ? 4 : 0)
    l1_direct(const Problem<Grid> p, typename Arrays::Out::Type* __restrict__ out,
              const typename Arrays::Source::Type* __restrict__ source,
              const typename Arrays::Weight::Type* __restrict__ weight,
              const typename Arrays::Extra::Type* __restrict__ extra, const More*... more) {
    const Epilogue epilogue(more...);
    if (!epilogue.wanted()) return;
    Task<Policy, Arithmetic, Arrays> task{p, source, weight};
    if constexpr (Arithmetic::ANCHORED)
        read_strip(task.anchors, extra + task.offset(p.extra), task.x.step * p.extra.x, 0, 1, task.count);
    const auto finish = epilogue.template for_strip<typename Arithmetic::Accumulator>(
        extra,
        {true, task.split, task.offset(p.extra), task.offset(p.out), task.x.step * p.out.x, task.count});
    task.source += p.group_offset(p.source, task.index) + task.image * p.source.image;
    task.weight += p.group_offset(p.weight, task.index) + task.output * p.weight.output;
    if constexpr (CHOOSES_ROWS<Epilogue>) task.x.origin += epilogue.first_row(task.offset(p.extra));

    if constexpr (Policy::ONE_TAP) task.add_channels();
    else task.add_windows();

    if constexpr (TAKES_SUMS<Epilogue>) {
        typename Arithmetic::Accumulator sums[1][Policy::Strip::LENGTH];
#pragma unroll
        for (int m = 0; m < Policy::Strip::LENGTH; ++m)
            sums[0][m] = warp_sum(task.sums[m], 1, Policy::TASK_THREADS);
        Epilogue::template take<WARP>(out, sums, task.offset(p.out), task.member == 0 ? task.count : 0,
                                      [&](int) { return task.offset(p.extra); });
    } else {
        out += task.offset(p.out) + task.split * p.split_stride;
#pragma unroll
        for (int m = 0; m < Policy::Strip::LENGTH; ++m) {
            const auto result = finish(warp_sum(task.sums[m], 1, Policy::TASK_THREADS), m);
            write_if(task.member == 0 && m < task.count, out + m * task.x.step * p.out.x, result);
        }
    }
}
