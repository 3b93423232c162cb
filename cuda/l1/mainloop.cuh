// The double-buffered pipeline: each stage is copied to shared memory while the one before it is consumed.
#pragma once
#include "common/ptx.cuh"

// start(stage, buffer) begins a stage's asynchronous copies into buffer 0 or 1, and consume(stage, buffer)
// runs once they have landed. One barrier a stage is enough: it also frees the buffer that is filled next.
//
// A caller with more to load can start stage 0 in buffer 0 itself, and set STARTED, so that the waits
// overlap. The copy code is then compiled twice. No barrier follows the last stage.
template <bool STARTED = false, class Start, class Consume>
INLINE void main_loop(int stages, Start start, Consume consume) {
    for (int next = STARTED; next <= stages; ++next) {
        finish_copies();
        if (next < stages) start(next, next % 2);
        if (STARTED || next > 0) consume(next - 1, (next + 1) % 2);
    }
}
