// y = min(x, 0) - log1p(exp(-|x|)), and its gradient g * sigmoid(-x).
//
// 16-bit arrays move twice as many elements a second, and need fewer digits: they take the ROUGH forms.
#include "common/pointwise.cuh"

template <bool ROUGH, class C> INLINE C decay(C x) {
    if constexpr (ROUGH) return fast_exp2(-1.44269504f * fabs(x));
    else return exp(-fabs(x));
}

template <class... Rest> INLINE float polynomial(float x, float constant, Rest... rest) {
    if constexpr (sizeof...(Rest) == 0) return constant;
    else return constant + x * polynomial(x, rest...);
}

// log1p on [0, 1], with no branch: within 7e-5 relative if ROUGH, or else 1.2 ulp.
template <bool ROUGH, class C> INLINE C log1p_of_unit(C e) {
    if constexpr (sizeof(C) == 8) return log1p(e);
    else if constexpr (ROUGH)
        return e * polynomial(e, 0.9999355f, -0.4967387f, 0.3051512f, -0.1556358f, 0.0404682f);
    else
        return e +
               e * (e * polynomial(e, -0.499999493f, 0.333308697f, -0.249615729f, 0.197080284f, -0.153859571f,
                                   0.107247114f, -0.0580412447f, 0.0203798674f, -0.00335274939f));
}

template <bool ROUGH> struct LogSigmoid {
    template <class C> static INLINE Results<C> apply(const C*, C x) {
        return {-(fmax(-x, C(0)) +
                  log1p_of_unit<ROUGH>(decay<ROUGH>(x)))};  // the tail carries a NaN, which fmax drops
    }
};

template <bool ROUGH> struct LogSigmoidGradient {
    template <class C> static INLINE Results<C> apply(const C*, C g, C x) {
        const C e = decay<ROUGH>(x), numerator = x < 0 ? 1 : e;
        return {g * (ROUGH ? numerator * fast_reciprocal(1 + e) : numerator / (1 + e))};
    }
};
