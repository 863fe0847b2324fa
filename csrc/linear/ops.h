// What the scheduler of an int8 linear layer and the code of an instruction set know of each other.
#pragma once

#include "anyreel.h"

namespace anyreel {

constexpr int kRotationBlock = ANYREEL_ROTATION_BLOCK;
// A panel is this many rows, interleaved four bytes at a time, so that they lie across the lanes.
constexpr int kPanelTokens = 16;
// Outputs are finished this many at a time: a cache line of floats.
constexpr int kOutputGroup = 16;

// `scratch` has room for a row of floats, in whole blocks.
using RoundRow = void (*)(const AnyreelRounding& problem, int64_t row, float* scratch);

struct ProductOps {
    void (*pack)(const AnyreelProduct& problem, int64_t first_row, float* panel);
    // A panel's rows by a group of outputs.
    void (*multiply)(const AnyreelProduct& problem, int64_t first_row, const float* panel, int64_t first_output);
};

// These throw std::bad_alloc.
void round_rows(const AnyreelRounding& problem, RoundRow round_row);
void multiply(const AnyreelProduct& problem, const ProductOps& ops);

}  // namespace anyreel
