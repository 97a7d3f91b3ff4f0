// The sampler's first pass, which the whole device shares: a warp summarizes each part of a row of logits. It also
// applies penalties and biases in place, and leaves the model's own logit in each adjustment.
#include "sampling/sampler.cuh"

constexpr u32 THREADS = 256;

DEVICE void adjust_logits(const SampleRequest& request, float* logits, u32 first, u32 count) {
    __syncthreads();
    for (u32 i = threadIdx.x; i < request.adjustment_count; i += THREADS) {
        LogitAdjustment& adjustment = request.adjustments[i];
        if (adjustment.id - first >= count)
            continue;
        float logit = logits[adjustment.id];
        float adjusted = (logit > 0 ? logit / adjustment.penalty : logit * adjustment.penalty) + adjustment.bias;
        logits[adjustment.id] = fminf(fmaxf(adjusted, -MAX_ADJUSTED_LOGIT), MAX_ADJUSTED_LOGIT);
        adjustment.penalty = logit;
    }
    __syncthreads();
}

KERNEL(sampler_partials, THREADS, 1, SampleArgs) {
    SampleRequest request = args.sample_requests[blockIdx.y];
    float* logits = args.logits + (u64)blockIdx.y * args.width;
    u32 first_part = blockIdx.x * THREADS / 32;
    u32 part = first_part + WARP;
    pdl_begin();

    Summary summary = {0, NEGATIVE_INFINITY, 0, NEGATIVE_INFINITY, NEGATIVE_INFINITY, 0};
    for_each_in_part(args, logits, part, args.width, [&](float logit, u32 id) {
        summary.largest = fmaxf(summary.largest, logit);
        if (id < args.vocabulary)
            summary.largest_unpadded = fmaxf(summary.largest_unpadded, logit);
    });
    summary.largest = warp_max(summary.largest);
    summary.largest_unpadded = warp_max(summary.largest_unpadded);
    // An infinite logit times 0 is NaN, which then reaches the log-probability.
    for_each_in_part(args, logits, part, args.width,
                     [&](float logit, u32) { summary.mass += __expf(logit - summary.largest) + 0.0f * logit; });
    summary.mass = warp_sum(summary.mass);

    if (request.forced == NONE) {
        if (request.adjustment_count)
            adjust_logits(request, logits, first_part * args.part_length, THREADS / 32 * args.part_length);
        for_each_in_part(args, logits, part, args.vocabulary, [&](float logit, u32 id) {
            if (!is_allowed(request.allowed, id))
                return;
            summary.largest_processed = fmaxf(summary.largest_processed, logit);
            summary.best = max(summary.best, gumbel_score(request, logit, id));
        });
        summary.largest_processed = warp_max(summary.largest_processed);
        summary.best = warp_max(summary.best);
    }
    if (request.forced == NONE && request.temperature > 0 && request.top_p < 1) {
        for_each_in_part(args, logits, part, args.vocabulary, [&](float logit, u32 id) {
            if (is_allowed(request.allowed, id))
                summary.tempered_mass += tempered_weight(request, logit, summary.largest_processed);
        });
        summary.tempered_mass = warp_sum(summary.tempered_mass);
    }
    if (LANE == 0 && part < args.parts)
        args.summaries[blockIdx.y * args.parts + part] = summary;
}
