// A test of host-device coherence. Asks the host a question through the mailbox, as a layer would, and notes whether
// the answer came within the kernel.

// Far less than the two seconds after which Windows resets a card.
constexpr u64 TIMEOUT = 200000000;

KERNEL(mailbox_handshake, 32, 1, Mailbox) {
    pdl_begin();
    if (threadIdx.x)
        return;
    volatile u32* flag = args.flag;
    volatile u32* words = args.job;
    words[1] = words[0] + 1;
    __threadfence_system();
    *flag = FLAG_POSTED;
    __threadfence_system();
    u64 began = nanoseconds();
    while (*flag != FLAG_IDLE) {
        if (nanoseconds() - began > TIMEOUT)
            return;
    }
    __threadfence_system();
    words[3] = words[2] + 1;
}
