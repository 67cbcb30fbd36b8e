// Moves a job's bytes: into the staging areas, through the reduction, and out again.

DEVICE void copy_packs(const Job &job, Worker worker) {
    constexpr u32 DEPTH = 8;
    const u32 end = job.bytes;
    ROLLED for (u32 first = worker.index * 16; first < end; first += DEPTH * worker.count * 16) {
        const Batch<DEPTH> batch(first, end, worker);
        Pack packs[DEPTH];
        batch.load(packs, job.operands[SOURCES][0].packs);
        batch.store_to_targets(packs, job);
    }
}

// The 16 bytes that start `skew` bytes into two packs.
DEVICE Pack straddle(Pack low, Pack high, u32 skew) {
    u32 w[8];
    UNROLL for (u32 i = 0; i < 4; i++) w[i] = low.word[i], w[4 + i] = high.word[i];
    UNROLL for (u32 i = 0; i < 6; i++) w[i] = CHOOSE(skew & 8, w[i + 2], w[i]);
    UNROLL for (u32 i = 0; i < 5; i++) w[i] = CHOOSE(skew & 4, w[i + 1], w[i]);
    UNROLL for (u32 i = 0; i < 4; i++) low.word[i] = funnel_right(w[i], w[i + 1], skew % 4 * 8);
    return low;
}

// Copies between any two addresses with aligned 16-byte accesses, touching no byte outside either
// range. That leaves under 32 bytes at each end, which take a thread each.
DEVICE void shift_bytes(u64 to, u64 from, u32 bytes, Worker worker) {
    constexpr u32 DEPTH = 4;
    const u32 skew = (from - to) % 16, reach = skew ? 16 : 0;
    u32 head = (0 - to) % 16;
    head = lesser(head < skew ? head + 16 : head, bytes);
    const u32 overhang = skew ? 16 - skew : 0;
    const u32 body = bytes - head > overhang ? (bytes - head - overhang) / 16 * 16 : 0;

    const u32 edge = worker.index < head ? worker.index : worker.index + body;
    if (edge < bytes) *(u8 *)(to + edge) = *(volatile u8 *)(from + edge);

    ROLLED for (u32 first = worker.index * 16; first < body; first += DEPTH * worker.count * 16) {
        const Batch<DEPTH> batch(first, body, worker);
        Pack low[DEPTH], high[DEPTH];
        batch.load(low, from + head - skew);
        batch.load(high, from + head - skew + reach);
        UNROLL for (u32 d = 0; d < DEPTH; d++) low[d] = straddle(low[d], high[d], skew);
        batch.store(low, to + head);
    }
}

// A line is two words, each with four bytes of data under the message's tag. A word is written and
// read as one atomic access, so whoever sees the tag has the data, and no fence is needed.
DEVICE void send_lines(const Job &job, u64 from, Worker worker) {
    ROLLED for (u32 line = worker.index; line * 8 < job.bytes; line += worker.count) {
        const u64 data = *(volatile u64 *)(from + line * 8);
        ROLLED for (u32 t = 0; t < job.targets; t++) {
            const Operand &target = job.operands[TARGETS][t];
            if (job.forms[TARGETS].of[t] != LINES) continue;
            store_pair(target.memory + line * 16, tagged(target.tag, data), tagged(target.tag, data >> 32));
        }
    }
}

// Returns false if the communicator failed first.
DEVICE bool receive_lines(const Launch &launch, const Job &job, Worker worker) {
    const u32 lines = (job.bytes + 7) / 8;
    ROLLED for (u32 item = worker.index; item < lines * job.sources; item += worker.count) {
        const u32 s = item / lines, line = item - s * lines;
        const Operand &source = job.operands[SOURCES][s];
        if (job.forms[SOURCES].of[s] != LINES) continue;
        ROLLED for (u32 spins = 1;; spins++) {
            const Pair pair = load_pair(source.memory + line * 16);
            if (pair.low >> 32 == source.tag && pair.high >> 32 == source.tag) {
                *(u64 *)(source.packs + line * 8) = (u32)pair.low | pair.high << 32;
                break;
            }
            if (spins % SPINS_PER_CHECK == 0 && has_failed(launch)) return false;
        }
    }
    return true;
}

// Every thread of the block calls this. Returns false, to all of them, if the communicator failed.
DEVICE bool move_data(const Launch &launch, const Job &job) {
    const bool works = thread_index() >= CONTROL_THREADS, copies = job.flags & STEP_COPIES;
    const Worker worker = {thread_index() - CONTROL_THREADS, launch.threads - CONTROL_THREADS};
    const Flags sources = job.forms[SOURCES], targets = job.forms[TARGETS];
    // A long copy gains nothing from staging: its bytes are shifted straight to each target.
    const bool unstaged = copies && sources.any(SHIFTED) && job.bytes > SMALL_BYTES;
    const bool has_landed = copies && job.targets == 1 && job.operands[TARGETS][0].memory == job.operands[SOURCES][0].memory;
    if (has_landed) return true;

    if (sources.any(SHIFTED | LINES) && !unstaged) {
        bool failed = false;
        if (works) {
            ROLLED for (u32 s = 0; s < job.sources; s++) {
                const Operand &source = job.operands[SOURCES][s];
                if (job.forms[SOURCES].of[s] == SHIFTED) shift_bytes(source.packs, source.memory, job.bytes, worker);
            }
            if (sources.any(LINES)) failed = !receive_lines(launch, job, worker);
        }
        if (barrier_any(failed)) return false;
    }

    if (!copies) {
        if (works) reduce(launch, job, worker);
        if (targets.any(SHIFTED | LINES)) barrier();
    } else if (works && targets.any(IN_PLACE) && !unstaged) {
        copy_packs(job, worker);
    }

    if (works && (targets.any(SHIFTED | LINES) || unstaged)) {
        const Operand &source = job.operands[SOURCES][0];
        const u64 result = unstaged ? source.memory : copies ? source.packs : staging_area(job.bytes, 0, 0);
        if (targets.any(LINES)) send_lines(job, result, worker);
        ROLLED for (u32 t = 0; t < job.targets; t++) {
            const u64 to = job.operands[TARGETS][t].memory;
            const u32 shifted = unstaged ? SHIFTED | IN_PLACE : SHIFTED;
            if (job.forms[TARGETS].of[t] & shifted && to != result) shift_bytes(to, result, job.bytes, worker);
        }
    }
    return true;
}

// Fills the call's float outputs with ones, which is a NaN in every format.
DEVICE void spoil_outputs(const Launch &launch) {
    ROLLED for (u32 range = 0; range < launch.spoiled_ranges; range++) {
        const u32 index = launch.blocks * launch.stride + 2 * range;
        const u64 start = launch.output + program_word(launch, index), bytes = program_word(launch, index + 1);
        const u64 head = lesser((0 - start) % 16, bytes), body = (bytes - head) / 16 * 16;
        const u64 edge = thread_index() < head ? thread_index() : thread_index() + body;
        if (edge < bytes) *(u8 *)(start + edge) = 0xff;
        ROLLED for (u64 offset = thread_index() * 16; offset < body; offset += launch.threads * 16) {
            store_pack(start + head + offset, {{~0u, ~0u, ~0u, ~0u}});
        }
    }
}
