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

// Two floats, rounded to bfloat16 or float16, in one word.
template <bool BFLOAT> INLINE unsigned round_pair(float low, float high) {
#if ARCHITECTURE >= 80
    unsigned word;
    if constexpr (BFLOAT) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    const auto round = [](float value) -> unsigned {
        const unsigned bits = __float_as_uint(value);
        if (BFLOAT) return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#if ARCHITECTURE
        unsigned short half;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
        return half;
#else
        return __builtin_bit_cast(unsigned short, _Float16(value));
#endif
    };
    return round(high) << 16 | round(low);
#endif
}

// One instruction each, good to about 2**-22. The double forms are exact.
#if ARCHITECTURE
#define APPROXIMATE(name, instruction, plain)                 \
    INLINE float name(float x) {                              \
        asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
        return x;                                             \
    }                                                         \
    INLINE double name(double x) { return plain; }
#else
#define APPROXIMATE(name, instruction, plain) \
    template <class C> INLINE C name(C x) { return plain; }
#endif
APPROXIMATE(fast_exp2, "ex2", exp2(x))
APPROXIMATE(fast_log2, "lg2", log2(x))
APPROXIMATE(fast_reciprocal, "rcp", 1 / x)
APPROXIMATE(fast_inverse_root, "rsqrt", 1 / sqrt(x))

// Rounded toward zero, so that a finite product never becomes infinite.
INLINE float multiply_without_overflow(float a, float b) {
#if ARCHITECTURE
    return __fmul_rz(a, b);
#else
    return copysign(fmin(fabs(a * b), 0x1.fffffep127f), a);
#endif
}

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
template <class Bits> INLINE void copy_bits_async(Bits* shared, const Bits* global, bool valid) {
#if ARCHITECTURE >= 80
    // Through the L1 cache: copies that bypass it fetch sectors twice unless both sides are aligned alike.
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p; }" ::"r"(
                     unsigned(__cvta_generic_to_shared(shared))),
                 "l"(global), "r"(unsigned(valid)), "n"(sizeof(Bits)));
#elif ARCHITECTURE
    *shared = valid ? *global : Bits{};
#else
    emulator::copy_async(shared, valid ? *global : Bits{});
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

// Leave the multiprocessor to other warps for about this long.
INLINE void pause(unsigned cycles) {
#if ARCHITECTURE
    for (const unsigned start = clock(); unsigned(clock()) - start < cycles;) __nanosleep(100);
#endif
}

// d (16 x 8) += a (16 x 8) * b (8 x 8) across a warp, on the upper 19 bits of a and b. Lane 4 * i + j holds
// a[i][j], a[i + 8][j], a[i][j + 4], a[i + 8][j + 4]; b[j][i], b[j + 4][i]; and d[i, i + 8][2j, 2j + 1].
// Plans ask for it from sm_80 up.
INLINE void multiply_tf32(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
#if ARCHITECTURE >= 80
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
#elif ARCHITECTURE
    __trap();
#else
    emulator::multiply_tf32(d, a, b);
#endif
}

// d (16 x 8) += a (16 x 16) * b (16 x 8) in bfloat16 pairs, with the lanes of `multiply_tf32`: a pair of
// columns of a, or of rows of b, stands where one stood there. Plans ask for it from sm_80 up.
INLINE void multiply_bfloat16(float (&d)[4], const unsigned (&a)[4], unsigned b_first, unsigned b_second) {
#if ARCHITECTURE >= 80
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second));
#elif ARCHITECTURE
    __trap();
#else
    emulator::multiply_bfloat16(d, a, b_first, b_second);
#endif
}

// Four 8 x 8 matrices of 16-bit values from shared memory. Lane 8 * m + i names row i of matrix m, and lane
// 4 * i + j gets each one's [i][2j, 2j + 1], or [2j, 2j + 1][i] if TRANSPOSED.
template <bool TRANSPOSED> INLINE void load_matrices(unsigned (&pairs)[4], const uint4* row) {
#if ARCHITECTURE
#define LOAD(form)                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])        \
                 : "r"(unsigned(__cvta_generic_to_shared(row))))
    if constexpr (TRANSPOSED) LOAD(".trans");
    else LOAD("");
#else
    emulator::load_matrices(pairs, *row, TRANSPOSED);
#endif
}

// sum + the absolute differences of four bytes.
template <bool SIGNED = false> INLINE unsigned add_byte_differences(unsigned sum, unsigned a, unsigned b) {
#if ARCHITECTURE
    if constexpr (SIGNED) asm("vabsdiff4.u32.s32.s32.add %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    else asm("vabsdiff4.u32.u32.u32.add %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#else
    if (SIGNED) a ^= 0x80808080, b ^= 0x80808080;
    for (int shift = 0; shift < 32; shift += 8)
        sum += __builtin_abs(int(a >> shift & 255) - int(b >> shift & 255));
#endif
    return sum;
}

// The minima of two pairs of uint16.
INLINE unsigned min_uint16_pair(unsigned a, unsigned b) {
#if ARCHITECTURE >= 90
    asm("min.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
#else
    return ((a < b ? a : b) & 0xffff0000) | (a << 16 < b << 16 ? a : b) & 0xffff;
#endif
}

// sum + both halves of a pair of uint16.
INLINE unsigned add_uint16_pair(unsigned sum, unsigned pair) {
#if ARCHITECTURE
    return __dp2a_lo(pair, 0x0101u, sum);
#else
    return sum + (pair & 0xffff) + (pair >> 16);
#endif
}

// a * b + c on pairs of float16.
INLINE unsigned fma_float16_pair(unsigned a, unsigned b, unsigned c) {
#if ARCHITECTURE
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
#else
    return emulator::fma_float16_pair(a, b, c, false);
#endif
}

// clip(a + b, 0, 1) on pairs of float16; NaN gives 0.
INLINE unsigned saturated_float16_sum(unsigned a, unsigned b) {
#if ARCHITECTURE
    asm("add.rn.sat.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
#else
    return emulator::fma_float16_pair(a, 0x3c003c00, b, true);
#endif
}

// The launch's shared memory, aligned to 16 bytes.
template <class T> INLINE T* shared_memory() {
#if ARCHITECTURE
    extern __shared__ __align__(16) unsigned char shared_bytes[];
#endif
    return reinterpret_cast<T*>(shared_bytes);
}

// A shared address `count` steps of `bytes` on, in one instruction where the optimiser takes three.
template <class T> INLINE T* step_shared(T* address, int count, int bytes) {
#if ARCHITECTURE
    unsigned moved;
    asm("mad.lo.s32 %0, %1, %2, %3;"
        : "=r"(moved)
        : "r"(count), "r"(bytes), "r"(unsigned(__cvta_generic_to_shared(address))));
    return static_cast<T*>(__cvta_shared_to_generic(moved));
#else
    return address + count * bytes / int(sizeof(T));
#endif
}

// Left to itself, the compiler branches around such a store, and may split a wide one into words.
template <class Bits> INLINE void store_global_if(bool valid, Bits* address, Bits bits) {
#if ARCHITECTURE
#define STORE(type, values, ...)                                                             \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global." type " [%1], " values \
                 "; }" ::"r"(unsigned(valid)),                                               \
                 "l"(address), __VA_ARGS__)
    if constexpr (sizeof(Bits) == 16)
        STORE("v4.b32", "{%2, %3, %4, %5}", "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
    else if constexpr (sizeof(Bits) == 8) STORE("v2.b32", "{%2, %3}", "r"(bits.x), "r"(bits.y));
    else if constexpr (sizeof(Bits) == 4) STORE("b32", "%2", "r"(bits));
    else STORE("b16", "%2", "h"(bits));
#else
    if (valid) *address = bits;
#endif
}
