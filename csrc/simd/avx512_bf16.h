#pragma once

#include "simd/avx512.h"

namespace anyreel {
namespace {

// Here a lane may hold two bf16 values, the first in its low half.
struct Avx512Bf16 : Avx512 {
    // sum + a.first * b.first + a.second * b.second
    static Vec dot_pairs(Vec a, Vec b, Vec sum) {
        return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_castps_si512(a), (__m512bh)_mm512_castps_si512(b));
    }

    static Vec round_to_pairs(Vec first, Vec second) {
        static constexpr int16_t kOrder[32] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                               8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
        const __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(second, first);
        return _mm512_castsi512_ps(_mm512_permutexvar_epi16(_mm512_loadu_si512(kOrder), halves));
    }
};

}  // namespace
}  // namespace anyreel
