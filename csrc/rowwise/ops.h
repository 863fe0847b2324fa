// What the scheduler of the row-wise kernel and the code of an instruction set know of each other.
#pragma once

#include "anyreel.h"

namespace anyreel {

// A row is worked on in whole groups of this many floats.
constexpr int kRowGroup = 64;

// Rows [first, first + count). `scratch` has room for two rows of floats, each in whole groups.
using TransformRows = void (*)(const AnyreelRowwise& problem, int64_t first, int64_t count, float* scratch);

// Throws std::bad_alloc.
void transform(const AnyreelRowwise& problem, TransformRows transform_rows);

}  // namespace anyreel
