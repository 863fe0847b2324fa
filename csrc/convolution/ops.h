// What the scheduler of a convolution and the code of an instruction set know of each other.
//
// The method is Winograd's F(4x4, 3x3). A tile of 4x4 outputs needs 6x6 inputs. Those, and the kernel, are each mixed
// into 36 points. One matrix product over the channels at each point, mixed back, gives the tile: 36 multiplications
// in place of 144.
#pragma once

#include "anyreel.h"

namespace anyreel {

constexpr int kTileSide = 4, kPoints = 36;
constexpr int kChannelGroup = ANYREEL_CHANNEL_GROUP;

// Some of a problem's output channels. The windows' channels are numbered through, as if there were one window.
struct Slab {
    const AnyreelConvolution& problem;
    int first_output, outputs;
    int channels, chunk;  // all of the windows' channels, and the most that are multiplied at once
    int64_t tiles_across;
    float* kernels;  // [chunk][point][panel of outputs][channel][output]
};

struct ConvolutionOps {
    int block_tiles;  // a task is quickest with a multiple of this
    // Fills `slab.kernels` for the group of channels that starts at `channel`.
    void (*mix_kernels)(const Slab& slab, int channel);
    // `scratch` has room for kPoints * tiles * (slab.chunk + slab.outputs) floats.
    void (*convolve)(const Slab& slab, int64_t first_tile, int tiles, float* scratch);
};

// Throws std::bad_alloc.
void convolve(const AnyreelConvolution& problem, const ConvolutionOps& ops);

}  // namespace anyreel
