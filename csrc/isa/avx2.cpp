#include "simd/avx2.h"

#include "attention/kernel.h"
#include "convolution/kernel.h"
#include "isa/isa.h"
#include "linear/floats.h"
#include "linear/rounding.h"
#include "rowwise/kernel.h"

namespace anyreel {

constexpr AttentionOps kAttention = attention_ops<Float32<Avx2>>();
constexpr FloatOps kFloats = {convolution_ops<Avx2>(), Rowwise<Avx2>::transform, round_row<Avx2>, linear_ops<Avx2>()};
const InstructionSet kAvx2 = {"avx2", kHasAvx2, {&kAttention, &kAttention}, &kFloats};

}  // namespace anyreel
