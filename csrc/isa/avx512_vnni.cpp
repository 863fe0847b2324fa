#include "simd/avx512_vnni.h"

#include "attention/kernel.h"
#include "isa/isa.h"

namespace anyreel {

const Int8Extension kAvx512Vnni = {"avx512_vnni", kHasAvx512Vnni, kHasAvx512 | kHasAvx512Bf16,
                                   attention_ops<Int8<Avx512Vnni>>(), {}};

}  // namespace anyreel
