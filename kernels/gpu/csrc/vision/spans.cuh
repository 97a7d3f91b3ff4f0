// The images among a sequence's tokens.

// The span that a position lies in, or null.
DEVICE const ImageSpan* image_at(const Sequence& sequence, u32 position) {
    for (u32 index = 0; index < sequence.image_count; index++) {
        if (position - sequence.images[index].start < sequence.images[index].len)
            return sequence.images + index;
    }
    return nullptr;
}
