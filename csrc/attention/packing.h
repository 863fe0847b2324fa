// The layout of records and strips (see ops.h), and the way into and out of it.
#pragma once

#include <float.h>
#include <math.h>

#include "attention/formats.h"
#include "simd/math.h"

namespace anyreel {
namespace {

constexpr int kLineWords = 16;

template <class F>
constexpr int kStripQueries = F::Simd::kLanes * F::Simd::kVectors;

// Both products reread a panel of this many rows (queries' words, or weights) for every block of their result.
// At 16 KiB it stays in a 32 KiB first-level cache while everything else streams by.
template <class F>
constexpr int kPanelRows = (16 << 10) / (kStripQueries<F> * int(sizeof(float)));

template <class F>
constexpr int kTileRecords = smaller(kPanelRows<F>, F::kTileKeys / F::kPack);

// Every row of a strip has a lane for each query. The last strip of a block has only the vectors that it needs.
template <class F>
struct Strip {
    static constexpr int kLanes = F::Simd::kLanes;

    int first, queries, vectors, width;
    float* words;     // [key_words] rows and the format's extras, padded to whole squares
    float* sums;      // [head_dim] rows of weighted values, then one of weights
    float* largest;   // one row: the score that `sums` are relative to
    float* subtotal;  // an earlier `sums` and `largest`

    Strip(const Layout& layout, const Strips& strips, int index)
        : first(index * kStripQueries<F>),
          queries(smaller(strips.queries - first, kStripQueries<F>)),
          vectors(parts(queries, kLanes)),
          width(vectors * kLanes),
          words(strips.state + int64_t(index) * layout.strip_words),
          sums(words + word_rows(layout.key_words) * width),
          largest(sums + (layout.head_dim + 1) * width),
          subtotal(largest + width) {}

    static int count(const Strips& strips) { return parts(strips.queries, kStripQueries<F>); }

    static int word_rows(int key_words) { return parts(key_words + F::kQueryExtras, kLanes) * kLanes; }

    // finish() reads `sums` in whole squares, hence the last term.
    static int rows(int key_words, int head_dim) { return word_rows(key_words) + 2 * (head_dim + 2) + kLanes; }
};

template <class F>
Layout make_layout(int head_dim, float scale) {
    const int key_words = parts(head_dim, F::kPack);
    const int value_words = F::kQuantized ? key_words * F::kPack : head_dim;  // int8 reads them four at a time
    const int record_lines = parts(F::kPack * (key_words + F::kKeyExtras) + value_words, kLineWords) | 1;
    const int strip_words = Strip<F>::rows(key_words, head_dim) * kStripQueries<F>;
    const int fitting = F::Simd::kTileBytes / (record_lines * 64) / F::Simd::kRows * F::Simd::kRows;
    return {head_dim, key_words, record_lines * kLineWords, strip_words, smaller(kTileRecords<F>, fitting), scale};
}

template <class F>
ANYREEL_INLINE const float* key_of(const Layout& layout, const Tile& tile, unsigned key) {
    return tile.records[key / F::kPack] + key % F::kPack * (layout.key_words + F::kKeyExtras);
}

template <class F>
ANYREEL_INLINE int values_offset(const Layout& layout) {
    return F::kPack * (layout.key_words + F::kKeyExtras);
}

// One head's rows lie too far apart for hardware prefetchers, which stop at page boundaries.
constexpr int kRowsAhead = 8;

template <class F>
ANYREEL_INLINE void prefetch_row(const Rows& rows, int64_t row, int dims) {
    if (rows.dim_stride != 1) return;
    const int bytes = element_bytes(rows.dtype);
    for (int i = 0; i < dims * bytes; i += 64) F::Simd::prefetch(rows.data + row * rows.row_stride * bytes + i);
}

template <class F>
void pack_keys(const Layout& layout, [[maybe_unused]] const Calibration* calibration, const Rows& k, const Rows& v,
               const float* bias, const int32_t* rows, int count, float* records) {
    const int keys = count * F::kPack;
    for (int i = 0; i < keys; ++i) {
        if (i + kRowsAhead < keys && rows[i + kRowsAhead] != kPaddingKey) {
            prefetch_row<F>(k, rows[i + kRowsAhead], layout.head_dim);
            prefetch_row<F>(v, rows[i + kRowsAhead], layout.head_dim);
        }
        float* const record = records + int64_t(i / F::kPack) * layout.record_words;
        float* const key = record + i % F::kPack * (layout.key_words + F::kKeyExtras);
        float* const values = record + values_offset<F>(layout);
        if constexpr (F::kQuantized) {
            F::pack_key(layout, *calibration, k, v, bias, rows[i], i % F::kPack, key, values);
        } else {
            if (rows[i] == kPaddingKey) {
                memset(key, 0, layout.key_words * sizeof(float));
                key[layout.key_words] = -INFINITY;
            } else {
                F::pack_row(k, rows[i], layout.head_dim, key);
                key[layout.key_words] = bias ? bias[rows[i]] : 0.f;
            }
            if (i % F::kPack == 0) F::pack_values(v, rows + i, layout.head_dim, values);
        }
    }
}

// Rows on their way to or from a strip. The padding keeps them out of each other's cache sets.
constexpr int kStagedWords = ANYREEL_MAX_HEAD_DIM + kLineWords;

template <class F>
void begin(const Layout& layout, [[maybe_unused]] const Calibration* calibration, const Rows& q, const int32_t* rows,
           int first, Strips& strips) {
    using S = typename F::Simd;
    alignas(64) float staged[S::kLanes][kStagedWords];
    const auto row_of = [&](int query) { return rows ? rows[first + query] : first + query; };
    const int padded_words = Strip<F>::word_rows(layout.key_words);

    strips.has_subtotal = false;
    for (int index = 0; index < Strip<F>::count(strips); ++index) {
        const Strip<F> strip(layout, strips, index);
        for (int lane = 0; lane < strip.width; lane += S::kLanes) {
            for (int i = 0; i < S::kLanes; ++i) {
                const int query = strip.first + lane + i;
                if (query + kRowsAhead < strips.queries)
                    prefetch_row<F>(q, row_of(query + kRowsAhead), layout.head_dim);
                if (query < strips.queries) {
                    S::store(staged[i] + padded_words - S::kLanes, S::splat(0.f));
                    if constexpr (F::kQuantized)
                        F::pack_query(layout, *calibration, q, row_of(query), staged[i]);
                    else
                        F::pack_row(q, row_of(query), layout.head_dim, staged[i]);
                } else {
                    memset(staged[i], 0, padded_words * sizeof(float));
                }
            }
            for (int word = 0; word < padded_words; word += S::kLanes)
                transpose<S>(staged[0] + word, kStagedWords, strip.words + word * strip.width + lane, strip.width);
            // Finite, so that subtracting it from a score of -inf gives no NaN.
            S::store(strip.largest + lane, S::splat(-FLT_MAX));
        }
        memset(strip.sums, 0, (strip.largest - strip.sums) * sizeof(float));
    }
}

template <class F>
void add_subtotal(const Layout& layout, const Strip<F>& strip) {
    using S = typename F::Simd;
    const int sums_words = (layout.head_dim + 1) * strip.width;
    for (int lane = 0; lane < strip.width; lane += S::kLanes) {
        const auto growth = S::sub(S::load(strip.subtotal + sums_words + lane), S::load(strip.largest + lane));
        const auto factor = exponential<S, 5>(growth);
        for (int i = lane; i < sums_words; i += strip.width)
            S::store(strip.sums + i, S::fma(S::load(strip.subtotal + i), factor, S::load(strip.sums + i)));
    }
}

template <class F>
void subtotal(const Layout& layout, Strips& strips) {
    for (int index = 0; index < Strip<F>::count(strips); ++index) {
        const Strip<F> strip(layout, strips, index);
        if (strips.has_subtotal) add_subtotal(layout, strip);
        memcpy(strip.subtotal, strip.sums, (strip.subtotal - strip.sums) * sizeof(float));
        memset(strip.sums, 0, (strip.largest - strip.sums) * sizeof(float));
    }
    strips.has_subtotal = true;
}

template <class F>
void finish(const Layout& layout, [[maybe_unused]] const Calibration* calibration, Strips& strips,
            const Results& results) {
    using S = typename F::Simd;
    alignas(64) float staged[S::kLanes][kStagedWords];
    const Rows out = {results.out, results.out_stride, 1, results.dtype};

    for (int index = 0; index < Strip<F>::count(strips); ++index) {
        const Strip<F> strip(layout, strips, index);
        if (strips.has_subtotal) add_subtotal(layout, strip);
        for (int lane = 0; lane < strip.width; lane += S::kLanes) {
            for (int dim = 0; dim < layout.head_dim; dim += S::kLanes)
                transpose<S>(strip.sums + dim * strip.width + lane, strip.width, staged[0] + dim, kStagedWords);
            for (int i = 0; i < smaller(S::kLanes, strip.queries - lane); ++i) {
                const int64_t query = strip.first + lane + i;
                if (query + kRowsAhead < strips.queries) prefetch_row<F>(out, query + kRowsAhead, layout.head_dim);
                const float total = strip.sums[layout.head_dim * strip.width + lane + i];
                if constexpr (F::kQuantized) {
                    F::restore(*calibration, total, layout.head_dim, staged[i]);
                    strip.largest[lane + i] += strip.words[(layout.key_words + F::kLseShift) * strip.width + lane + i];
                }
                store_scaled_row(staged[i], total == 0 ? 0 : 1 / total, layout.head_dim, results.dtype,
                                 results.out + query * results.out_stride * element_bytes(results.dtype));
                if (results.lse)
                    results.lse[query * results.lse_stride] =
                        total == 0 ? -INFINITY : strip.largest[lane + i] + logf(total);
            }
        }
    }
}

}  // namespace
}  // namespace anyreel
