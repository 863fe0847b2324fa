#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace anyreel {

// Uninitialised floats that start on a cache line.
class Buffer {
public:
    float* data() const { return data_; }

    // Growing discards the contents. Throws std::bad_alloc.
    void reserve(size_t count) {
        if (count <= capacity_) return;
        constexpr size_t kHugePage = 2 << 20;
        const size_t bytes = count * sizeof(float), alignment = bytes >= 2 * kHugePage ? kHugePage : 64;
        *this = Buffer();
        storage_.reset(new char[bytes + alignment]);
        data_ = reinterpret_cast<float*>(storage_.get() + alignment - uintptr_t(storage_.get()) % alignment);
        capacity_ = count;
#ifdef MADV_HUGEPAGE
        // Sparse attention jumps around the packed keys, which small pages turn into TLB misses.
        if (alignment == kHugePage) madvise(data_, bytes, MADV_HUGEPAGE);
#endif
    }

private:
    std::unique_ptr<char[]> storage_;
    float* data_ = nullptr;
    size_t capacity_ = 0;
};

}  // namespace anyreel
