#include "simd/neon_dot.h"

#include "attention/kernel.h"
#include "isa/isa.h"
#include "linear/product.h"

namespace anyreel {

const Int8Extension kNeonDot = {"neon_dot", kHasNeonDot, kHasNeon, attention_ops<Int8<NeonDot>>(),
                                product_ops<NeonDot>()};

}  // namespace anyreel
