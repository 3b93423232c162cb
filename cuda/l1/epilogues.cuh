// What becomes of finished sums before they are stored. An epilogue is constructed from the pointers that
// follow `extra` in a kernel's arguments, and is asked about one strip at a time: `for_strip` loads what the
// strip needs, and returns the function that turns its sum m into a result. A kernel may ask before it sums,
// which hides the loads.
#pragma once
#include "common/packs.cuh"

// Where a strip of sums belongs. What an epilogue does not read is never computed.
struct Destination {
    bool exists;          // false for the outputs that only fill up a tile
    int split;            // which partial result of split-K this is
    Offset in_extra;      // of the output's value, in an array that is laid out like a bias
    Offset in_out, step;  // sum m < count goes to out[in_out + m * step]
    int count;
};

struct Unchanged {
    INLINE bool wanted() const { return true; }
    template <class C, class Extra> INLINE auto for_strip(const Extra*, const Destination&) const {
        return [](C sum, int) { return sum; };
    }
};

// bias + SIGN * sum. The bias may be null.
template <int SIGN> struct Biased : Unchanged {
    template <class C, class Extra> INLINE auto for_strip(const Extra* biases, const Destination& to) const {
        const C bias = read_if<C>(biases && to.split == 0 && to.exists, biases + to.in_extra);
        return [=](C sum, int) { return bias + SIGN * sum; };
    }
};

// scale * (bias - sum) + shift + residual, then a ReLU if RELU. The scale and the shift are laid out like the
// bias, and the residual, which may be absent, like the result. Split-K adds the last two once, and rectifies
// afterwards.
template <bool RELU, class Scale, class Shift, class Residual = Shift> struct Affine : Biased<-1> {
    const Scale* scales;
    const Shift* shifts;
    const Residual* residual;

    INLINE Affine(const Scale* scales, const Shift* shifts, const Residual* residual = nullptr)
        : scales(scales), shifts(shifts), residual(residual) {}

    template <class C, class Extra> INLINE auto for_strip(const Extra* biases, const Destination& to) const {
        const auto biased = Biased<-1>::for_strip<C>(biases, to);
        const bool first = to.exists && to.split == 0;
        const C scale = read_if<C>(to.exists, scales + to.in_extra),
                shift = read_if<C>(first, shifts + to.in_extra);
        return [=, residual = residual](C sum, int m) {
            const C added =
                read_if<C>(residual && first && m < to.count, residual + (to.in_out + m * to.step));
            return rectified<RELU>(scale * biased(sum, m) + shift + added);
        };
    }
};

// Makes the kernel return at once if *gate is 0, so that an earlier kernel can decide whether this one runs.
template <class Epilogue> struct Gated : Epilogue {
    const int32* gate;

    template <class... More>
    INLINE Gated(const int32* gate, const More*... more) : Epilogue(more...), gate(gate) {}
    INLINE bool wanted() const { return *gate != 0; }
};
