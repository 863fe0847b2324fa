#include "simd/avx512.h"

#include "attention/kernel.h"
#include "convolution/kernel.h"
#include "isa/isa.h"
#include "linear/rounding.h"
#include "rowwise/kernel.h"

namespace anyreel {

const AttentionOps kAvx512Attention = attention_ops<Float32<Avx512>>();
const FloatOps kAvx512Floats = {convolution_ops<Avx512>(), Rowwise<Avx512>::transform, round_row<Avx512>, {}};
const InstructionSet kAvx512 = {"avx512", kHasAvx512, {&kAvx512Attention, &kAvx512Attention}, &kAvx512Floats};

}  // namespace anyreel
