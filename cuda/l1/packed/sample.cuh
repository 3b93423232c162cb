// What packing knows of a call, and a fixed pseudo-random sample of its terms.
//
// A sample costs no pass over the arrays, and every block draws the same one, so blocks need not agree on
// anything.
#pragma once
#include "l1/packed/arrays.cuh"
#include "l1/packed/grid.cuh"
#include "l1/window.cuh"

constexpr int SAMPLE_SIZE = 512;  // one draw for each of a block's first threads

// Along one axis, pixel i of the packed source is pixel first + i * step of the array, or 0 outside it.
struct PackedAxis {
    int first, step, extent;
    Divisor<> count;
};

struct alignas(8) Packing {
    GridRange range;
    Layout source, weight, input;  // the input is x, which is also the source of a forward pass
    Offset bias_stride;
    Window y, x;
    PackedAxis rows, columns;
    int groups, images, channels, outputs;
    // The source's chunks are numbered by these, from the fastest, and then by group.
    Divisor<> run, chunks, runs;
    int items;
    // A warp packs one segment of the sums of eight outputs. Such tasks are numbered by these, and then by
    // group.
    Divisor<> segments, eights;
    int segment_chunks;
    Divisor<> x_taps, y_taps;
};

INLINE uint32 scrambled(uint32 bits) {
    bits = (bits ^ bits >> 16) * 0x45d9f3b, bits = (bits ^ bits >> 16) * 0x45d9f3b;
    return bits ^ bits >> 16;
}

// One term, with x from a second patch and the weight from a second filter. g is drawn only for a gradient.
struct Draw {
    float x, other_x, w, other_w, g;
};

template <bool GRADIENT, class Source, class Weight, class X>
INLINE Draw draw_term(const Packing& p, const Source* source, const Weight* weight, const X* x) {
    uint32 seed = threadIdx.x * 16;
    const auto below = [&](int count) { return int(__umulhi(scrambled(++seed), count)); };
    const int group = below(p.groups), channel = below(GRADIENT ? p.outputs : p.channels);
    const int y_tap = below(p.y.taps), x_tap = below(p.x.taps);
    Draw draw{};
#pragma unroll
    for (int other = 0; other < 2; ++other) {
        const int image = below(p.images), out_y = below(p.y.outputs), out_x = below(p.x.outputs);
        const int filter = below(GRADIENT ? p.channels : p.outputs);
        const int at_y = out_y * p.y.stride - p.y.padding + y_tap * p.y.dilation;
        const int at_x = out_x * p.x.stride - p.x.padding + x_tap * p.x.dilation;
        (other ? draw.other_x : draw.x) =
            read_if<float>(unsigned(at_y) < p.y.pixels && unsigned(at_x) < p.x.pixels,
                           x + p.input.offset(group, image, channel, at_y, at_x));
        (other ? draw.other_w : draw.w) = convert<float>(weight[p.weight.offset(
            group, GRADIENT ? channel : filter, GRADIENT ? filter : channel, y_tap, x_tap)]);
        if (GRADIENT && other)
            draw.g = convert<float>(source[p.source.offset(group, image, filter, out_y, out_x)]);
    }
    return draw;
}

// The whole block calls its functions, with a function of a Draw.
struct Sample {
    Draw draw;

    static INLINE bool draws() { return threadIdx.x < SAMPLE_SIZE; }
    template <class Op, class Function> INLINE float reduce(Function function) const {
        return across_block<Op>(draws() ? float(function(draw)) : 0);
    }
    template <class Function> INLINE float mean(Function function) const {
        return reduce<Plus>(function) / SAMPLE_SIZE;
    }
    // Or 0, if that is larger.
    template <class Function> INLINE float largest(Function function) const {
        return reduce<Maximum>(function);
    }
};
