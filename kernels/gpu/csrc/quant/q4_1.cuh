// Q4_1 dequantization. An f16 scale and offset, and 16 bytes of codes.
#include "quant/codes.cuh"
#include "quant/nibbles.cuh"

template <class Out>
DEVICE void decode_codes(const u8* row, u32 group, Out& out) {
    const u8* block = block_of(row, group);
    scale_nibbles<4>(out, block + 4, 0, Offset{half_at(block), half_at(block + 2)});
}
