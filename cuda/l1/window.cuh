// How a filter moves along one axis of an image, and which of its taps reach each result.
#pragma once
#include "common/indexing.cuh"

// Tap t of the convolution's output o reads its pixel o * stride - padding + t * dilation.
struct Window {
    int pixels, outputs, taps, stride, dilation, padding;
    // Taps that reach the same pixel lie `tap_period` apart, and their outputs `output_period` apart.
    int output_period;
    Divisor<> tap_period, by_stride;
};

// FORWARD writes the convolution's outputs. The others write its pixels, from a source of outputs, as a
// transposed convolution does: BACKWARD at a stride of 1, and PHASED at any. With a stride, only some taps
// reach a pixel. Pixels that are equal modulo the stride have the same ones, and form a phase.
enum Direction { FORWARD, BACKWARD, PHASED };

// The results of one phase, as a plain convolution. Result m < count is out[first + m * step]. Its tap
// u < taps reads source[origin + m * advance + u * spacing], or 0 outside [0, extent), and
// weight[tap + u * tap_step].
struct Phase {
    int first, step, count;
    int origin, advance, spacing, extent;
    int tap, tap_step, taps;
};

// `index` is below the stride if PHASED, and otherwise 0.
template <Direction DIRECTION> INLINE Phase phase_of(const Window& w, int index) {
    if constexpr (DIRECTION == FORWARD)
        return {0, 1, w.outputs, -w.padding, w.stride, w.dilation, w.pixels, 0, 1, w.taps};

    // Taps go from last to first, so that the source is read upwards.
    int tap = w.taps - 1;
    const auto origin = [&] { return index + w.padding - tap * w.dilation; };  // times the stride
    if constexpr (DIRECTION == BACKWARD)
        return {0, 1, w.pixels, origin(), 1, w.dilation, w.outputs, tap, -1, w.taps};

    // Find the last tap whose origin the stride divides. If no tap in one period has one, none does.
    const int period = w.tap_period.value, stop = greatest(tap - period, -1);
    int quotient = 0;
    for (; tap > stop; --tap)
        if (quotient = greatest(origin(), -origin()); w.by_stride.take(quotient) == 0) break;
    return {index,
            w.stride,
            w.by_stride.quotient(w.pixels - index + w.stride - 1),
            origin() < 0 ? -quotient : quotient,
            1,
            w.output_period,
            w.outputs,
            tap,
            -period,
            tap > stop ? w.tap_period.quotient(tap) + 1 : 0};
}

// A backward phase without the taps at which its results from `first` to `last` all read outside the source.
// Where a filter is nearly as large as the image, that is most of them.
INLINE Phase trimmed(Phase phase, int first, int last) {
    const auto taps_within = [&](int distance) {
        return least(ceil_div(greatest(distance, 0), phase.spacing), phase.taps);
    };
    const int skipped = taps_within(-(phase.origin + last));
    phase.taps = taps_within(phase.extent - (phase.origin + first)) - skipped;
    phase.origin += skipped * phase.spacing, phase.tap += skipped * phase.tap_step;
    return phase;
}
