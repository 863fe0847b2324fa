// One thread's task in progress. It can stop after any tile and go on later, on any thread.
#pragma once

#include <chrono>
#include <vector>

#include "attention/head.h"
#include "buffer.h"

namespace anyreel {

using Clock = std::chrono::steady_clock;

class Worker {
public:
    // Allocates all that tasks of `strips` strips need, so that nothing can fail inside a thread.
    Worker(const AttentionOps& ops, const Layout& layout, int strips, int64_t max_runs);

    bool busy() const { return head_ != nullptr; }
    void start(const Task& task);
    // Does at least one tile, then goes on until the task is done or the deadline has passed.
    void advance(Clock::time_point deadline);

private:
    // A piece and the keys that it has yet to see.
    struct Cursor {
        Piece piece;
        Strips strips;
        Run *run, *end;
        int tiles;
    };

    struct Step {
        Cursor* cursor;  // null after the last
        Tile tile;
    };

    void choose(Step& step);

    const AttentionOps& ops_;
    const Layout& layout_;
    Buffer state_;
    std::vector<Run> runs_;
    std::vector<Cursor> cursors_;
    const Head* head_ = nullptr;
    Step steps_[2];
    int current_ = 0;
};

}  // namespace anyreel
