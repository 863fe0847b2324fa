#include "attention/worker.h"

#include <algorithm>

#include "simd/compiler.h"

namespace anyreel {

constexpr int kTilesPerSubtotal = 32;
constexpr int kStepsPerClockRead = 16;

Worker::Worker(const AttentionOps& ops, const Layout& layout, int strips, int64_t max_runs)
    : ops_(ops), layout_(layout) {
    const int pieces = std::min(strips, kMaxTaskPieces);
    state_.reserve(size_t(strips) * layout.strip_words);
    runs_.resize(size_t(pieces * max_runs));
    cursors_.reserve(pieces);
}

void Worker::start(const Task& task) {
    head_ = task.head;
    cursors_.clear();
    float* state = state_.data();
    Run* runs = runs_.data();
    for (int i = 0; i < task.pieces; ++i) {
        const Piece& piece = head_->piece(task.first_piece + i);
        cursors_.push_back({piece, {state, piece.queries, false}, runs, head_->list_runs(piece, runs), 0});
        head_->begin(piece, cursors_.back().strips);
        state += int64_t(parts(piece.queries, ops_.strip_queries)) * layout_.strip_words;
        runs = cursors_.back().end;
    }
    choose(steps_[current_]);
}

// The piece that lags most goes next, so the pieces sweep the keys together and find those they share in the cache.
// A piece's tiles depend on its block alone, which keeps results independent of how the work was dealt.
void Worker::choose(Step& step) {
    Cursor* last = nullptr;
    for (Cursor& cursor : cursors_)
        if (cursor.run != cursor.end && (!last || cursor.run->begin < last->run->begin)) last = &cursor;

    int count = 0;
    while (last && last->run != last->end && count < layout_.tile_records) {
        Run& run = *last->run;
        const int taken = std::min(run.end - run.begin, layout_.tile_records - count);
        for (int i = 0; i < taken; ++i) step.tile.records[count + i] = head_->record(run.begin + i);
        count += taken;
        run.begin += taken;
        if (run.begin == run.end) ++last->run;
    }
    step.cursor = last;
    step.tile.count = count;
}

void Worker::advance(Clock::time_point deadline) {
    for (int done = 1; Cursor* cursor = steps_[current_].cursor; ++done) {
        const Tile& tile = steps_[current_].tile;
        current_ ^= 1;
        choose(steps_[current_]);
        ops_.attend(layout_, tile, steps_[current_].tile, cursor->strips);
        if (++cursor->tiles % kTilesPerSubtotal == 0) ops_.subtotal(layout_, cursor->strips);
        if (done % kStepsPerClockRead == 0 && Clock::now() >= deadline) return;
    }
    for (Cursor& cursor : cursors_) head_->finish(cursor.piece, cursor.strips);
    head_ = nullptr;
}

}  // namespace anyreel
