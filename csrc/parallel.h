// Spreading work over threads. Nothing outlives a call, so concurrent callers and fork() need no care here.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "anyreel.h"

namespace anyreel {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Team {
    int threads;
    AnyreelParallel openmp;

    explicit Team(const AnyreelTeam& team) : threads(int(team.threads)), openmp(team.parallel) {}

    // Calls body(i), which must not throw, once for each i below count.
    template <class Body>
    void for_each(int64_t count, Body body) const {
        std::atomic<int64_t> next{0};
        auto drain = [&] {
            for (int64_t i; (i = next++) < count;) body(i);
        };
        if (threads == 1 || count <= 1) return drain();
        // Always the whole team: libgomp ends its idle threads whenever a smaller one is asked for.
        if (openmp) return openmp([](void* f) { (*static_cast<decltype(drain)*>(f))(); }, &drain, threads, 0);

        std::vector<std::thread> helpers;
        try {
            for (int64_t i = 1; i < std::min<int64_t>(threads, count); ++i) helpers.emplace_back(drain);
        } catch (const std::exception&) {
            // The system has no more threads to give. Those that did start share all the work.
        }
        drain();
        for (std::thread& helper : helpers) helper.join();
    }
};

}  // namespace anyreel
