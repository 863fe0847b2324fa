// What the scheduler asks of an instruction set. Plain data only, because differently compiled files share it.
//
// A *word* is 32 bits, typed as float, that hold `pack` numbers: one fp32 or two bf16.
// A *record* holds `pack` keys: for each its words and its bias, then their values with a word for each dimension.
// A *tile* is a list of records from anywhere in a head, so short blocks add up to full tiles without a copy.
// A *strip* is as many queries as a product keeps in vector lanes, transposed, with their running softmax.
#pragma once

#include <stdint.h>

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
    // `rows` names the row of k and v, or kPaddingKey, for each key of `count` records. `bias` may be null.
    void (*pack_keys)(const Layout&, const Rows& k, const Rows& v, const float* bias, const int32_t* rows, int count,
                      float* records);
    // Takes the queries at `first` and after, or those that `rows` (which may be null) lists there.
    void (*begin)(const Layout&, const Rows& q, const int32_t* rows, int first, Strips&);
    // Attends to `tile`, and meanwhile fetches `next` into the cache.
    void (*attend)(const Layout&, const Tile& tile, const Tile& next, Strips&);
    // Sets the running sums aside and starts them again, so that rounding does not grow with the number of keys.
    void (*subtotal)(const Layout&, Strips&);
    void (*finish)(const Layout&, Strips&, const Results&);
    double (*peak_loop)(int64_t iterations);
};

}  // namespace anyreel
