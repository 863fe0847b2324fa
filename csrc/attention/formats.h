// The number formats that the two products can run in. A new precision is a new format, as in int8.h.
#pragma once

#include "attention/ops.h"
#include "simd/convert.h"

namespace anyreel {
namespace {

// Takes fp32 or bf16 inputs.
template <class S>
struct Float32 {
    using Simd = S;
    using Vec = typename S::Vec;
    static constexpr bool kQuantized = false;
    static constexpr int kPack = 1, kExpDegree = 5, kTileKeys = kMaxTileRecords, kQueryExtras = 0, kKeyExtras = 1;

    static Vec multiply_add(Vec a, Vec b, Vec sum) { return S::fma(a, b, sum); }

    // The softmax weights of a record's keys, as words.
    static Vec pack_weights(const Vec (&weights)[kPack]) { return weights[0]; }

    // A query or a key: neighbouring dimensions share a word.
    static void pack_row(const Rows& from, int64_t row, int dims, float* words) {
        const int64_t start = row * from.row_stride;
        if (from.dtype == ANYREEL_BFLOAT16)
            widen_row(reinterpret_cast<const Bf16*>(from.data) + start, from.dim_stride, dims, words);
        else
            widen_row(reinterpret_cast<const float*>(from.data) + start, from.dim_stride, dims, words);
    }

    // A record's values: its keys share a word.
    static void pack_values(const Rows& from, const int32_t* rows, int dims, float* words) {
        pack_row(from, rows[0], dims, words);
    }
};

// Takes bf16 inputs. Weights are rounded to bf16, as SDPA's are, which hides the error of a cubic exponential.
template <class S>
struct Bfloat16Pairs {
    using Simd = S;
    using Vec = typename S::Vec;
    static constexpr bool kQuantized = false;
    static constexpr int kPack = 2, kExpDegree = 3, kTileKeys = kMaxTileRecords, kQueryExtras = 0, kKeyExtras = 1;

    static Vec multiply_add(Vec a, Vec b, Vec sum) { return S::dot_pairs(a, b, sum); }

    static Vec pack_weights(const Vec (&weights)[kPack]) { return S::round_to_pairs(weights[0], weights[1]); }

    static void pack_row(const Rows& from, int64_t row, int dims, float* words) {
        const Bf16* source = start_of(from, row);
        const int64_t stride = from.dim_stride;
        if (stride == 1)
            memcpy(words, source, dims / 2 * sizeof(float));
        else
            for (int i = 0; i < dims / 2; ++i) put(source[2 * i * stride], source[(2 * i + 1) * stride], words + i);
        if (dims % 2) put(source[(dims - 1) * stride], 0, words + dims / 2);
    }

    static void pack_values(const Rows& from, const int32_t* rows, int dims, float* __restrict words) {
        const bool padded = rows[1] == kPaddingKey;
        const Bf16 *first = start_of(from, rows[0]), *second = padded ? first : start_of(from, rows[1]);
        const int64_t stride = from.dim_stride;
        if (stride == 1 && !padded)
            for (int i = 0; i < dims; ++i) put(first[i], second[i], words + i);
        else
            for (int i = 0; i < dims; ++i) put(first[i * stride], padded ? 0 : second[i * stride], words + i);
    }

private:
    static const Bf16* start_of(const Rows& from, int64_t row) {
        return reinterpret_cast<const Bf16*>(from.data) + row * from.row_stride;
    }

    static void put(uint32_t first, uint32_t second, float* word) {
        const uint32_t bits = first | second << 16;
        memcpy(word, &bits, sizeof bits);
    }
};

}  // namespace
}  // namespace anyreel
