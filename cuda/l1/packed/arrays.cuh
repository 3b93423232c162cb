// The caller's arrays, read and written a few channels at a time.
#pragma once
#include "common/indexing.cuh"

// Strides, in elements. In a weight, `image` steps over the outputs, and y and x over the taps.
struct Layout {
    Offset group, image, channel, y, x;

    INLINE Offset offset(int at_group, int at_image, int at_channel, int at_y, int at_x) const {
        return at_group * group + at_image * image + at_channel * channel + at_y * y + at_x * x;
    }
};

// VECTOR: the channels are innermost, in aligned fours.
template <class T, bool VECTOR_> struct Channels {
    using Type = T;
    static constexpr bool VECTOR = VECTOR_;
    static constexpr int V = VECTOR ? 4 : 1;

    // As loaded. Converting them would wait for the loads.
    template <int N> struct Loaded {
        Pack<T, V> packs[N / V];

        INLINE float operator[](int i) const { return convert<float>(packs[i / V][i % V]); }
    };

    // N channels, of which the first `count` exist; the rest are 0.
    template <int N> static INLINE Loaded<N> read(const T* first, const Layout& layout, int count) {
        Loaded<N> loaded;
#pragma unroll
        for (int i = 0; i < N; i += V)
            loaded.packs[i / V] = Pack<T, V>::load_if(i < count, first + (VECTOR ? i : i * layout.channel));
        return loaded;
    }

    // Four channels.
    static INLINE void write(T* first, const Layout& layout, int count, const float* values) {
#pragma unroll
        for (int i = 0; i < 4; i += V)
            Pack<T, V>::of(values + i).store_global(i < count, first + i * layout.channel);
    }
};

// A lane's results are four adjacent channels, so that they move as one vector. Tensor cores give lane j the
// columns 2j and 2j + 1 of each tile of eight, so packed weights have every 16 channels in this order.
INLINE constexpr int column_of(int channel) {
    return channel % 4 / 2 * 8 + channel % 16 / 4 * 2 + channel % 2;
}
