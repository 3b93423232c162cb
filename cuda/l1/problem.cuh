// The problem that adder convolutions, L1 distances and their gradients share:
//
//     out[group, image, output, y, x] = epilogue(sum over channels and taps of term(source, weight, anchor))
//
// where the source is read through a window on each of y and x. A fourth array, `extra`, holds the anchors or
// a bias. docs/adder-kernels.md defines the words and draws a tile.
#pragma once
#include "l1/window.cuh"

constexpr int GROUP_AXES = 3;

// In elements; 0 along an axis that an array does not have. For the weight, y and x step over taps.
struct Strides {
    Offset group[GROUP_AXES], image, output, channel, y, x;

    INLINE Offset of_pixel(int at_image, int at_y, int at_x) const {
        return at_image * image + at_y * y + at_x * x;
    }
};

// One axis of a grid that is launched flat: index / stride % extent, for a block's or a thread's index.
struct Coordinate {
    Divisor<> stride, extent;

    INLINE int of(int index) const {
        index = stride.quotient(index);
        return extent.take(index);
    }

    // The largest share, when `total` is divided along this axis.
    INLINE int share(int total) const { return extent.quotient(total + extent.value - 1); }
};

// Where a strip starts, counted in the results of its phase.
struct StripPosition {
    int image, y, x;
};

// Each kernel has a Grid of its own, with its coordinates in alphabetical order.
template <class Grid> struct alignas(8) Problem {
    Strides source, weight, extra, out;
    int64 split_stride;  // between the partial results of split-K
    Window y, x;
    int images, outputs, channels;
    int source_step;  // between the pixels that a strip loads
    int strips;       // in one phase of one group
    Divisor<> row_strips, image_rows;
    Coordinate groups[GROUP_AXES];
    Grid grid;

    INLINE Offset group_offset(const Strides& strides, int index) const {
        Offset offset = 0;
#pragma unroll
        for (int axis = 0; axis < GROUP_AXES; ++axis) offset += groups[axis].of(index) * strides.group[axis];
        return offset;
    }

    INLINE StripPosition strip_position(int strip, int length) const {
        const int at_x = row_strips.take(strip) * length, at_y = image_rows.take(strip);
        return {strip, at_y, at_x};
    }
};

// How an array is stored, as far as a kernel is compiled for it. A tile's rows are channels or outputs. Where
// they lie closer together in memory than its strips do, neighbouring threads take neighbouring rows.
enum Order { STRIPS_INNERMOST, ROWS_INNERMOST, ROWS_IN_PACKS };
template <class T, Order ORDER_ = STRIPS_INNERMOST> struct Stored {
    using Type = T;
    static constexpr Order ORDER = ORDER_;
};

template <class Source_, class Weight_, class Extra_, class Out_> struct Arrays {
    using Source = Source_;
    using Weight = Weight_;
    using Extra = Extra_;
    using Out = Out_;
};
