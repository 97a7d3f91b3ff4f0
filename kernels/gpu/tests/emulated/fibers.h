// Runs a kernel on the CPU, with a fiber for each thread. cuda.h or amd.h adds what a vendor's compiler provides.
// Blocks run one at a time, and each wave as far as it can go, so a missing barrier shows as wrong numbers.
// Neither memory ordering nor the overlap of kernels is modelled.
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define __device__
#define __shared__ static

static struct {
    unsigned x, y, z;
} threadIdx, blockIdx, blockDim, gridDim;
extern "C" {
alignas(1024) __attribute__((visibility("hidden"))) unsigned char dynamic_shared[256 << 10];
}
static void enter(const void* args);
static int max_threads();

enum State { RUNNABLE, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };
struct Copy {
    void* to;
    const void* from;
    int group;
};
constexpr int STACK = 64 << 10;
constexpr int MAX_COPIES = 256;
static struct Fiber {
    void* stack_pointer;
    State state;
    // Where it waits for the block, if the vendor minds.
    unsigned barrier;
    int exchanges, group, copies;
    Copy pending[MAX_COPIES];
} fibers[1024];
static void* scheduler;
static const void* kernel_args;
static const char* fault;
// `turn` rises whenever a wave goes on.
static unsigned wave_size, turn;
#define SELF fibers[threadIdx.x]

__attribute__((naked, noipa)) static void switch_stack(void**, void*) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}
static void pause_at(State state) {
    SELF.state = state;
    switch_stack(&SELF.stack_pointer, scheduler);
}
static void start_fiber() {
    enter(kernel_args);
    pause_at(DONE);
}

// Runs a wave until none of its warps waits for an exchange.
static void run_wave(unsigned first) {
    unsigned end = first + wave_size < blockDim.x ? first + wave_size : blockDim.x;
    for (bool released = true, exchanging = true; exchanging && !fault; released = false) {
        exchanging = false;
        turn++;
        for (unsigned warp = first; warp < end; warp += 32) {
            int waiting = 0;
            for (threadIdx.x = warp; threadIdx.x < warp + 32; threadIdx.x++) {
                if (released ? SELF.state != DONE : SELF.state == AT_WARP_BARRIER)
                    switch_stack(&scheduler, SELF.stack_pointer);
                waiting += SELF.state == AT_WARP_BARRIER;
            }
            if (waiting % 32)
                fault = "only some lanes reached a warp-wide operation";
            exchanging |= waiting;
        }
    }
    for (unsigned i = first, barrier = 0; i < end; i++) {
        if (fibers[i].state != AT_BLOCK_BARRIER)
            continue;
        if (barrier && fibers[i].barrier != barrier)
            fault = "the lanes of a wave wait at different barriers";
        barrier = fibers[i].barrier;
    }
}

static void run_block(char* stacks) {
    for (unsigned i = 0; i < blockDim.x; i++) {
        // Staggered, so that the stacks' tops do not all share a cache set.
        void** top = (void**)(stacks + (i + 1) * (size_t)STACK - i % 64 * 320);
        top[-2] = (void*)start_fiber;
        fibers[i].stack_pointer = top - 8;
        fibers[i].state = RUNNABLE;
        fibers[i].exchanges = fibers[i].group = fibers[i].copies = 0;
    }
    for (bool waiting = true; waiting && !fault;) {
        waiting = false;
        for (unsigned first = 0; first < blockDim.x; first += wave_size)
            run_wave(first);
        for (unsigned i = 0; i < blockDim.x; i++)
            waiting |= fibers[i].state != DONE;
    }
}

// Returns what went wrong, or null.
extern "C" const char* launch(const unsigned* grid, unsigned threads, unsigned shared_bytes, const void* args,
                              unsigned wave) {
    constexpr unsigned GUARD = 4096;
    if (threads % 32 || !threads || (int)threads > max_threads())
        return "bad number of threads";
    if (!grid[0] || !grid[1] || !grid[2] || grid[1] > 65535 || grid[2] > 65535)
        return "bad grid";
    static char* stacks = (char*)aligned_alloc(64, 1024 * (size_t)STACK);
    gridDim = {grid[0], grid[1], grid[2]};
    blockDim = {threads, 1, 1};
    kernel_args = args;
    wave_size = wave;
    fault = nullptr;
    memset(dynamic_shared + shared_bytes, 0xff, GUARD);
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++) {
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++) {
            for (blockIdx.x = 0; blockIdx.x < gridDim.x && !fault; blockIdx.x++) {
                memset(dynamic_shared, 0xff, shared_bytes);
                run_block(stacks);
            }
        }
    }
    for (unsigned i = 0; i < GUARD; i++) {
        if (dynamic_shared[shared_bytes + i] != 0xff)
            fault = "wrote past the end of shared memory";
    }
    return fault;
}

static unsigned long long clock_nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}
