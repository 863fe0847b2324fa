// Winograd's three linear maps, for the points 0, ±3/4, ±3/2 and infinity. These round a few times less than the usual
// ±1 and ±2, and their powers are still exact in binary.
#pragma once

#include "simd/compiler.h"

namespace anyreel {
namespace {

constexpr float kNear = 0.75f, kFar = 1.5f, kNear2 = kNear * kNear, kFar2 = kFar * kFar;
// The most channels that are mixed at once. What lies between the two passes then stays in the first-level cache.
constexpr int kRunChannels = 96;

template <class S>
ANYREEL_INLINE typename S::Vec add_times(typename S::Vec sum, float factor, typename S::Vec x) {
    return S::fma(S::splat(factor), x, sum);
}

// Each result is the inputs' product with the polynomial that vanishes at all the other points.
template <class S>
struct MixInputs {
    static constexpr int kFrom = 6, kTo = 6;

    static ANYREEL_INLINE void apply(const typename S::Vec* x, typename S::Vec* y) {
        unroll<2>([&](auto i) {
            y[5 * i] = add_times<S>(add_times<S>(x[i + 4], -kNear2 - kFar2, x[i + 2]), kNear2 * kFar2, x[i]);
            const float point = i ? kFar : kNear, other = i ? kNear2 : kFar2;
            const auto even = add_times<S>(x[4], -other, x[2]), odd = add_times<S>(x[3], -other, x[1]);
            y[2 * i + 1] = add_times<S>(even, point, odd);
            y[2 * i + 2] = add_times<S>(even, -point, odd);
        });
    }
};

// The kernel as a polynomial at each point, over the denominator of Lagrange's interpolation.
template <class S>
struct MixKernel {
    static constexpr int kFrom = 3, kTo = 6;

    static ANYREEL_INLINE void apply(const typename S::Vec* x, typename S::Vec* y) {
        y[0] = S::mul(x[0], S::splat(1 / (kNear2 * kFar2)));
        y[5] = x[2];
        unroll<2>([&](auto i) {
            const float point = i ? kFar : kNear, square = point * point, other = i ? kNear2 : kFar2;
            const auto even = add_times<S>(x[0], square, x[2]), share = S::splat(1 / (2 * square * (square - other)));
            y[2 * i + 1] = S::mul(add_times<S>(even, point, x[1]), share);
            y[2 * i + 2] = S::mul(add_times<S>(even, -point, x[1]), share);
        });
    }
};

// Output i weighs each product by its point to the power of i.
template <class S>
struct MixOutputs {
    static constexpr int kFrom = 6, kTo = 4;

    static ANYREEL_INLINE void apply(const typename S::Vec* x, typename S::Vec* y) {
        const auto near_even = S::add(x[1], x[2]), near_odd = S::sub(x[1], x[2]);
        const auto far_even = S::add(x[3], x[4]), far_odd = S::sub(x[3], x[4]);
        y[0] = S::add(x[0], S::add(near_even, far_even));
        y[1] = add_times<S>(S::mul(S::splat(kNear), near_odd), kFar, far_odd);
        y[2] = add_times<S>(S::mul(S::splat(kNear2), near_even), kFar2, far_even);
        y[3] = add_times<S>(add_times<S>(x[5], kNear * kNear2, near_odd), kFar * kFar2, far_odd);
    }
};

template <class S, class Mix>
ANYREEL_LEAF void mix_line(const float* const* from, float* to, int64_t to_stride, int channels) {
    const float* sources[Mix::kFrom];  // a copy, which no store can alias
    unroll<Mix::kFrom>([&](auto i) { sources[i] = from[i]; });
    for (int channel = 0; channel < channels; channel += S::kLanes) {
        typename S::Vec x[Mix::kFrom], y[Mix::kTo];
        unroll<Mix::kFrom>([&](auto i) { x[i] = S::load(sources[i] + channel); });
        Mix::apply(x, y);
        unroll<Mix::kTo>([&](auto i) { S::store(to + i * to_stride + channel, y[i]); });
    }
}

// Mixes a square of runs of channels down its columns, then along its rows. `source(row, column)` gives a run, which
// need last only until its column is done. The results go to `to`, row by row, `to_stride` apart.
template <class S, class Mix, class Source>
ANYREEL_INLINE void mix_square(const Source& source, float* to, int64_t to_stride, int channels) {
    alignas(64) float half[Mix::kFrom][Mix::kTo][kRunChannels];
    const float* line[Mix::kFrom];
    for (int column = 0; column < Mix::kFrom; ++column) {
        for (int row = 0; row < Mix::kFrom; ++row) line[row] = source(row, column);
        mix_line<S, Mix>(line, &half[column][0][0], kRunChannels, channels);
    }
    for (int row = 0; row < Mix::kTo; ++row) {
        for (int column = 0; column < Mix::kFrom; ++column) line[column] = half[column][row];
        mix_line<S, Mix>(line, to + row * Mix::kTo * to_stride, to_stride, channels);
    }
}

}  // namespace
}  // namespace anyreel
