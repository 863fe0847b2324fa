// What the scheduler of a linear layer and the code of an instruction set know of each other.
#pragma once

#include "anyreel.h"

namespace anyreel {

constexpr int kRotationBlock = ANYREEL_ROTATION_BLOCK;
// A panel is this many rows, interleaved a word at a time, so that they lie across the lanes.
constexpr int kPanelTokens = 16;
// Outputs are finished this many at a time: a cache line of floats.
constexpr int kOutputGroup = 16;
constexpr int kTaskOutputs = 12 * kOutputGroup;

// `scratch` has room for a row of floats, in whole blocks.
using RoundRow = void (*)(const AnyreelRounding& problem, int64_t row, float* scratch);

struct ProductOps {
    void (*pack)(const AnyreelProduct& problem, int64_t first_row, float* panel);
    // A panel's rows by a group of outputs.
    void (*multiply)(const AnyreelProduct& problem, int64_t first_row, const float* panel, int64_t first_output);
};

struct LinearOps {
    void (*pack)(const AnyreelLinear& problem, int64_t panel, float* packed);
    // Some panels by kTaskOutputs outputs. `sums` has room for all of those.
    void (*multiply)(const AnyreelLinear& problem, const float* packed, int64_t first_panel, int panels,
                     int64_t first_output, float* sums);
};

// These throw std::bad_alloc.
void round_rows(const AnyreelRounding& problem, RoundRow round_row);
void multiply(const AnyreelProduct& problem, const ProductOps& ops);
void multiply(const AnyreelLinear& problem, const LinearOps& ops);

}  // namespace anyreel
