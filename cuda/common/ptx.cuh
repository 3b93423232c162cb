// All inline PTX. Each helper has a plain form, for older GPUs and for the CPU emulator (ARCHITECTURE 0).
#pragma once

#define INLINE __device__ __forceinline__

INLINE float float16_to_float(unsigned short bits) {
#if ARCHITECTURE
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    return __builtin_bit_cast(_Float16, bits);
#endif
}

INLINE unsigned short float_to_float16(float value) {
#if ARCHITECTURE
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    return __builtin_bit_cast(unsigned short, _Float16(value));
#endif
}

INLINE unsigned short float_to_bfloat16(float value) {
#if ARCHITECTURE >= 80
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// One instruction each, good to about 2**-22. The double forms are exact.
#if ARCHITECTURE
#define APPROXIMATE(name, instruction, plain)                            \
    INLINE float name(float x) {                                         \
        asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x));            \
        return x;                                                        \
    }                                                                    \
    INLINE double name(double x) { return plain; }
#else
#define APPROXIMATE(name, instruction, plain) \
    template <class C> INLINE C name(C x) { return plain; }
#endif
APPROXIMATE(fast_exp2, "ex2", exp2(x))
APPROXIMATE(fast_log2, "lg2", log2(x))
APPROXIMATE(fast_reciprocal, "rcp", 1 / x)

// clip(x, -1, 1), keeping NaN.
template <class C> INLINE C clip_to_unit(C x) {
#if ARCHITECTURE >= 86
    if constexpr (sizeof(C) == 4) {
        asm("min.NaN.xorsign.abs.f32 %0, %0, 0f3F800000;" : "+f"(x));
        return x;
    }
#endif
    return fabs(x) > 1 ? copysign(C(1), x) : x;
}

// Start a copy of 4, 8 or 16 aligned bytes to shared memory; zeros, and no read, unless `valid`.
template <class T> INLINE void copy_async(T* shared, const T* global, bool valid) {
#if ARCHITECTURE >= 80
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, skip; }"
        :: "r"(unsigned(__cvta_generic_to_shared(shared))), "l"(global), "r"(unsigned(valid)), "n"(sizeof(T)));
#elif ARCHITECTURE
    *shared = valid ? *global : T{};
#else
    emulator::copy_async(shared, valid ? *global : T{});
#endif
}

// Wait for this thread's copies, then for the block.
INLINE void finish_copies() {
#if ARCHITECTURE >= 80
    asm volatile("cp.async.wait_all;" ::: "memory");
#elif !ARCHITECTURE
    emulator::finish_copies();
#endif
    __syncthreads();
}

// d (16 x 8) += a (16 x 8) * b (8 x 8) across a warp, on the upper 19 bits of a and b. Lane 4 * i + j holds
// a[i][j], a[i + 8][j], a[i][j + 4], a[i + 8][j + 4]; b[j][i], b[j + 4][i]; and d[i, i + 8][2j, 2j + 1].
// Plans ask for it from sm_80 up.
INLINE void multiply_tf32(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
#if ARCHITECTURE >= 80
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
#elif ARCHITECTURE
    __trap();
#else
    emulator::multiply_tf32(d, a, b);
#endif
}

// The launch's shared memory, aligned to 16 bytes.
template <class T> INLINE T* shared_memory() {
#if ARCHITECTURE
    extern __shared__ __align__(16) unsigned char shared_bytes[];
#endif
    return reinterpret_cast<T*>(shared_bytes);
}
