// Number types under their NumPy names.
#pragma once
#include "common/ptx.cuh"

struct float16 {
    unsigned short bits;
};
struct bfloat16 {
    unsigned short bits;
};
using float32 = float;
using float64 = double;
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

template <class To, class From> INLINE To from_bits(From bits) {
    static_assert(sizeof(To) == sizeof(From));
    To value;
    memcpy(&value, &bits, sizeof(To));
    return value;
}

// To the compute type C.
template <class C, class T> INLINE C convert(T value) {
    if constexpr (SAME<T, float16>) return float16_to_float(value.bits);
    else if constexpr (SAME<T, bfloat16>) return from_bits<float>(uint32(value.bits) << 16);
    else return value;
}

// max(x, 0) if RELU, keeping NaN.
template <bool RELU, class C> INLINE C rectified(C x) { return RELU && x < 0 ? 0 : x; }
