#include "simd/neon.h"

#include "attention/kernel.h"
#include "isa/isa.h"

namespace anyreel {

constexpr AttentionOps kAttention = attention_ops<Float32<Neon>>();
const InstructionSet kNeon = {"neon", kHasNeon, {&kAttention, &kAttention}};

}  // namespace anyreel
