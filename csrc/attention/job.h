// One attention call. Heads go in waves: all threads pack a wave's keys, then share out its queries.
#pragma once

#include <atomic>
#include <vector>

#include "attention/worker.h"
#include "parallel.h"

namespace anyreel {

class AttentionJob {
public:
    AttentionJob(const AnyreelAttention& problem, const AttentionOps& ops);

    // Works for about `seconds` and says whether the job is done. Throws std::bad_alloc.
    bool run(double seconds);

private:
    void start_wave();
    void help_calibrate();
    void help_pack();
    bool wave_done() const;

    const AnyreelAttention problem_;
    const AttentionOps& ops_;
    const Layout layout_;
    Team team_;
    int task_strips_ = 1;
    int64_t next_head_ = 0, head_count_;
    std::vector<Head> wave_;
    Buffer records_;
    std::atomic<size_t> next_to_calibrate_{0}, calibrated_{0};
    int64_t chunks_per_head_ = 0;
    std::atomic<int64_t> next_chunk_{0}, packed_chunks_{0};
    std::vector<Task> tasks_;
    std::atomic<size_t> next_task_{0};
    std::vector<Worker> workers_;
};

}  // namespace anyreel
