// Each term of a smooth L1 or Huber loss, and its gradient; cupyops/_ops/losses/formula.py has the formula.
#include "common/pointwise.cuh"

struct SmoothL1 {
    template <class C> static INLINE Results<C> apply(const C* settings, C g, C x, C target, C weight) {
        const C threshold = settings[0], inner = settings[1], outer = settings[2], factor = settings[3];
        const C d = x - target, distance = fabs(d);
        const C slope = distance > threshold ? outer : inner * distance;
        const C term = slope * (distance - C(0.5) * fmin(distance, threshold));
        if (weight == 0) return {0, 0};  // whatever the target holds
        // g comes last, so that rescaling the gradient for a g of 1 gives the same bits.
        return {weight * term, copysign(slope, d) * factor * weight * g};
    }
};
