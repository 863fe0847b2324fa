// The steps of AnyreelRowwise, on one row at a time. It stays in the first-level cache, as floats, until it is done.
#pragma once

#include <math.h>

#include "rowwise/ops.h"
#include "simd/convert.h"
#include "simd/math.h"

namespace anyreel {
namespace {

template <class S>
struct Rowwise {
    static void transform(const AnyreelRowwise& p, int64_t first, int64_t count, float* scratch) {
        const int width = int(p.width), padded = parts(width, kRowGroup) * kRowGroup;
        float *__restrict const y = scratch, *__restrict const other = scratch + padded;
        for (int64_t row = first; row < first + count; ++row) {
            const float scale = p.row_scale ? p.row_scale[row] : 1;
            each(p.x, row, width, [&](int i, float x) { y[i] = x * scale; });
            if (p.added.data && p.gate.data) {
                each(p.gate, row, width, [&](int i, float gate) { other[i] = gate; });
                each(p.added, row, width, [&](int i, float added) { y[i] += added * other[i]; });
            } else if (p.added.data) {
                each(p.added, row, width, [&](int i, float added) { y[i] += added; });
            }
            if (p.norm == ANYREEL_LAYER_NORM) {
                const float mean = sum(y, width, [](auto x) { return x; }) / width;
                for (int i = 0; i < width; ++i) y[i] -= mean;
            }
            const auto square = [](auto x) { return S::mul(x, x); };
            const float gain = p.norm ? 1 / sqrtf(sum(y, width, square) / width + float(p.eps)) : 1;
            if (p.weight.data)
                each(p.weight, row, width, [&](int i, float weight) { y[i] = y[i] * gain * weight; });
            else if (p.norm)
                for (int i = 0; i < width; ++i) y[i] *= gain;
            if (p.bias.data) each(p.bias, row, width, [&](int i, float bias) { y[i] += bias; });
            if (p.head_dim) rotate(p, row, y, other);
            if (p.activation) activate(y, width, p.activation == ANYREEL_GELU);
            store_scaled_row(y, 1.f, width, int(p.dtype),
                             static_cast<char*>(p.out) + row * p.out_stride * element_bytes(int(p.dtype)));
        }
    }

private:
    // f(index, value) along a row.
    template <class Function>
    static ANYREEL_INLINE void each(const AnyreelMatrix& matrix, int64_t row, int count, const Function& f) {
        const auto along = [&](const auto* __restrict values) {
            for (int i = 0; i < count; ++i) f(i, widen(values[i]));
        };
        if (matrix.dtype == ANYREEL_BFLOAT16)
            along(static_cast<const Bf16*>(matrix.data) + row * matrix.row_stride);
        else
            along(static_cast<const float*>(matrix.data) + row * matrix.row_stride);
    }

    static ANYREEL_INLINE void pad(float* y, int width, int multiple) {
        for (int i = width; i % multiple; ++i) y[i] = 0;
    }

    // Of term(y), which must keep zero zero.
    template <class Term>
    static ANYREEL_INLINE float sum(float* y, int width, const Term& term) {
        pad(y, width, 2 * S::kLanes);
        auto even = S::splat(0.f), odd = even;
        for (int i = 0; i < width; i += 2 * S::kLanes) {
            even = S::add(even, term(S::load(y + i)));
            odd = S::add(odd, term(S::load(y + i + S::kLanes)));
        }
        return sum_lanes<S>(S::add(even, odd));
    }

    static ANYREEL_INLINE void rotate(const AnyreelRowwise& p, int64_t row, float* y, float* turned) {
        const int width = int(p.width), dims = int(p.head_dim);
        for (int i = 0; i < width; i += 2) turned[i] = -y[i + 1], turned[i + 1] = y[i];
        for (int head = 0; head < width; head += dims) {
            float *__restrict const own = y + head, *__restrict const across = turned + head;
            each(p.cos, row, dims, [&](int i, float cos) { own[i] *= cos; });
            each(p.sin, row, dims, [&](int i, float sin) { own[i] += across[i] * sin; });
        }
    }

    // Both are x / (1 + e^-z): SiLU with z = x, and GELU's tanh form with a cubic.
    static ANYREEL_LEAF void activate(float* y, int width, bool is_gelu) {
        using Pair = Bundle<S, 2>;
        const auto linear = Pair::splat(-1.5957691216f), cubic = Pair::splat(-1.5957691216f * 0.044715f);
        pad(y, width, 2 * S::kLanes);
        for (int i = 0; i < width; i += 2 * S::kLanes) {
            const auto x = Pair::load(y + i);
            const auto minus_z = Pair::mul(x, is_gelu ? Pair::fma(Pair::mul(x, cubic), x, linear) : Pair::splat(-1.f));
            const auto power = exponential<Pair, 5>(Pair::min(Pair::splat(87.f), minus_z));
            unroll<2>([&](auto v) {
                S::store(y + i + v * S::kLanes, S::div(x.part[v], S::add(power.part[v], S::splat(1.f))));
            });
        }
    }
};

}  // namespace
}  // namespace anyreel
