#include "simd/neon.h"

#include "attention/kernel.h"
#include "convolution/kernel.h"
#include "isa/isa.h"
#include "linear/rounding.h"
#include "rowwise/kernel.h"

namespace anyreel {

constexpr AttentionOps kAttention = attention_ops<Float32<Neon>>();
constexpr FloatOps kFloats = {convolution_ops<Neon>(), Rowwise<Neon>::transform, round_row<Neon>, {}};
const InstructionSet kNeon = {"neon", kHasNeon, {&kAttention, &kAttention}, &kFloats};

}  // namespace anyreel
