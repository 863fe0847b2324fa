#pragma once

#include "simd/avx512.h"

namespace anyreel {
namespace {

// simd/avx2_int8.h explains the members. vpdpbusd takes its first factors as unsigned.
struct Avx512Vnni : Avx512 {
#ifdef __GNUC__  // GCC copies a sum of any other type into and out of every vpdpbusd
    typedef int Ints __attribute__((vector_size(64)));
#else
    using Ints = __m512i;
#endif
    static constexpr int kRows = 4, kQueryOffset = 128, kWeightLevels = 255;

    static Ints as_ints(Vec a) { return Ints(_mm512_castps_si512(a)); }
    static Ints splat_ints(int x) { return Ints(_mm512_set1_epi32(x)); }
    static Vec to_floats(Ints a) { return _mm512_cvtepi32_ps(__m512i(a)); }
    static Ints dot_values(Ints weights, Ints values, Ints sum) { return dot_keys(weights, values, sum); }

    static Ints dot_keys(Ints queries, Ints key, Ints sum) {
        return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(queries), __m512i(key)));
    }

    static Vec round_to_bytes(const Vec (&x)[4]) {
        const auto low = _mm512_or_si512(_mm512_cvtps_epi32(x[0]), _mm512_slli_epi32(_mm512_cvtps_epi32(x[1]), 8));
        const auto high = _mm512_or_si512(_mm512_cvtps_epi32(x[2]), _mm512_slli_epi32(_mm512_cvtps_epi32(x[3]), 8));
        return _mm512_castsi512_ps(_mm512_or_si512(low, _mm512_slli_epi32(high, 16)));
    }
};

}  // namespace
}  // namespace anyreel
