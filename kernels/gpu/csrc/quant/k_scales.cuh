// The 6-bit scales of k-quants.

// The scale and offset of a group of Q4_K or Q5_K. A block starts with two f16 factors, then 6-bit values in 12 bytes.
DEVICE void group_factors(const u8* block, u32 group, float& scale, float& offset) {
    u32 head[4];
    load_words<16>(head, block);
    bool late = group % 8 >= 4;
    u32 scales = late ? byte_fields<4>(head[3], 0) | byte_fields<2>(head[1], 6) << 4 : byte_fields<6>(head[1], 0);
    u32 offsets = late ? byte_fields<4>(head[3], 4) | byte_fields<2>(head[2], 6) << 4 : byte_fields<6>(head[2], 0);
    scale = half_value(head[0] & 0xffff) * byte_value(scales, group % 4, 0);
    offset = -half_value(head[0] >> 16) * byte_value(offsets, group % 4, 0);
}
