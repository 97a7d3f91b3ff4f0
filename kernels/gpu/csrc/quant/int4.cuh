// INT4 dequantization with zero points. An f32 scale whose lowest four bits are the zero point, then 16 bytes of codes
// for each group.
#include "quant/codes.cuh"
#include "quant/nibbles.cuh"

template <class Out>
DEVICE void decode_codes(const u8* row, u32 group, Out& out) {
    const u8* block = block_of(row, group);
    u32 header = *(const u32*)block;
    float zero = byte_value(header & 15, 0, 0);
    scale_nibbles<4, true>(out, block + 4 + group % GROUPS * 16, 0, ZeroPoint{zero, __uint_as_float(header & ~15u)});
}
