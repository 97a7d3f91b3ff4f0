// An indexer's score, of either sign, as the 31 bits that radix_select.cuh orders.
DEVICE u32 ranking_key(float score) {
    return ordered(score) >> 1;
}
