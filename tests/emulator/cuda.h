// As much of CUDA C++ as the kernels use, for g++. It includes nothing, so that a variant compiles quickly.
#pragma once
#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

#define memcpy __builtin_memcpy

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct Dimension {
    unsigned x;
};
extern Dimension threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* shared_bytes;
void __syncthreads();

namespace emulator {
// Publishes up to 32 bytes, waits for the warp, and returns every lane's, 32 bytes apart.
const unsigned char* exchange(const void* value, int size);
// A copy lands only when its thread waits, so a missing wait reads NaN.
void queue_copy(void* shared, const void* value, int size);
void finish_copies();
void multiply_tf32(float (&d)[4], const float (&a)[4], const float (&b)[2]);
void multiply_bfloat16(float (&d)[4], const unsigned (&a)[4], unsigned b_first, unsigned b_second);
void load_matrices(unsigned (&pairs)[4], uint4 row, bool transposed);
unsigned fma_float16_pair(unsigned a, unsigned b, unsigned c, bool saturated);

template <class T> void copy_async(T* shared, T value) {
    *shared = *shared;  // checks the address
    queue_copy(shared, &value, sizeof(T));
}

template <class Parameters, class... Pointers> constexpr int size_of(void (*)(Parameters, Pointers...)) {
    return sizeof(Parameters);
}

template <class Parameters, class... Pointers>
void call(void (*kernel)(Parameters, Pointers...), void** arguments) {
    struct Ordered {  // braces evaluate from left to right
        Ordered(void (*kernel)(Parameters, Pointers...), const Parameters& p, Pointers... pointers) {
            kernel(p, pointers...);
        }
    };
    Ordered{kernel, *static_cast<Parameters*>(*arguments++), static_cast<Pointers>(*arguments++)...};
}
}  // namespace emulator

template <class T> T __shfl_sync(unsigned, T value, int lane) {
    return *reinterpret_cast<const T*>(emulator::exchange(&value, sizeof(T)) + 32 * lane);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, int distance) {
    const int lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}
inline bool __any_sync(unsigned, bool value) {
    const unsigned char* lanes = emulator::exchange(&value, 1);
    for (int lane = 0; lane < 32; ++lane) value |= lanes[32 * lane];
    return value;
}

// Fibers never interrupt one another.
template <class T> void atomicAdd(T* address, T value) { *address += value; }
template <class T> void atomicMin(T* address, T value) { *address = value < *address ? value : *address; }

inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

#define UNARY(name) \
    template <class C> C name(C x) { return __builtin_##name(x); }
#define BINARY(name) \
    template <class C> C name(C x, C y) { return __builtin_##name(x, y); }
UNARY(fabs)
UNARY(rint)
UNARY(exp) UNARY(exp2) UNARY(log2) UNARY(sqrt) template <class C>
C fma(C x, C y, C z) {
    return __builtin_fma(x, y, z);
}
BINARY(fmin) BINARY(fmax) BINARY(copysign)
