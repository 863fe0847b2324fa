#include "simd/avx512.h"

#include "attention/kernel.h"
#include "isa/isa.h"

namespace anyreel {

const AttentionOps kAvx512Attention = attention_ops<Float32<Avx512>>();
const InstructionSet kAvx512 = {"avx512", kHasAvx512, {&kAvx512Attention, &kAvx512Attention}};

}  // namespace anyreel
