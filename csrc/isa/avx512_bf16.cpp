#include "simd/avx512_bf16.h"

#include "attention/kernel.h"
#include "isa/isa.h"

namespace anyreel {

constexpr AttentionOps kAttention = attention_ops<Bfloat16Pairs<Avx512Bf16>>();
const InstructionSet kAvx512Bf16 = {"avx512_bf16", kHasAvx512Bf16, {&kAvx512Attention, &kAttention}, &kAvx512Floats};

}  // namespace anyreel
