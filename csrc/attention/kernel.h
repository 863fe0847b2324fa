// Flash attention of strips against one tile, for any format F.
//
// Queries lie across the vector lanes while keys and values are broadcast one word at a time. So the softmax needs no
// reduction across lanes, a query's result does not depend on its neighbours, and keys may lie anywhere.
#pragma once

#include "attention/packing.h"

namespace anyreel {
namespace {

// Both products reread a panel of this many rows (queries' words, or weights) for every kRows rows of their result.
// At 16 KiB it stays in a 32 KiB first-level cache while everything else streams by.
template <class F>
constexpr int kPanelRows = (16 << 10) / (kStripQueries<F> * int(sizeof(float)));

template <class F>
constexpr int kTileRecords = smaller(kPanelRows<F>, kMaxTileRecords);

// sums[row] = the sum over steps of word(step, row) * panel[step]. Nearly all the time goes here.
template <class F, int Rows, int Vectors, class Word>
ANYREEL_INLINE void multiply(const float* panel, int64_t steps, const Word& word, typename F::Vec (&sums)[Rows][Vectors]) {
    using S = typename F::Simd;
    unroll<Rows>([&](auto row) { unroll<Vectors>([&](auto v) { sums[row][v] = S::splat(0.f); }); });
    ANYREEL_UNROLL_TWICE
    for (int64_t step = 0; step < steps; ++step, panel += Vectors * S::kLanes) {
        typename F::Vec operand[Vectors];
        unroll<Vectors>([&](auto v) { operand[v] = S::load(panel + v * S::kLanes); });
        unroll<Rows>([&](auto row) {
            const auto scalar = S::splat(word(step, row));
            unroll<Vectors>([&](auto v) { sums[row][v] = F::multiply_add(operand[v], scalar, sums[row][v]); });
        });
    }
}

// f(first, Constant<rows>()) over `total` rows. Parts are as even as can be: a short one would wait on latency.
template <class F, class Function>
ANYREEL_INLINE void for_row_blocks(int total, const Function& f) {
    const int blocks = parts(total, F::Simd::kRows), rows = total / blocks, longer = total % blocks;
    for (int block = 0, first = 0; block < blocks; ++block) {
        const int count = rows + (block < longer);
        with_constant<F::Simd::kRows>(count, [&](auto constant) { f(first, constant); });
        first += count;
    }
}

// Adds the part of the scores of keys [first_key, first_key + Rows) that comes from one panel of the queries' words.
template <class F, int Rows, int Vectors>
ANYREEL_LEAF void add_scores(const Layout& layout, const Tile& tile, int first_key, const float* queries, int first_word,
                             float* scores, float* largest) {
    using S = typename F::Simd;
    constexpr int kWidth = Vectors * S::kLanes;
    const int words = smaller(layout.key_words - first_word, kPanelRows<F>);
    const float* keys[Rows];
    unroll<Rows>([&](auto row) { keys[row] = key_of<F>(layout, tile, first_key + row) + first_word; });

    typename F::Vec sums[Rows][Vectors];
    multiply<F>(queries + first_word * kWidth, words, [&](int64_t step, auto row) { return keys[row][step]; }, sums);

    scores += first_key * kWidth;
    const auto scale = S::splat(layout.scale);
    const auto each = [&](const auto& f) { unroll<Rows>([&](auto row) { unroll<Vectors>([&](auto v) { f(row, v); }); }); };
    const auto at = [&](int row, int v) { return scores + row * kWidth + v * S::kLanes; };
    if (first_word > 0) each([&](auto row, auto v) { sums[row][v] = S::add(sums[row][v], S::load(at(row, v))); });
    if (first_word + words == layout.key_words) {
        unroll<Rows>([&](auto row) {
            const auto bias = S::splat(keys[row][words]);
            unroll<Vectors>([&](auto v) { sums[row][v] = S::fma(sums[row][v], scale, bias); });
        });
        unroll<Vectors>([&](auto v) {
            auto best = sums[0][v];
            unroll<Rows - 1>([&](auto row) { best = S::max(sums[row + 1][v], best); });
            S::store(largest + v * S::kLanes, S::max(best, S::load(largest + v * S::kLanes)));
        });
    }
    each([&](auto row, auto v) { S::store(at(row, v), sums[row][v]); });
}

// Turns scores into weights in place, and gives the factor that makes earlier sums relative to the new `largest`.
template <class F, int Vectors>
ANYREEL_LEAF void softmax(const Layout& layout, const Strip<F>& strip, int records, const float* largest, float* scores,
                          float* rescale) {
    using S = typename F::Simd;
    using Vec = typename F::Vec;
    constexpr int kWidth = Vectors * S::kLanes;
    Vec offset[Vectors], total[Vectors];
    unroll<Vectors>([&](auto v) {
        offset[v] = S::load(largest + v * S::kLanes);
        total[v] = S::splat(0.f);
    });
    for (int record = 0; record < records; ++record) {
        unroll<Vectors>([&](auto v) {
            Vec weights[F::kPack];
            unroll<F::kPack>([&](auto key) {
                const Vec score = S::load(scores + (record * F::kPack + key) * kWidth + v * S::kLanes);
                weights[key] = exp_nonpositive<S, F::kExpDegree>(S::sub(score, offset[v]));
                total[v] = S::add(total[v], weights[key]);
            });
            S::store(scores + record * kWidth + v * S::kLanes, F::pack_weights(weights));
        });
    }
    unroll<Vectors>([&](auto v) {
        const int lane = v * S::kLanes;
        float* const running = strip.sums + layout.head_dim * kWidth + lane;
        const Vec factor = exp_nonpositive<S, 5>(S::sub(S::load(strip.largest + lane), offset[v]));
        S::store(running, S::fma(S::load(running), factor, total[v]));
        S::store(strip.largest + lane, offset[v]);
        S::store(rescale + lane, factor);
    });
}

// Rescales Rows rows of `running`, and adds the weighted values that start at word `offset` of each record.
template <class F, int Rows, int Vectors>
ANYREEL_LEAF void add_values(const Tile& tile, int64_t offset, const float* weights, const float* rescale, float* running) {
    using S = typename F::Simd;
    typename F::Vec sums[Rows][Vectors];
    multiply<F>(weights, tile.count, [&](int64_t step, auto row) { return (tile.records[step] + offset)[row]; }, sums);
    unroll<Vectors>([&](auto v) {
        const auto factor = S::load(rescale + v * S::kLanes);
        unroll<Rows>([&](auto row) {
            float* const at = running + (row * Vectors + v) * S::kLanes;
            S::store(at, S::fma(S::load(at), factor, sums[row][v]));
        });
    });
}

// Fetches a tile in `turns` even shares. All at once would stall the core on its few outstanding misses.
template <class F>
struct Prefetcher {
    const Tile& tile;
    const int record_words, turns;
    int fetched = 0, credit = 0;

    void take_turn() {
        for (credit += tile.count; credit >= turns && fetched < tile.count; credit -= turns, ++fetched)
            for (int word = 0; word < record_words; word += kLineWords) F::Simd::prefetch(tile.records[fetched] + word);
    }
};

template <class F, int Vectors>
void attend_strip(const Layout& layout, const Tile& tile, const Strip<F>& strip, Prefetcher<F>& prefetcher) {
    constexpr int kWidth = Vectors * F::Simd::kLanes;
    alignas(64) float scores[kTileRecords<F> * F::kPack * kWidth], largest[kWidth], rescale[kWidth];
    memcpy(largest, strip.largest, sizeof largest);

    for (int word = 0; word < layout.key_words; word += kPanelRows<F>) {
        for_row_blocks<F>(tile.count * F::kPack, [&](int key, auto rows) {
            prefetcher.take_turn();
            add_scores<F, decltype(rows)::value, Vectors>(layout, tile, key, strip.words, word, scores, largest);
        });
    }
    softmax<F, Vectors>(layout, strip, tile.count, largest, scores, rescale);
    for_row_blocks<F>(layout.head_dim, [&](int dim, auto rows) {
        prefetcher.take_turn();
        add_values<F, decltype(rows)::value, Vectors>(tile, values_offset<F>(layout) + dim, scores, rescale,
                                                      strip.sums + dim * kWidth);
    });
}

template <class F>
void attend(const Layout& layout, const Tile& tile, const Tile& next, Strips& strips) {
    using S = typename F::Simd;
    [[maybe_unused]] const typename S::FlushDenormals flush{};
    const int products = parts(layout.key_words, kPanelRows<F>) * parts(tile.count * F::kPack, S::kRows) +
                         parts(layout.head_dim, S::kRows);
    Prefetcher<F> prefetcher{next, layout.record_words, products * Strip<F>::count(strips)};
    for (int index = 0; index < Strip<F>::count(strips); ++index) {
        const Strip<F> strip(layout, strips, index);
        with_constant<S::kVectors>(strip.vectors, [&](auto vectors) {
            attend_strip<F, decltype(vectors)::value>(layout, tile, strip, prefetcher);
        });
    }
}

// The multiply-adds of multiply() without its loads: the rate that attention is measured against.
template <class F>
ANYREEL_LEAF double peak_loop(int64_t iterations) {
    using S = typename F::Simd;
    constexpr int kSums = S::kRows * S::kVectors;
    volatile float opaque = 1.f / 1024;  // keeps the compiler from folding or merging the sums
    const auto operand = S::splat(opaque);
    typename F::Vec sums[kSums];
    unroll<kSums>([&](auto i) { sums[i] = S::splat(opaque); });
    for (int64_t step = 0; step < iterations; ++step)
        unroll<kSums>([&](auto i) { sums[i] = F::multiply_add(operand, operand, sums[i]); });
    unroll<kSums - 1>([&](auto i) { sums[0] = S::add(sums[0], sums[i + 1]); });
    float lanes[S::kLanes];
    S::store(lanes, sums[0]);
    for (float lane : lanes) opaque = lane;
    return 2.0 * F::kPack * S::kLanes * kSums * double(iterations);
}

template <class F>
constexpr AttentionOps attention_ops() {
    return {F::kPack, kStripQueries<F>, kTileRecords<F>, F::Simd::kL2Bytes, make_layout<F>, pack_keys<F>,
            begin<F>, attend<F>,        subtotal<F>,     finish<F>,         peak_loop<F>};
}

}  // namespace
}  // namespace anyreel
