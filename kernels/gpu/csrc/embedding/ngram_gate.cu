// The n-gram embedding's gate. A block for each stream of each token: adds the gated value to it, and leaves the
// convolution's input.
#include "platform/vector.cuh"

KERNEL(ngram_gate, 1024, 1, NgramGateArgs) {
    pdl_begin();
    u32 width = args.width;
    u32 channels = gridDim.y * width;
    u32 base = blockIdx.y * width;
    const float* key = args.input + (u64)blockIdx.x * (channels + width) + base;
    const float* value = key - base + channels;
    u64 start = (u64)blockIdx.x * channels + base;
    float keys = 0;
    float queries = 0;
    float values = 0;
    float score = 0;
    for (u32 col = threadIdx.x * VECTOR; col < width; col += blockDim.x * VECTOR) {
        Values k = load_f32(key + col);
        Values q = load_f32(args.streams + start + col);
        Values v = load_f32(value + col);
        keys += dot(k, k);
        queries += dot(q, q);
        values += dot(v, v);
        score += dot(times(k, load_f32(args.key_norm + base + col)), times(q, load_f32(args.query_norm + base + col)));
    }
    auto factor = [&](float squares) { return rsqrtf(squares / width + args.eps); };
    score = block_sum(score) * rsqrtf((float)width);
    score *= factor(block_sum(keys));
    score *= factor(block_sum(queries));
    float size = fmaxf(fabsf(score), 1e-6f);
    float root = size * rsqrtf(size);
    float gate = sigmoid(score > 0 ? root : score < 0 ? -root : score);
    float normalizer = gate * factor(gate * gate * block_sum(values));
    for (u32 col = threadIdx.x * VECTOR; col < width; col += blockDim.x * VECTOR) {
        Values stream = load_f32(args.streams + start + col);
        Values v = load_f32(value + col);
        store(args.normed + start + col, times(v, load_f32(args.conv_norm + base + col), normalizer));
        add_scaled(stream, v, gate);
        store(args.streams + start + col, stream);
    }
}
