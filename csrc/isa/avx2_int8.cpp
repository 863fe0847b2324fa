#include "simd/avx2_int8.h"

#include "attention/kernel.h"
#include "isa/isa.h"
#include "linear/product.h"

namespace anyreel {

const Int8Extension kAvx2Int8 = {"avx2", kHasAvx2, kHasAvx2 | kHasAvx512 | kHasAvx512Bf16,
                                 attention_ops<Int8<Avx2Int8>>(), product_ops<Avx2Int8>()};

}  // namespace anyreel
