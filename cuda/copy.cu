// y = scale * x, between any layouts and types.
#include "common/pointwise.cuh"

struct Scale {
    template <class C> static INLINE Results<C> apply(const C* scale, C x) { return {*scale * x}; }
};
