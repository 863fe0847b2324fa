#include <algorithm>
#include <atomic>

#include "buffer.h"
#include "parallel.h"
#include "rowwise/ops.h"

namespace anyreel {
namespace {

constexpr int64_t kValuesPerTurn = 1 << 15;  // fewer take less time than waking a thread does

}  // namespace

void transform(const AnyreelRowwise& problem, TransformRows transform_rows) {
    const int64_t words = 2 * ceil_div(problem.width, kRowGroup) * kRowGroup;
    const int64_t turn = ceil_div(kValuesPerTurn, problem.width);
    const int64_t workers = std::min(problem.team.threads, ceil_div(problem.rows, turn));
    Buffer scratch;
    scratch.reserve(size_t(workers * words));
    std::atomic<int64_t> next{0};
    Team(problem.team).for_each(workers, [&](int64_t worker) {
        for (int64_t first; (first = next.fetch_add(turn)) < problem.rows;)
            transform_rows(problem, first, std::min(turn, problem.rows - first), scratch.data() + worker * words);
    });
}

}  // namespace anyreel
