// Packs: up to 16 aligned bytes that move in one instruction.
#pragma once
#include "common/numbers.cuh"

template <class T> constexpr int PACK = 16 / sizeof(T);

template <int BYTES> struct Moved;
template <> struct Moved<1> {
    using Type = uint8;
};
template <> struct Moved<2> {
    using Type = uint16;
};
template <> struct Moved<4> {
    using Type = uint32;
};
template <> struct Moved<8> {
    using Type = uint2;
};
template <> struct Moved<16> {
    using Type = uint4;
};

// It holds whole registers, because unpacking right after a load would wait for that load.
template <class T, int N> struct Pack {
    static constexpr int BYTES = sizeof(T) * N;
    using Bits = typename Moved<BYTES>::Type;
    uint32 words[(BYTES + 3) / 4];

    static INLINE Pack load(const T* address) {
        const Bits bits = *reinterpret_cast<const Bits*>(address);
        if constexpr (BYTES == 16) return {{bits.x, bits.y, bits.z, bits.w}};
        else if constexpr (BYTES == 8) return {{bits.x, bits.y}};
        else return {{bits}};
    }

    // Zeros, and no read, unless `valid`.
    static INLINE Pack load_if(bool valid, const T* address) {
        Pack pack{};
        if (valid) pack = load(address);
        return pack;
    }

    INLINE Bits bits() const {
        if constexpr (BYTES == 16) return make_uint4(words[0], words[1], words[2], words[3]);
        else if constexpr (BYTES == 8) return make_uint2(words[0], words[1]);
        else return words[0];
    }

    INLINE void store(T* address) const { *reinterpret_cast<Bits*>(address) = bits(); }
    INLINE void store_global(bool valid, T* address) const {
        store_global_if(valid, reinterpret_cast<Bits*>(address), bits());
    }

    INLINE T operator[](int i) const {
        if constexpr (sizeof(T) == 8) return from_bits<T>(uint64(words[2 * i + 1]) << 32 | words[2 * i]);
        else
            return from_bits<T>(
                typename Moved<sizeof(T)>::Type(words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8));
    }

    // The N values from `values`, rounded to T, which is a float type.
    template <class C> static INLINE Pack of(const C* values) {
        Pack pack;
#pragma unroll
        for (int i = 0; i < N; i += sizeof(T) == 2 ? 2 : 1) {
            if constexpr (sizeof(T) == 8) {
                const uint64 bits = from_bits<uint64>(T(values[i]));
                pack.words[2 * i] = bits, pack.words[2 * i + 1] = bits >> 32;
            } else if constexpr (sizeof(T) == 4) {
                pack.words[i] = from_bits<uint32>(T(values[i]));
            } else {
                pack.words[i / 2] = round_pair<SAME<T, bfloat16>>(values[i], N > 1 ? values[i + 1] : 0);
            }
        }
        return pack;
    }

    // Converted through the compute type C.
    template <class To, class C> INLINE Pack<To, N> as() const {
        C values[N];
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = convert<C>((*this)[i]);
        return Pack<To, N>::of(values);
    }
};

// One value as C, or zero and no read unless `valid`.
template <class C, class T> INLINE C read_if(bool valid, const T* address) {
    return convert<C>(Pack<T, 1>::load_if(valid, address)[0]);
}

template <class T, class C> INLINE void write_if(bool valid, T* address, C value) {
    const auto pack = Pack<T, 1>::of(&value);
    if (valid) pack.store(address);
}

template <int N, class T> INLINE void copy_async(T* shared, const T* global, bool valid) {
    using Bits = typename Pack<T, N>::Bits;
    copy_bits_async(reinterpret_cast<Bits*>(shared), reinterpret_cast<const Bits*>(global), valid);
}
