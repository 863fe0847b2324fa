#pragma once

#include "simd/avx2.h"

namespace anyreel {
namespace {

// Every instruction set for int8 adds these members. A lane of an operand holds four bytes, the first lowest.
struct Avx2Int8 : Avx2 {
    using Ints = __m256i;
    // One record's keys. The 8 sums leave registers for the intermediate products.
    static constexpr int kRows = 4;
    // What a query's bytes are raised by, and the largest weight. vpmaddubsw adds two products in 16 bits, and cannot
    // saturate while no factor exceeds 127.
    static constexpr int kQueryOffset = 0, kWeightLevels = 127;
    // Whether dot_values takes its first bytes as unsigned.
    static constexpr bool kUnsignedInputs = true;

    static Ints as_ints(Vec a) { return _mm256_castps_si256(a); }
    static Ints splat_ints(int x) { return _mm256_set1_epi32(x); }
    static Vec to_floats(Ints a) { return _mm256_cvtepi32_ps(a); }

    // sum + the four products of each lane. Weights are never negative.
    static Ints dot_values(Ints weights, Ints values, Ints sum) {
        return _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(weights, values), _mm256_set1_epi16(1)));
    }

    // Moving the signs to the key keeps all 8 bits of the queries, where an offset would leave room for 7.
    static Ints dot_keys(Ints queries, Ints key, Ints sum) {
        return dot_values(_mm256_abs_epi8(queries), _mm256_sign_epi8(key, queries), sum);
    }

    // Rounds numbers from 0 to kWeightLevels.
    static Vec round_to_bytes(const Vec (&x)[4]) {
        const Ints low = _mm256_or_si256(_mm256_cvtps_epi32(x[0]), _mm256_slli_epi32(_mm256_cvtps_epi32(x[1]), 8));
        const Ints high = _mm256_or_si256(_mm256_cvtps_epi32(x[2]), _mm256_slli_epi32(_mm256_cvtps_epi32(x[3]), 8));
        return _mm256_castsi256_ps(_mm256_or_si256(low, _mm256_slli_epi32(high, 16)));
    }
};

}  // namespace
}  // namespace anyreel
