#pragma once

#include "simd/neon.h"

namespace anyreel {
namespace {

// simd/avx2_int8.h explains the members. sdot takes both factors as signed.
struct NeonDot : Neon {
    using Ints = int32x4_t;
    static constexpr int kRows = 4, kQueryOffset = 0, kWeightLevels = 127;
    static constexpr bool kUnsignedInputs = false;

    static Ints as_ints(Vec a) { return vreinterpretq_s32_f32(a); }
    static Ints splat_ints(int x) { return vdupq_n_s32(x); }
    static Vec to_floats(Ints a) { return vcvtq_f32_s32(a); }
    static Ints dot_values(Ints weights, Ints values, Ints sum) { return dot_keys(weights, values, sum); }

    static Ints dot_keys(Ints queries, Ints key, Ints sum) {
        return vdotq_s32(sum, vreinterpretq_s8_s32(queries), vreinterpretq_s8_s32(key));
    }

    static Vec round_to_bytes(const Vec (&x)[4]) {
        const Ints low = vsliq_n_s32(vcvtnq_s32_f32(x[0]), vcvtnq_s32_f32(x[1]), 8);
        const Ints high = vsliq_n_s32(vcvtnq_s32_f32(x[2]), vcvtnq_s32_f32(x[3]), 8);
        return vreinterpretq_f32_s32(vsliq_n_s32(low, high, 16));
    }
};

}  // namespace
}  // namespace anyreel
