// The one kernel. Each block walks some lanes of a plan, a job at a time, and waits for no other
// block of its launch. `cargo xtask kernels` compiles it.

#include "platform.h"
#include "layout.h"
#include "block.h"
#include "links.h"
#include "dispatch.h"
#include "arithmetic.h"
#include "movement.h"

// How long a block waits for one lane before it tries its others.
constexpr u32 POLLS_PER_LANE = 4;

DEVICE u32 port_count() { return block.words[0] >> 32; }

// Positions live in GPU memory between launches, so a graph can be replayed.
DEVICE void enter(const Launch &launch) {
    const u32 thread = thread_index();
    ROLLED for (u32 i = thread; i < launch.stride; i += launch.threads) {
        *section_address(launch, i) = program_word(launch, block_index() * launch.stride + i);
    }
    if (thread == 0) {
        u64 seed = launch.seed_address ? 0 : launch.seed;
        ROLLED for (u32 i = 0; launch.seed_address && i < launch.element_bytes; i++) {
            seed |= (u64)((const u8 *)launch.seed_address)[i] << 8 * i;
        }
        block.seed = seed;
        // Earlier work on the stream has ended, so there is nothing to order this after.
        if (launch.flags & LAUNCH_EXPOSES) store_relaxed(launch.status + STATUS_STARTED, launch.ticket);
    }
    barrier();
    ROLLED for (u32 port = thread; port < port_count(); port += launch.threads) {
        const Pair saved = load_pair(Port{launch, port}.saved_position());
        block.positions[port] = saved.low;
        block.credits[port] = saved.high;
    }
    if (thread < (u32)block.words[0]) {
        const u32 phase = section_word(launch, SECTION_WORDS + port_count() * PORT_WORDS + thread);
        block.cursors[thread] = {phase, phase + PHASE_WORDS, 0};
    }
    barrier();
}

// Returns false, to every thread, if the communicator has failed.
DEVICE bool walk(const Launch &launch, Waiter &waiter) {
    const u32 thread = thread_index();
    const bool dispatches = thread < 2 * MAX_OPERANDS;
    u32 lanes = block.words[0], lane = 0, turn = 0;
    // A fence waits for the job's stores to arrive. So if the next job can start at once, the last
    // one is posted meanwhile.
    bool unposted = false;

    while (lanes || unposted) {
        Job &job = block.jobs[turn];
        bool blocked = waiter.failed || !lanes;
        if (dispatches && !blocked) {
            const u32 polls = unposted ? 1 : lanes > 1 ? POLLS_PER_LANE : ~0u;
            blocked = !prepare(Round(launch, block.cursors[lane]), job, waiter, polls);
        }
        blocked = barrier_any(blocked);
        if (unposted && thread == 0 && !waiter.failed) waiter.failed = !post(launch, block.jobs[turn ^ 1]);
        unposted = false;

        if (blocked) {
            if (barrier_any(waiter.failed)) return false;
        } else {
            if (dispatches) {
                const u32 side = thread / MAX_OPERANDS, index = thread % MAX_OPERANDS;
                if (job.posts[side].of[index]) block.positions[job.operands[side][index].port]++;
                waiter.end_wait(launch);
            }
            if (thread == 0) {
                job.ends_lane = !advance(launch, block.cursors[lane]);
                if (job.ends_lane) block.cursors[lane] = block.cursors[lanes - 1];
            }
            if (job.bytes && !move_data(launch, job)) return false;
            barrier();
            lanes -= job.ends_lane;
            unposted = needs_fence(job);
            if (!unposted && thread == 0 && !waiter.failed) post(launch, job);
            turn ^= 1;
        }
        lane = lane + 1 < lanes ? lane + 1 : 0;
    }
    return !barrier_any(waiter.failed);
}

DEVICE void leave(const Launch &launch, bool failed) {
    const u32 thread = thread_index();
    ROLLED for (u32 index = thread; index < port_count(); index += launch.threads) {
        const Port port = {launch, index};
        store_pair(port.saved_position(), block.positions[index], block.credits[index]);
        if (failed && port.lines() && port.shape() >> 63) store_relaxed(port.withdrawal(), 1);
    }
    if (failed) barrier();

    // Blocks count their arrivals below and their failures above. The atomics form a chain of releases
    // and acquires, so the last block follows all that the others wrote.
    bool last = false, spoils = false;
    if (thread == 0) {
        if (failed) {
            fetch_add(launch.state + STATE_FAILED, 1);
            // Pairs with the fence in a borrower's `post`.
            fence();
        }
        u64 arrived = tagged(failed, 1);
        if (launch.blocks > 1) arrived += fetch_add(launch.state + STATE_ARRIVED, arrived);
        last = (u32)arrived == launch.blocks;
        spoils = last && arrived >> 32;
        // The host raises this once it knows of the failure and no NIC touches the buffers any more.
        while (spoils && !load_acquire(launch.status + STATUS_ABORT)) {}
    }
    if (barrier_any(spoils)) {
        spoil_outputs(launch);
        barrier();
    }
    if (!last) return;

    if (launch.blocks > 1) store_relaxed(launch.state + STATE_ARRIVED, 0);
    store_relaxed(launch.state + STATE_LAUNCHES, block.launches + 1);
    // Pairs with the acquires in `Status`: the progress thread sees every post before it rests.
    const bool carried = launch.flags & LAUNCH_CARRIED;
    if (carried) fence();
    // The host may now reuse the program, since every block stored its copy before it arrived.
    if (launch.ticket) store_relaxed(launch.status + STATUS_FINISHED, launch.ticket);
    else if (carried) store_relaxed(launch.status + STATUS_REPLAYED, fetch_add(launch.state + STATE_REPLAYED, 1) + 1);
}

KERNEL(CONTROL_THREADS + MAX_WORKERS) void ccl_walk(BY_VALUE Launch argument) {
    const Launch &launch = ARGUMENT(argument);
    static_assert(MAX_LANES <= 2 * CONTROL_THREADS, "the smallest block has a thread per lane");
    Pair state = {0, 0};
    if (thread_index() < 2 * MAX_OPERANDS) state = load_pair(launch.state + STATE_FAILED);
    enter(launch);
    if (thread_index() == 0) block.launches = state.high;
    // After a failure the links are out of step, so no later launch may use them.
    Waiter waiter = {state.high << 24, 0, state.low != 0};
    const bool failed = !walk(launch, waiter);
    waiter.end_wait(launch);
    leave(launch, failed);
}
