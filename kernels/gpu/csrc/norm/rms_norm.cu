// RMSNorm, fused with the MoE combine and residual add. A block for each token adds the experts' results to the
// residual (with COMBINE), then takes its norm (with a weight). A thread handles VECTOR columns at a time.
#include "platform/vector.cuh"

// Sums in routing order, wherever each expert ran. Loads are issued eight at a time, as they are mostly latency.
DEVICE Values mixture(const Combine& from, const Routed* routes, bool on_cpu, u32 width, u32 col) {
    Values sum = {};
    Values shared = load_bf16((from.shared ? from.shared : from.results) + (u64)blockIdx.x * width + col);
    for (u32 first = 0; first < from.top_k; first += 8) {
        Values results[8];
        Routed chosen[8];
        UNROLL
        for (int i = 0; i < 8; i++) {
            u32 rank = min(first + i, from.top_k - 1);
            chosen[i] = routes[rank];
            results[i] = load_bf16(from.results + ((u64)blockIdx.x * from.top_k + rank) * width + col);
        }
        if (on_cpu) {
            UNROLL
            for (int i = 0; i < 8; i++) {
                if (chosen[i].cpu_row != NONE)
                    results[i] = load_from_host(from.cpu_results + (u64)chosen[i].cpu_row * width + col);
            }
        }
        UNROLL
        for (int i = 0; i < 8; i++)
            add_scaled(sum, results[i], first + i < from.top_k ? chosen[i].weight : 0.0f);
    }
    if (from.shared)
        add_scaled(sum, shared, routes[from.top_k].weight);
    return sum;
}

KERNEL(rms_norm, 512, 1, NormArgs) {
    __shared__ Routed routes[MAX_TOP_K + 1];
    pdl_launch_next_op();
    const Combine& from = args.combine;
    u32 first = threadIdx.x * VECTOR;
    u32 stride = blockDim.x * VECTOR;
    float* residual = args.residual + (u64)blockIdx.x * args.width;
    Values weight = {};
    if (args.weight && first < args.width)
        weight = load_f32(args.weight + first);
    bool on_cpu = false;
    if (COMBINE) {
        // Routing ended two kernels ago or earlier.
        if (threadIdx.x < from.top_k) {
            routes[threadIdx.x] = from.routes[blockIdx.x * from.top_k + threadIdx.x];
            on_cpu = routes[threadIdx.x].cpu_row != NONE;
        }
        if (from.shared && threadIdx.x == blockDim.x - 1)
            routes[from.top_k].weight =
                from.shared_gate ? sigmoid(from.shared_gate[(u64)blockIdx.x * from.gate_stride]) : 1.0f;
        on_cpu = __syncthreads_count(on_cpu);
    }
    pdl_wait();
    if (on_cpu && from.flag) {
        if (threadIdx.x == 0)
            await_flag(from.flag, FLAG_IDLE);
        __syncthreads();
    }
    if (COMBINE && from.combined && blockIdx.x + threadIdx.x == 0)
        *from.combined = nanoseconds();

    Values held = {};
    float squares = 0;
    for (u32 col = first; col < args.width; col += stride) {
        Values x = load_f32(residual + col);
        if (COMBINE) {
            add_scaled(x, mixture(from, routes, on_cpu, args.width, col), from.scale);
            store(residual + col, x);
        }
        if (col == first)
            held = x;
        UNROLL
        for (int i = 0; i < VECTOR; i++)
            squares += x.at[i] * x.at[i];
    }
    if (!args.weight)
        return;
    float factor = rsqrtf(block_sum(squares) / args.width + args.eps);
    for (u32 col = first; col < args.width; col += stride) {
        if (col != first) {
            held = load_f32(residual + col);
            weight = load_f32(args.weight + col);
        }
        UNROLL
        for (int i = 0; i < VECTOR; i++)
            held.at[i] *= factor * weight.at[i];
        store(args.out + (u64)blockIdx.x * args.width + col, held);
    }
}
