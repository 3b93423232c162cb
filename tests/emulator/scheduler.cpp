// Runs a kernel one block at a time, with a fiber for each thread, and checks every memory access.
#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

#include "cuda.h"

Dimension threadIdx, blockIdx, blockDim, gridDim;
unsigned char* shared_bytes;

namespace {
constexpr int MAX_THREADS = 1024, STACK = 64 << 10, WARP = 32;
enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };
struct Copy {
    void* to;
    int size;
    unsigned char value[16];
};
struct Fiber {
    jmp_buf start, resume;
    State state;
    int exchanges;
    std::vector<Copy> copies;
};

// Kernels may touch all of this; anything else must be one of the launch's ranges.
struct alignas(64) {
    unsigned char stacks[MAX_THREADS][STACK];
    unsigned char exchanged[2][MAX_THREADS][32];
} own;
alignas(64) unsigned char shared[256 << 10];
Fiber fibers[MAX_THREADS];
jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;
const uintptr_t* ranges;  // (low, high, whether writable), until a high of 0
int shared_size;
char fault[200];

[[noreturn]] void leave(State state) {
    fibers[threadIdx.x].state = state;
    _longjmp(scheduler, 1);
}

void wait(State state) {
    if (!_setjmp(fibers[threadIdx.x].resume)) leave(state);
}

void fiber_main() {
    if (!_setjmp(fibers[threadIdx.x].start)) leave(DONE);
    kernel(arguments);
    leave(DONE);
}

void create_fibers() {
    for (threadIdx.x = 0; threadIdx.x < MAX_THREADS; ++threadIdx.x) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {own.stacks[threadIdx.x], 0, STACK};
        makecontext(&context, fiber_main, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

__attribute__((noinline)) void resume(int thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

// Each warp runs as far as it can before the next starts, which exposes a missing barrier.
void run_block() {
    memset(shared, 0xff, shared_size);
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
        memcpy(fibers[thread].resume, fibers[thread].start, sizeof(jmp_buf));
        fibers[thread].state = READY, fibers[thread].exchanges = 0, fibers[thread].copies.clear();
    }
    for (bool running = true; running && !*fault;) {
        running = false;
        for (unsigned first = 0; first < blockDim.x; first += WARP) {
            for (int waiting = WARP; waiting && !*fault;) {
                waiting = 0;
                for (unsigned thread = first; thread < first + WARP; ++thread) {
                    if (fibers[thread].state != DONE) resume(thread);
                    waiting += fibers[thread].state == AT_WARP_BARRIER;
                    running |= fibers[thread].state == AT_BLOCK_BARRIER;
                }
                if (waiting % WARP && !*fault) strcpy(fault, "only part of a warp reached a shuffle");
            }
        }
    }
}

void check(uintptr_t address, uintptr_t size, bool write) {
    const auto within = [&](uintptr_t low, uintptr_t high) {
        return address >= low && address + size <= high;
    };
    if (within(uintptr_t(&own), uintptr_t(&own + 1)) ||
        within(uintptr_t(shared), uintptr_t(shared + shared_size)))
        return;
    for (const uintptr_t* range = ranges; range[1]; range += 3)
        if (within(range[0], range[1]) && (range[2] || !write)) return;
    snprintf(fault, sizeof fault, "block %u, thread %u %s %zu bytes out of bounds", blockIdx.x, threadIdx.x,
             write ? "wrote" : "read", size);
    leave(DONE);
}
}  // namespace

void __syncthreads() { wait(AT_BLOCK_BARRIER); }

const unsigned char* emulator::exchange(const void* value, int size) {
    auto& slots = own.exchanged[fibers[threadIdx.x].exchanges++ % 2];
    memcpy(slots[threadIdx.x], value, size);
    wait(AT_WARP_BARRIER);
    return slots[threadIdx.x / WARP * WARP];
}

void emulator::queue_copy(void* to, const void* value, int size) {
    memcpy(fibers[threadIdx.x].copies.emplace_back(Copy{to, size}).value, value, size);
}

void emulator::finish_copies() {
    for (const Copy& copy : fibers[threadIdx.x].copies) memcpy(copy.to, copy.value, copy.size);
    fibers[threadIdx.x].copies.clear();
}

void emulator::multiply_tf32(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
    float mine[8] = {a[0], a[1], a[2], a[3], b[0], b[1]};
    for (float& value : mine) value = __uint_as_float(__float_as_uint(value) & 0xffffe000);
    const auto lanes = reinterpret_cast<const float (*)[8]>(exchange(mine, sizeof mine));
    const int lane = threadIdx.x % WARP;
    for (int i = 0; i < 4; ++i)
        for (int k = 0; k < 8; ++k)
            d[i] += lanes[lane / 4 * 4 + k % 4][i / 2 + k / 4 * 2] *
                    lanes[(lane % 4 * 2 + i % 2) * 4 + k % 4][4 + k / 4];
}

void emulator::multiply_bfloat16(float (&d)[4], const unsigned (&a)[4], unsigned b_first, unsigned b_second) {
    const unsigned mine[6] = {a[0], a[1], a[2], a[3], b_first, b_second};
    const auto lanes = reinterpret_cast<const uint16_t (*)[8][2]>(exchange(mine, sizeof mine));
    const int lane = threadIdx.x % WARP;
    for (int i = 0; i < 4; ++i)
        for (int k = 0; k < 16; ++k)
            d[i] += __uint_as_float(lanes[lane / 4 * 4 + k % 8 / 2][i / 2 + k / 8 * 2][k % 2] << 16) *
                    __uint_as_float(lanes[(lane % 4 * 2 + i % 2) * 4 + k % 8 / 2][4 + k / 8][k % 2] << 16);
}

void emulator::load_matrices(unsigned (&pairs)[4], uint4 row, bool transposed) {
    const auto matrices = reinterpret_cast<const uint16_t (*)[8][16]>(exchange(&row, sizeof row));
    const int i = threadIdx.x % WARP / 4, j = threadIdx.x % 4 * 2;
    for (int m = 0; m < 4; ++m)
        pairs[m] = transposed ? matrices[m][j][i] | matrices[m][j + 1][i] << 16
                              : matrices[m][i][j] | matrices[m][i][j + 1] << 16;
}

unsigned emulator::fma_float16_pair(unsigned a, unsigned b, unsigned c, bool saturated) {
    unsigned pair = 0;
    for (int shift : {0, 16}) {
        const auto half = [=](unsigned word) { return double(__builtin_bit_cast(_Float16, uint16_t(word >> shift))); };
        double value = half(a) * half(b) + half(c);
        if (saturated) value = value > 1 ? 1 : value > 0 ? value : 0;
        pair |= __builtin_bit_cast(uint16_t, _Float16(value)) << shift;
    }
    return pair;
}

// The hooks that g++'s sanitizers call; there is no sanitizer library.
extern "C" {
#define HOOKS(size)                                                                      \
    void __asan_load##size##_noabort(uintptr_t address) { check(address, size, false); } \
    void __asan_store##size##_noabort(uintptr_t address) { check(address, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) void __asan_loadN_noabort(uintptr_t address, uintptr_t size) {
    check(address, size, false);
}
void __asan_storeN_noabort(uintptr_t address, uintptr_t size) { check(address, size, true); }
void __asan_handle_no_return() {}

void __ubsan_handle_type_mismatch_v1(void*, void*) {
    snprintf(fault, sizeof fault, "block %u, thread %u used a misaligned address", blockIdx.x, threadIdx.x);
    leave(DONE);
}

// Returns what went wrong, or "".
const char* launch(void (*entry)(void**), int blocks, int threads, int shared_used, void** values,
                   const uintptr_t* allowed) {
    [[maybe_unused]] static const bool created = (create_fibers(), true);
    kernel = entry, arguments = values, ranges = allowed, shared_size = shared_used, shared_bytes = shared;
    gridDim.x = blocks, blockDim.x = threads, *fault = 0;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x && !*fault; ++blockIdx.x) run_block();
    return fault;
}
}
