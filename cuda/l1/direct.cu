// The problem of l1/problem.cuh with no shared memory, for when little is shared: depthwise layers, few
// rows, tiny arrays. A thread takes one strip of one output; the planner lays strips along a slow axis and
// neighbouring threads along the fastest. Where that is the channels, a TEAM of lanes divides them.
#include "l1/problem.cuh"
#include "common/reduce.cuh"

constexpr int THREADS = 128;
enum { Y, STRIP, X_PHASE, OUTPUT, IMAGE, SPLIT };

// ONE_TAP: on both axes, so the loop over channels is the only one, and can keep several loads in flight.
// Asking for few resident blocks gives them registers; the compiler would otherwise load one after another.
template <class Term, Direction DIRECTION, class C, class S, bool ONE_TAP, int TEAM, class Source,
          class Weight, class Extra, class Out>
__global__ void __launch_bounds__(THREADS, ONE_TAP ? 4 : 0)
    adder_direct(const Problem p, Out* __restrict__ out, const Source* __restrict__ source,
                 const Weight* __restrict__ weight, const Extra* __restrict__ extra) {
    const int wanted = blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM, member = threadIdx.x % TEAM;
    const int task = least(wanted, p.strips - 1);  // spare threads must still reach the shuffles
    const int image = p.digits[IMAGE].of(task), output = p.digits[OUTPUT].of(task),
              out_y = p.digits[Y].of(task);
    const int split = ONE_TAP ? p.digits[SPLIT].of(task) : 0;
    const int y_place = DIRECTION == PHASED ? p.y.strides.quotient(out_y) : out_y;
    const int x_place = p.digits[STRIP].of(task) * S::PLACES;
    const Walk y = walk<DIRECTION>(p.y, out_y - y_place * p.y.stride);
    const Walk x = walk<DIRECTION>(p.x, p.digits[X_PHASE].of(task));
    const int places = wanted == task ? greatest(x.count - x_place, 0) : 0;

    const auto own = [&](const Strides& strides) {
        return p.group_offset(strides, task) + output * strides.output +
               strides.of_pixel(image, out_y, x.first + x_place * x.step);
    };
    C sums[S::PLACES] = {}, anchors[S::PLACES] = {}, bias = 0;
    if constexpr (Term::ANCHOR) read_strip(anchors, extra + own(p.extra), x.step * p.extra.x, 0, 1, places);
    else if (extra && split == 0) bias = convert<C>(extra[own(p.extra)]);

    source += p.group_offset(p.source, task) + image * p.source.image;
    weight += p.group_offset(p.weight, task) + output * p.weight.output;
    const auto add_chunk = [&](int channel, int y_tap, int x_tap, bool exists) {
        const int at_y = y.origin + y_place * y.advance + y_tap * y.spacing;
        const int at_x = x.origin + x_place * x.advance + x_tap * x.spacing;
        const Offset tap = p.weight.of_pixel(0, y.tap + y_tap * y.tap_step, x.tap + x_tap * x.tap_step);
        C slots[S::SLOTS], weights[S::TAPS];
        read_strip(slots, source + (channel * p.source.channel + p.source.of_pixel(0, at_y, at_x)),
                   p.sample * p.source.x, at_x, p.sample, exists && unsigned(at_y) < y.extent ? x.extent : 0);
        read_strip(weights, weight + (channel * p.weight.channel + tap), x.tap_step * p.weight.x, 0, 1,
                   !exists     ? 0
                   : S::RAGGED ? x.taps - x_tap
                               : S::TAPS);
#pragma unroll
        for (int u = 0; u < S::TAPS; ++u)
            if (!S::RAGGED || x_tap + u < x.taps) add_tap<Term, S>(sums, slots, u, weights[u], anchors);
    };

    if constexpr (ONE_TAP) {
        constexpr int UNROLL = least(8, 32 / S::PLACES);
        const int share = p.digits[SPLIT].share(p.channels), begin = split * share;
        const int end = y.taps && x.taps ? begin + least(share, p.channels - begin) : 0;
        int channel = begin + member;
#pragma unroll 1
        for (; channel + (UNROLL - 1) * TEAM < end; channel += UNROLL * TEAM)
#pragma unroll
            for (int i = 0; i < UNROLL; ++i) add_chunk(channel + i * TEAM, 0, 0, true);
        // The rest load together too. Zeros add nothing.
        if (channel < end) {
#pragma unroll
            for (int i = 0; i < UNROLL - 1; ++i)
                add_chunk(channel + i * TEAM, 0, 0, channel + i * TEAM < end);
        }
    } else {
        for (int channel = member; channel < p.channels; channel += TEAM)
            for (int x_tap = 0; x_tap < x.taps; x_tap += S::TAPS)
#pragma unroll 1
                for (int y_tap = 0; y_tap < y.taps; ++y_tap) add_chunk(channel, y_tap, x_tap, true);
    }

    out += own(p.out) + split * p.split_stride;
#pragma unroll
    for (int m = 0; m < S::PLACES; ++m) {
        const C result = bias + Term::SIGN * warp_sum(sums[m], 1, TEAM);
        write_if(member == 0 && m < places, out + m * x.step * p.out.x, result);
    }
}
