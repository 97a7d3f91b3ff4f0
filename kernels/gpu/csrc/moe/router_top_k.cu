// Softmax top-k MoE routing for a step that the host plans: a warp for each token.
#include "moe/router.cuh"

KERNEL(router_top_k, 128, 1, RouteArgs) {
    pdl_begin();
    u32 token = blockIdx.x * 4 + WARP;
    if (token < args.tokens)
        route_token(args, token, args.counts);
}
