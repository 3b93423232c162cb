// y = min(x, 0) - log1p(exp(-|x|)), and its gradient g * sigmoid(-x).
//
// 16-bit arrays move twice as many elements a second, and need fewer digits: they take the ROUGH forms.
#include "common/pointwise.cuh"

template <bool ROUGH, class C> INLINE C decay(C x) {
    if constexpr (ROUGH) return fast_exp2(-1.44269504f * fabs(x));
    else return exp(-fabs(x));
}

template <bool ROUGH> struct LogSigmoid {
    template <class C> static INLINE Results<C> apply(const C*, C x) {
        const C e = decay<ROUGH>(x);  // carries a NaN, which fmax drops
        C tail;
        // log1p(e) / e on [0, 1], within 7e-5 relative.
        if constexpr (ROUGH) tail = e * (0.9999355f + e * (-0.4967387f + e * (0.3051511f + e * (-0.1556358f + e * 0.0404682f))));
        else tail = log1p(e);
        return {-(fmax(-x, C(0)) + tail)};
    }
};

template <bool ROUGH> struct LogSigmoidGradient {
    template <class C> static INLINE Results<C> apply(const C*, C g, C x) {
        const C e = decay<ROUGH>(x), numerator = x < 0 ? 1 : e;
        return {g * (ROUGH ? numerator * fast_reciprocal(1 + e) : numerator / (1 + e))};
    }
};
