#pragma once

#include <stdint.h>

#include "simd/x86.h"

namespace anyreel {
namespace {

// simd/avx2.h explains the members.
struct Avx512 : X86 {
    using Vec = __m512;
    static constexpr int kLanes = 16;
    // 24 sums, 4 operands and a broadcast in 32 registers; 10 loads for 24 multiply-adds.
    static constexpr int kRows = 6, kVectors = 4;
    static constexpr int kTileBytes = 208 << 10;

    static Vec load(const float* p) { return _mm512_loadu_ps(p); }
    static void store(float* p, Vec a) { _mm512_storeu_ps(p, a); }
    static Vec splat(float x) { return _mm512_set1_ps(x); }
    static Vec add(Vec a, Vec b) { return _mm512_add_ps(a, b); }
    static Vec sub(Vec a, Vec b) { return _mm512_sub_ps(a, b); }
    static Vec mul(Vec a, Vec b) { return _mm512_mul_ps(a, b); }
    static Vec div(Vec a, Vec b) { return _mm512_div_ps(a, b); }
    static Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
    static Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
    static Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
    static Vec to_exponent(Vec a) { return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23)); }
    static void zip(Vec a, Vec b, Vec& first, Vec& second) {
        static constexpr int32_t kOrder[32] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                               8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
        first = _mm512_permutex2var_ps(a, _mm512_loadu_si512(kOrder), b);
        second = _mm512_permutex2var_ps(a, _mm512_loadu_si512(kOrder + 16), b);
    }
};

}  // namespace
}  // namespace anyreel
