#include "simd/avx2.h"

#include "attention/kernel.h"
#include "isa/isa.h"

namespace anyreel {

constexpr AttentionOps kAttention = attention_ops<Float32<Avx2>>();
const InstructionSet kAvx2 = {"avx2", kHasAvx2, {&kAttention, &kAttention}};

}  // namespace anyreel
