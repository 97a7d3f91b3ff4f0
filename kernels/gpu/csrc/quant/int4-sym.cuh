// Symmetric INT4 dequantization. A bf16 scale, and 16 bytes of codes.
#include "quant/codes.cuh"
#include "quant/nibbles.cuh"

template <class Out>
DEVICE void decode_codes(const u8* row, u32 group, Out& out) {
    const u8* block = block_of(row, group);
    scale_nibbles<2>(out, block + 2, 0, ZeroPoint{8, low_value(*(const unsigned short*)block)});
}
