// LRN along a run of channels in one thread's registers, for a window that is known at compile time.
#pragma once
#include "lrn/formula.cuh"

// Sums of the last SIZE values, at three additions each and with no subtraction: values come in blocks of
// SIZE, and a window is a suffix of one block plus a prefix of the next. `step` must unroll to a constant.
template <class C, int SIZE> struct SlidingSum {
    C block[SIZE] = {}, prefix = 0;

    INLINE C push(int step, C value) {
        const int place = step % SIZE;
        prefix = place == 0 ? value : prefix + value;
        block[place] = value;
        if (place < SIZE - 1) return block[place + 1] + prefix;
#pragma unroll
        for (int i = SIZE - 2; i > 0; --i) block[i] += block[i + 1];
        return prefix;
    }
};

template <int BEFORE, int AFTER, bool GRADIENT_, bool SPLIT> struct Window {
    static constexpr bool GRADIENT = GRADIENT_;
    static constexpr int REACH = BEFORE + AFTER;
    // The channels of x and of g that a run needs beyond its own.
    static constexpr int X_BEFORE = GRADIENT ? REACH : BEFORE, X_AFTER = GRADIENT ? REACH : AFTER;
    static constexpr int G_BEFORE = AFTER, G_AFTER = BEFORE;

    // Channels count from the run's first. `x_at` and `g_at` give 0 for those that are not `inside` the axis.
    template <int RUN, class C, class X, class G, class Inside, class Store>
    static INLINE void normalize(const Formula<C>& formula, X x_at, G g_at, Inside inside, Store store) {
        constexpr int STEPS = X_BEFORE + RUN + X_AFTER;
        constexpr int AHEAD = 8;  // the compiler cannot move a load above a store by itself
        C x[STEPS], g[STEPS], direct[STEPS];
        SlidingSum<C, REACH + 1> squares, terms;
#pragma unroll
        for (int next = 0; next < STEPS + AHEAD; ++next) {
            if (next < STEPS) x[next] = x_at(next - X_BEFORE);
            if (GRADIENT && next >= REACH && next < STEPS) g[next - AFTER] = g_at(next - AFTER - X_BEFORE);
            const int step = next - AHEAD;
            if (step < 0) continue;
            const C base = formula.base(squares.push(step, x[step] * x[step]));
            if (step < REACH) continue;

            const int centre = step - AFTER, channel = centre - X_BEFORE;
            if constexpr (GRADIENT) {
                direct[centre] = g[centre] * formula.template scale<SPLIT>(base);
                const C term = formula.term(direct[centre], x[centre], base);
                const C sum = terms.push(step - REACH, inside(channel) ? term : 0);
                const int done = centre - BEFORE;
                if (channel >= BEFORE)
                    store(channel - BEFORE, direct[done] + formula.coupling * (x[done] * sum));
            } else {
                store(channel, x[centre] * formula.template scale<SPLIT>(base));
            }
        }
    }
};
