// What the scheduler asks of an instruction set. Plain data only, because differently compiled files share it.
//
// A *word* is 32 bits, typed as float, that hold `pack` numbers: one fp32, two bf16 or four int8.
// A *record* holds `pack` keys: for each its words and *extras* (the bias first), then a value word for each dimension.
// A *tile* is a list of records from anywhere in a head, so short blocks add up to full tiles without a copy.
// A *strip* is as many queries as a product keeps in vector lanes, transposed, with their running softmax.
#pragma once

#include <stdint.h>

#include "anyreel.h"

namespace anyreel {

constexpr int kMaxTileRecords = 128;
constexpr int32_t kPaddingKey = -1;

struct Layout {
    int head_dim;
    int key_words;     // of one query or key
    int record_words;  // an odd number of cache lines, so that a column of values spreads over all cache sets
    int strip_words;
    int tile_records;
    float scale;
};

// One head of q, k or v. Strides count elements.
struct Rows {
    const char* data;
    int64_t row_stride, dim_stride;
    int dtype;
};

// Rows from all over a head.
struct Sample {
    static constexpr int kMaxRows = 256;
    int count;
    int32_t rows[kMaxRows];
};

// What a quantized format rounds in place of a head's x: (x - centre) * gain, channel by channel.
struct Calibration {
    struct {
        float centre[ANYREEL_MAX_HEAD_DIM], gain[ANYREEL_MAX_HEAD_DIM];
    } q, k, v;
    float v_spread[ANYREEL_MAX_HEAD_DIM];  // 1 / v.gain
};

struct Tile {
    int count;
    const float* records[kMaxTileRecords];
};

// Consecutive strips whose queries all see the same keys.
struct Strips {
    float* state;
    int queries;
    bool has_subtotal;
};

// Where the results of consecutive queries go. Strides count elements.
struct Results {
    char* out;
    float* lse;  // may be null
    int64_t out_stride, lse_stride;
    int dtype;
};

struct AttentionOps {
    int pack, strip_queries;
    Layout (*layout)(int head_dim, float scale);
    // Null unless the format is quantized, and then so is the calibration that the others take.
    void (*calibrate)(const Layout&, const Rows& q, const Sample& queries, const Rows& k, const Rows& v,
                      const Sample& keys, Calibration&);
    // `rows` names the row of k and v, or kPaddingKey, for each key of `count` records. `bias` may be null.
    void (*pack_keys)(const Layout&, const Calibration*, const Rows& k, const Rows& v, const float* bias,
                      const int32_t* rows, int count, float* records);
    // Takes the queries at `first` and after, or those that `rows` (which may be null) lists there.
    void (*begin)(const Layout&, const Calibration*, const Rows& q, const int32_t* rows, int first, Strips&);
    // Attends to `tile`, and meanwhile fetches `next` into the cache.
    void (*attend)(const Layout&, const Tile& tile, const Tile& next, Strips&);
    // Sets the running sums aside and starts them again, so that rounding does not grow with the number of keys.
    void (*subtotal)(const Layout&, Strips&);
    void (*finish)(const Layout&, const Calibration*, Strips&, const Results&);
    double (*peak_loop)(int64_t iterations);  // null if the format is quantized
};

}  // namespace anyreel
