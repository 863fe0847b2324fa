// Rotates a row of activations and rounds it to bytes, while it is in cache.
#pragma once

#include "linear/ops.h"
#include "simd/convert.h"

namespace anyreel {
namespace {

// The fast Walsh-Hadamard transform. Each round mixes the two halves and interleaves them, so that all rounds are alike
// and the last leaves the results in order. Raises `peak` to the largest magnitude, and makes `poison` NaN unless all
// results are finite.
template <class S>
ANYREEL_LEAF void rotate_block(const float* from, const float* signs, float* to, float* peak, float* poison) {
    constexpr int kCount = kRotationBlock / S::kLanes;
    static_assert(kRotationBlock == 1 << 6);
    typename S::Vec x[kCount], mixed[kCount];
    unroll<kCount>([&](auto i) { x[i] = S::mul(S::load(from + i * S::kLanes), S::load(signs + i * S::kLanes)); });
    for (int round = 0; round < 6; ++round) {
        unroll<kCount / 2>([&](auto i) {
            const auto low = x[i], high = x[i + kCount / 2];
            S::zip(S::add(low, high), S::sub(low, high), mixed[2 * i], mixed[2 * i + 1]);
        });
        unroll<kCount>([&](auto i) { x[i] = mixed[i]; });
    }
    const auto zero = S::splat(0.f);
    auto largest = S::load(peak);
    unroll<kCount>([&](auto i) {
        S::store(to + i * S::kLanes, x[i]);
        largest = S::max(largest, S::max(x[i], S::sub(zero, x[i])));
    });
    S::store(peak, largest);
    // Every input has a share in every result, so one vector tells.
    S::store(poison, S::fma(x[0], zero, S::load(poison)));
}

template <class S>
void round_row(const AnyreelRounding& p, int64_t row, float* scratch) {
    const int inputs = int(p.inputs), width = parts(inputs, kRotationBlock) * kRotationBlock;
    const float* const x = as_floats(p.x, row * p.row_stride, int(p.dtype), inputs, scratch);
    float peaks[S::kLanes] = {}, poison[S::kLanes] = {};
    for (int first = 0; first < width; first += kRotationBlock) {
        const float* block = x + first;
        if (first + kRotationBlock > inputs) {
            memmove(scratch + first, block, (inputs - first) * sizeof(float));
            memset(scratch + inputs, 0, (width - inputs) * sizeof(float));
            block = scratch + first;
        }
        rotate_block<S>(block, p.signs, scratch + first, peaks, poison);
    }
    float peak = 0;
    for (float lane : peaks) peak = lane > peak ? lane : peak;
    constexpr float kLeastStep = 1e-30f;
    const float step = p.steps[row] = (peak / 127 > kLeastStep ? peak / 127 : kLeastStep) + poison[0];

    // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    const float inverse = 1 / step, rounder = 12582912.f + 128;
    uint8_t* __restrict const bytes = p.bytes + row * width;
    for (int i = 0; i < width; ++i) {
        const float rounded = scratch[i] * inverse + rounder;
        uint32_t bits;
        memcpy(&bits, &rounded, sizeof bits);
        bytes[i] = uint8_t(bits);
    }
}

}  // namespace
}  // namespace anyreel
