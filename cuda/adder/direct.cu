// The problem of adder/problem.cuh with no shared memory, for when little is shared: depthwise layers, and
// many tiny matrices. A thread takes one strip of one output. The planner lays strips along a slow axis and
// neighbouring threads along the fastest, so that every access is coalesced.
#include "adder/problem.cuh"

constexpr int THREADS = 128;
enum { Y, STRIP, X_PHASE, OUTPUT, IMAGE };

template <class Term, Direction DIRECTION, class C, class S, class Source, class Weight, class Extra, class Out>
__global__ void __launch_bounds__(THREADS)
adder_direct(const Problem p, Out* __restrict__ out, const Source* __restrict__ source, const Weight* __restrict__ weight,
             const Extra* __restrict__ extra) {
    const int thread = blockIdx.x * THREADS + threadIdx.x;
    if (thread >= p.strips) return;
    const int image = p.digits[IMAGE].of(thread), output = p.digits[OUTPUT].of(thread), out_y = p.digits[Y].of(thread);
    const int y_place = DIRECTION == PHASED ? p.y.strides.quotient(out_y) : out_y, x_place = p.digits[STRIP].of(thread) * S::PLACES;
    const Walk y = walk<DIRECTION>(p.y, out_y - y_place * p.y.stride), x = walk<DIRECTION>(p.x, p.digits[X_PHASE].of(thread));
    const int places = x.count - x_place;

    const auto own = [&](const Strides& strides) {
        return p.group_offset(strides, thread) + output * strides.output + strides.of_pixel(image, out_y, x.first + x_place * x.step);
    };
    C sums[S::PLACES] = {}, anchors[S::PLACES] = {}, bias = 0;
    if constexpr (Term::ANCHOR) {
        read_strip(anchors, extra + own(p.extra), x.step * p.extra.x, 0, 1, greatest(places, 0));
    } else if (extra) {
        bias = convert<C>(extra[own(p.extra)]);
    }

    source += p.group_offset(p.source, thread) + image * p.source.image;
    weight += p.group_offset(p.weight, thread) + output * p.weight.output;
    for (int channel = 0; channel < p.channels; ++channel, source += p.source.channel, weight += p.weight.channel)
        for (int x_tap = 0; x_tap < x.taps; x_tap += S::TAPS) {
            const int at_x = x.origin + x_place * x.advance + x_tap * x.spacing;
#pragma unroll 1
            for (int y_tap = 0; y_tap < y.taps; ++y_tap) {
                const int at_y = y.origin + y_place * y.advance + y_tap * y.spacing;
                C slots[S::SLOTS], weights[S::TAPS];
                read_strip(slots, source + p.source.of_pixel(0, at_y, at_x), p.sample * p.source.x, at_x, p.sample,
                           unsigned(at_y) < y.extent ? x.extent : 0);
                read_strip(weights, weight + p.weight.of_pixel(0, y.tap + y_tap * y.tap_step, x.tap + x_tap * x.tap_step),
                           x.tap_step * p.weight.x, 0, 1, S::RAGGED ? x.taps - x_tap : S::TAPS);
#pragma unroll
                for (int tap = 0; tap < S::TAPS; ++tap)
                    if (!S::RAGGED || x_tap + tap < x.taps) add_tap<Term, S>(sums, slots, tap, weights[tap], anchors);
            }
        }

    out += own(p.out);
#pragma unroll
    for (int m = 0; m < S::PLACES; ++m) write_if(m < places, out + m * x.step * p.out.x, bias + Term::SIGN * sums[m]);
}
