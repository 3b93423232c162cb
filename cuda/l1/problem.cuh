// The problem that adder convolutions, L1 distances and their gradients share:
//
//     out[group, image, output, y, x] = sum over channels and taps of term(source, weight, extra)
//
// where the source is read through a window on each of y and x. Threads work on strips: runs of outputs
// along x, whose taps overlap, so that one load serves several terms.
#pragma once
#include "common/indexing.cuh"

constexpr int GROUP_AXES = 3;

// In elements; 0 along an axis that an array does not have. For the weight, y and x step over taps.
struct Strides {
    Offset group[GROUP_AXES], image, output, channel, y, x;

    INLINE Offset of_pixel(int at_image, int at_y, int at_x) const {
        return at_image * image + at_y * y + at_x * x;
    }
};

// Tap t of the convolution's output o reads its pixel o * stride - padding + t * dilation.
struct Window {
    int pixels, outputs, taps, stride, dilation, padding;
    // The dilation and the stride, each over their greatest common divisor; and the stride.
    int output_period;
    Divisor<> tap_period, strides;
};

// One coordinate of a block's or a thread's number.
struct Digit {
    Divisor<> below, extent;

    INLINE int of(int number) const {
        number = below.quotient(number);
        return extent.take(number);
    }

    // The most that one value of the digit gets of `total`.
    INLINE int share(int total) const { return extent.quotient(total + extent.value - 1); }
};

struct alignas(8) Problem {
    Strides source, weight, extra, out;
    int64 split_stride;  // between partial results, when blocks share a sum
    Window y, x;
    int images, outputs, channels;
    int sample;  // between the source pixels that a strip loads
    int strips;
    Digit groups[GROUP_AXES];
    Digit digits[6];  // each kernel names its own
    Divisor<> row_strips, image_rows;

    INLINE Offset group_offset(const Strides& strides, int number) const {
        Offset offset = 0;
#pragma unroll
        for (int axis = 0; axis < GROUP_AXES; ++axis) offset += groups[axis].of(number) * strides.group[axis];
        return offset;
    }
};

// FORWARD writes the convolution's outputs. The others write its pixels, from a source of outputs. With a
// stride, only some taps reach a pixel; pixels that are equal modulo the stride, a phase, have the same ones.
enum Direction { FORWARD, BACKWARD, PHASED };

// One phase of one axis. Place m < count is out[first + m * step]. Its tap u < taps reads
// source[origin + m * advance + u * spacing], if that is below `extent`, and weight[tap + u * tap_step].
struct Walk {
    int first, step, count;
    int origin, advance, spacing, extent;
    int tap, tap_step, taps;
};

template <Direction DIRECTION> INLINE Walk walk(const Window& w, int phase) {
    if constexpr (DIRECTION == FORWARD)
        return {0, 1, w.outputs, -w.padding, w.stride, w.dilation, w.pixels, 0, 1, w.taps};

    // Taps go from last to first, so that the source is read upwards.
    int tap = w.taps - 1;
    const auto origin = [&] { return phase + w.padding - tap * w.dilation; };  // times the stride
    if constexpr (DIRECTION == BACKWARD)
        return {0, 1, w.pixels, origin(), 1, w.dilation, w.outputs, tap, -1, w.taps};
    const int period = w.tap_period.value, stop = greatest(tap - period, -1);
    int whole = 0;
    for (; tap > stop; --tap)
        if (whole = greatest(origin(), -origin()); w.strides.take(whole) == 0) break;
    return {phase,
            w.stride,
            w.strides.quotient(w.pixels - phase + w.stride - 1),
            origin() < 0 ? -whole : whole,
            1,
            w.output_period,
            w.outputs,
            tap,
            -period,
            tap > stop ? w.tap_period.quotient(tap) + 1 : 0};
}

// PLACES outputs and TAPS taps at a time. Place m and tap u meet slot SHIFT + m * ADVANCE + u * SPACING of
// the loaded source, which comes in packs of V. RAGGED: a window's last chunk may have fewer taps.
//
// With a PERIOD of 2, the places are both phases of a stride of 2, so that they are whole packs in memory.
// That number is then twice the slot, and where it is odd the tap does not reach the place.
template <int PLACES_, int TAPS_, int ADVANCE, int SPACING, int V_, int SHIFT_, bool RAGGED_, int PERIOD_>
struct Strip {
    static constexpr int PLACES = PLACES_, TAPS = TAPS_, V = V_, SHIFT = SHIFT_, PERIOD = PERIOD_;
    static constexpr bool RAGGED = RAGGED_;
    static constexpr int SLOTS =
        round_up((SHIFT + (PLACES - 1) * ADVANCE + (TAPS - 1) * SPACING) / PERIOD + 1, V);

    static INLINE constexpr int position(int place, int tap) {
        return SHIFT + place * ADVANCE + tap * SPACING;
    }
    static INLINE constexpr bool reaches(int place, int tap) { return position(place, tap) % PERIOD == 0; }
    static INLINE constexpr int slot(int place, int tap) { return position(place, tap) / PERIOD; }
};

// A term adds to a sum, and the result is SIGN times the sum. The extra array is an ANCHOR, with a value for
// each element of the result, or else a bias, which may be absent.
// Terms are added and the sum negated: subtracting an absolute value takes one instruction more.
template <int SIGN_> struct Distance {
    static constexpr int SIGN = SIGN_, INSTRUCTIONS = 2;
    static constexpr bool ANCHOR = false;
    template <class C> static INLINE C add(C sum, C source, C weight, C) {
        return sum + fabs(source - weight);
    }
};

struct ClippedPull {
    static constexpr int SIGN = 1, INSTRUCTIONS = 3;
    static constexpr bool ANCHOR = true;
    template <class C> static INLINE C add(C sum, C g, C weight, C x) {
        return sum + g * clip_to_unit(weight - x);
    }
};

struct SignedPush {
    static constexpr int SIGN = 1, INSTRUCTIONS = 4;
    static constexpr bool ANCHOR = true;
    // Magnified, any normal difference clips to its sign, while 0 and NaN stay.
    template <class C> static INLINE C add(C sum, C g, C other, C own) {
        return sum + g * clip_to_unit((own - other) * C(sizeof(C) == 4 ? 0x1p126 : 0x1p1022));
    }
};

// The inner loop: one tap of one weight against a strip.
template <class Term, class S, class C, int SLOTS>
INLINE void add_tap(C (&sums)[S::PLACES], const C (&source)[SLOTS], int tap, C weight,
                    const C (&anchors)[S::PLACES]) {
#pragma unroll
    for (int m = 0; m < S::PLACES; ++m)
        if (S::reaches(m, tap)) sums[m] = Term::add(sums[m], source[S::slot(m, tap)], weight, anchors[m]);
}

// N values from global memory, `stride` apart, in aligned packs of V. Value i exists if
// 0 <= start + i * step < extent, or else is 0.
template <int V = 1, class C, int N, class T>
INLINE void read_strip(C (&values)[N], const T* address, Offset stride, int start, int step,
                       unsigned extent) {
#pragma unroll
    for (int i = 0; i < N; i += V) {
        const auto pack =
            Pack<T, V>::load_if(unsigned(start + i * step) < extent, address + (V > 1 ? i : i * stride));
#pragma unroll
        for (int v = 0; v < V; ++v) values[i + v] = convert<C>(pack[v]);
    }
}
