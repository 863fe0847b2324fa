// The innermost loops of matrix products.
#pragma once

#include <stdint.h>
#include <string.h>

#include "simd/compiler.h"

namespace anyreel {
namespace {

// Rows x Vectors sums in registers, for a number format F.
template <class F, int Rows, int Vectors>
struct Block {
    using S = typename F::Simd;
    typename S::Vec sums[Rows][Vectors];

    // f(sum, row, vector)
    template <class Function>
    ANYREEL_INLINE void each(const Function& f) {
        unroll<Rows>([&](auto row) { unroll<Vectors>([&](auto v) { f(sums[row][v], row, v); }); });
    }

    ANYREEL_INLINE void clear() {
        each([](auto& sum, int, int) { sum = S::splat(0.f); });
    }

    // sums[row] += the sum over steps of word(step, row) * panel[step]
    template <class Word>
    ANYREEL_INLINE void add(const float* panel, int64_t steps, const Word& word) {
        ANYREEL_UNROLL_STEPS
        for (int64_t step = 0; step < steps; ++step, panel += Vectors * S::kLanes) {
            typename S::Vec operand[Vectors];
            unroll<Vectors>([&](auto v) { operand[v] = S::load(panel + v * S::kLanes); });
            unroll<Rows>([&](auto row) {
                const auto scalar = S::splat(word(step, row));
                unroll<Vectors>([&](auto v) { sums[row][v] = F::multiply_add(operand[v], scalar, sums[row][v]); });
            });
        }
    }

    template <class Word>
    ANYREEL_INLINE void multiply(const float* panel, int64_t steps, const Word& word) {
        clear();
        add(panel, steps, word);
    }

    template <class Pointer>
    static Pointer at(Pointer rows, int row, int v) {
        return rows + (row * Vectors + v) * S::kLanes;
    }
};

// The same for an instruction set S with 8-bit products. A word holds four bytes.
template <class S, int Vectors>
struct IntegerBlock {
    typename S::Ints sums[S::kRows][Vectors];

    // f(sum, row, vector)
    template <class Function>
    ANYREEL_INLINE void each(const Function& f) {
        unroll<S::kRows>([&](auto row) { unroll<Vectors>([&](auto v) { f(sums[row][v], row, v); }); });
    }

    // sums[row] += the sum over steps of panel[step] . *word(step, row)
    template <auto dot, class Word>
    ANYREEL_INLINE void multiply(const float* panel, int64_t steps, const Word& word) {
        for (int64_t step = 0; step < steps; ++step, panel += Vectors * S::kLanes) {
            typename S::Ints operand[Vectors];
            unroll<Vectors>([&](auto v) { operand[v] = S::as_ints(S::load(panel + v * S::kLanes)); });
            unroll<S::kRows>([&](auto row) {
                int32_t bits;
                memcpy(&bits, word(step, row), sizeof bits);
                const auto bytes = S::splat_ints(bits);
                unroll<Vectors>([&](auto v) { sums[row][v] = dot(operand[v], bytes, sums[row][v]); });
            });
        }
    }
};

}  // namespace
}  // namespace anyreel
