// Rows between the caller's dtypes and strides and ours. Plain loops: compilers vectorise them.
#pragma once

#include <stdint.h>
#include <string.h>

#include "anyreel.h"
#include "simd/compiler.h"

namespace anyreel {
namespace {

using Bf16 = uint16_t;

constexpr int element_bytes(int dtype) { return dtype == ANYREEL_BFLOAT16 ? 2 : 4; }

ANYREEL_INLINE float widen(float x) { return x; }

ANYREEL_INLINE float widen(Bf16 x) {
    const uint32_t bits = uint32_t(x) << 16;
    float wide;
    memcpy(&wide, &bits, 4);
    return wide;
}

ANYREEL_INLINE Bf16 round_to_bf16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    const bool nan = int32_t(bits & 0x7fffffff) > 0x7f800000;  // its rounding could carry into the sign
    return Bf16((nan ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

template <class Element>
ANYREEL_INLINE void widen_row(const Element* __restrict from, int64_t stride, int count, float* __restrict to) {
    if (stride == 1)
        for (int i = 0; i < count; ++i) to[i] = widen(from[i]);
    else
        for (int i = 0; i < count; ++i) to[i] = widen(from[i * stride]);
}

// `count` elements from `index` on: where they lie if they are floats, and otherwise widened into `room`.
ANYREEL_INLINE const float* as_floats(const void* array, int64_t index, int dtype, int count, float* room) {
    if (dtype == ANYREEL_FLOAT32) return static_cast<const float*>(array) + index;
    widen_row(static_cast<const Bf16*>(array) + index, 1, count, room);
    return room;
}

ANYREEL_INLINE void store_scaled_row(const float* __restrict from, float factor, int count, int dtype, void* to) {
    if (dtype == ANYREEL_BFLOAT16)
        for (int i = 0; i < count; ++i) static_cast<Bf16*>(to)[i] = round_to_bf16(from[i] * factor);
    else
        for (int i = 0; i < count; ++i) static_cast<float*>(to)[i] = from[i] * factor;
}

}  // namespace
}  // namespace anyreel
