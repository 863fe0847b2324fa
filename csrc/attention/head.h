// One head's share of a problem: where its keys are packed and how its queries are dealt into tasks.
#pragma once

#include <memory>
#include <vector>

#include "anyreel.h"
#include "attention/ops.h"

namespace anyreel {

constexpr int kMaxTaskPieces = 32;

// Consecutive queries of one query block.
struct Piece {
    static constexpr int kNoBlock = -1;
    int block, first, queries;
};

// Consecutive records.
struct Run {
    int begin, end;
};

class Head;

// The pieces that one thread takes through the keys together.
struct Task {
    const Head* head;
    int first_piece, pieces;
    int64_t cost;
};

class Head {
public:
    // Makes this object the head at `index` of batch * heads, and numbers its records.
    void assign(const AnyreelAttention& problem, const AttentionOps& ops, const Layout& layout, int64_t index);
    // Appends tasks of at most `strips` strips each, the costliest first.
    void deal(int strips, std::vector<Task>& tasks);

    int record_count() const { return int(key_rows_.size()) / ops_->pack; }
    void place(float* records) { records_ = records; }
    // For a quantized format, before anything is packed.
    void calibrate() const;
    void pack(Run run) const;
    const float* record(int index) const { return records_ + int64_t(index) * layout_->record_words; }

    const Piece& piece(int index) const { return pieces_[index]; }
    // Writes the records that `piece` sees, in ascending order, and returns the end. Needs room for max(1, width).
    Run* list_runs(const Piece& piece, Run* runs) const;
    void begin(const Piece& piece, Strips& strips) const;
    void finish(const Piece& piece, Strips& strips) const;

private:
    template <class T>
    const T* mine(const AnyreelPerHead& array) const;
    Rows mine(const AnyreelTokens& tokens) const;
    std::vector<Piece> query_blocks() const;

    const AnyreelAttention* problem_ = nullptr;
    const AttentionOps* ops_ = nullptr;
    const Layout* layout_ = nullptr;
    int64_t batch_ = 0, head_ = 0;
    std::vector<int32_t> key_rows_;   // for each key of each record
    std::vector<int32_t> record_at_;  // for each key position at which a block starts or ends
    std::vector<Piece> pieces_;
    std::unique_ptr<Calibration> calibration_;
    float* records_ = nullptr;
};

}  // namespace anyreel
