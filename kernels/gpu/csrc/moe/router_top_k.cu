// Routing for a step that the host plans: a warp for each token.
#include "route.cuh"

KERNEL(128, 1, RouteArgs) {
    begin();
    u32 token = blockIdx.x * 4 + WARP;
    if (token < args.tokens) route_token(args, token, args.counts);
}
