#pragma once

#include <arm_neon.h>
#ifdef _MSC_VER
#include <intrin.h>
#endif

#include "simd/compiler.h"

namespace anyreel {
namespace {

// simd/avx2.h explains the members.
struct Neon {
    using Vec = float32x4_t;
    static constexpr int kLanes = 4;
    // 20 sums, 4 operands and 5 broadcasts in 32 registers. GCC loads all broadcasts first, so 6 rows would spill.
    static constexpr int kRows = 5, kVectors = 4;
    static constexpr int kTileBytes = 104 << 10;

    static Vec load(const float* p) { return vld1q_f32(p); }
    static void store(float* p, Vec a) { vst1q_f32(p, a); }
    static Vec splat(float x) { return vdupq_n_f32(x); }
    static Vec add(Vec a, Vec b) { return vaddq_f32(a, b); }
    static Vec sub(Vec a, Vec b) { return vsubq_f32(a, b); }
    static Vec mul(Vec a, Vec b) { return vmulq_f32(a, b); }
    static Vec div(Vec a, Vec b) { return vdivq_f32(a, b); }
    static Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
    static Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
    static Vec min(Vec a, Vec b) { return vminq_f32(a, b); }
    static Vec to_exponent(Vec a) { return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), 23)); }
    static void zip(Vec a, Vec b, Vec& first, Vec& second) {
        first = vzip1q_f32(a, b);
        second = vzip2q_f32(a, b);
    }

    static ANYREEL_INLINE void prefetch(const void* p) {
#ifdef _MSC_VER
        __prefetch(p);
#else
        __builtin_prefetch(p, 0, 2);
#endif
    }

    // Denormals cost nothing extra here.
    struct FlushDenormals {};
};

}  // namespace
}  // namespace anyreel
