// Q5_0 dequantization. An f16 scale, 32 fifth bits, and 16 bytes of codes.
#include "quant/codes.cuh"
#include "quant/nibbles.cuh"

template <class Out>
DEVICE void decode_codes(const u8* row, u32 group, Out& out) {
    const u8* block = block_of(row, group);
    u32 high[1];
    load_words<2>(high, block + 2);
    scale_nibbles<2>(out, block + 6, high[0], ZeroPoint{16, half_at(block)});
}
