// Number types under their NumPy names, conversions between them, and packs that move in one instruction.
#pragma once
#include "common/ptx.cuh"

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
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

template <class To, class From> INLINE To convert(From value) {
    if constexpr (SAME<To, From>) return value;
    else if constexpr (SAME<From, float16>) return convert<To>(float16_to_float(value.bits));
    else if constexpr (SAME<From, bfloat16>) return convert<To>(__uint_as_float(unsigned(value.bits) << 16));
    else if constexpr (SAME<To, float16>) return {float_to_float16(float(value))};
    else if constexpr (SAME<To, bfloat16>) return {float_to_bfloat16(float(value))};
    else return To(value);
}

// The elements of T in 16 bytes, the widest load.
template <class T> constexpr int PACK = 16 / sizeof(T);

template <class T, int N> struct alignas(sizeof(T) * N) Pack {
    T values[N];
    INLINE T& operator[](int i) { return values[i]; }
    INLINE const T& operator[](int i) const { return values[i]; }
};

template <int N, class T> INLINE Pack<T, N>& pack_at(T* address) { return *reinterpret_cast<Pack<T, N>*>(address); }

template <int N, class T> INLINE const Pack<T, N>& pack_at(const T* address) {
    return *reinterpret_cast<const Pack<T, N>*>(address);
}

template <class To, class From, int N> INLINE Pack<To, N> convert_pack(Pack<From, N> from) {
    Pack<To, N> to;
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = convert<To>(from[i]);
    return to;
}

// The value at an address that may be read only if `valid`, or else zero.
template <class T> INLINE T load_if(bool valid, const T* address) {
    T value{};
    if (valid) value = *address;
    return value;
}
