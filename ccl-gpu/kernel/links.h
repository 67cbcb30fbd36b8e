// The kernel's end of a link: waiting for a message or for room, and saying that it is done.
//
// A link to the network is ccl-core's `Ring`, whose other side is the progress thread. A link between
// GPUs has the same slots, but tags the words of its headers, and has lines for small messages.
//
// The ordering, in the terms of the PTX memory model. A barrier synchronises the threads of a block,
// and causality order is transitive, so one thread can release or acquire for all of them:
//
//   data    workers write the slot -> barrier -> `post`: fence, relaxed store of the stamp (a release
//           pattern) -> `has_message`: acquire load -> barrier -> workers read the slot.
//   credit  workers read the slot -> barrier -> `post`: fence, relaxed store of the count
//           -> `has_room`: acquire load -> barrier -> workers overwrite the slot.
//
// All of it has system scope, so it is morally strong with other GPUs and with the CPU. Thread 0 makes
// every post, so a later unfenced count continues the release pattern of an earlier fenced one.
//
// Small messages between GPUs use no fence. Every word of their headers and lines is an atomic access
// that carries the message's tag, so none can be mistaken for an older one. Their credit is stored
// only after the loops that read those words have seen the tag and ended.

// A spin reads the host's abort flag, which is a trip across PCIe, once in this many polls.
constexpr u32 SPINS_PER_CHECK = 256;
// A tag is 32 bits of a message's number. Each slot's unused lines get a fresh tag once in this many
// messages, so that none is old enough for its tag to come round again.
constexpr u32 REFRESH_PERIOD = 1024;

// Byte offsets in a header. The first four are those of ccl-core's `Ring`.
constexpr u32 HEADER_LENGTH = 8, HEADER_SIGNATURE = 16, HEADER_LOAN = 32, HEADER_LANDING = 48;
constexpr u32 HEADER_TAGGED_SIGNATURE = 64;
constexpr u32 LENT = 1, LANDED = 2, HAS_LANDING = 4;
// Between GPUs, the stamp is the tag over the length and this bit.
constexpr u32 STAMP_LENT = 1u << 31;

DEVICE u64 tagged(u32 tag, u32 data) { return (u64)tag << 32 | data; }

// The flags guard no data, so relaxed loads suffice.
DEVICE bool has_failed(const Launch &launch) {
    return load_relaxed(launch.status + STATUS_ABORT) | load_relaxed(launch.state + STATE_FAILED);
}

struct Label {
    Pair signature;
    u32 bytes, form;
};

// Only the first failure is reported: later ones follow from it.
DEVICE void report_fault(const Launch &launch, u32 cause, u32 peer, Label ours, Label theirs) {
    if (fetch_add(launch.state + STATE_FAILED, 1)) return;
    const u64 fault = launch.status + STATUS_FAULT;
    store_relaxed(fault + 8, tagged(theirs.bytes, ours.bytes));
    store_pair(fault + 16, ours.signature.low, ours.signature.high);
    store_pair(fault + 32, theirs.signature.low, theirs.signature.high);
    // Pairs with the acquire in the host's `Status::fault`.
    fence();
    store_relaxed(fault, tagged(peer, cause));
}

// One direction of a link.
struct Port {
    const Launch &launch;
    u32 index;

    DEVICE u64 word(u32 field) const { return section_word(launch, SECTION_WORDS + index * PORT_WORDS + field); }
    DEVICE u64 headers() const { return word(0); }
    DEVICE u64 payload() const { return word(1); }
    DEVICE u64 counter() const { return word(2); }
    DEVICE u64 saved_position() const { return word(3); }
    DEVICE u64 lines() const { return word(4); }
    DEVICE u64 shape() const { return word(5); }
    DEVICE u32 peer() const { return (u16)(shape() >> 32); }
    // Between GPUs: set by a sender that has failed, and may change the memory that it lent.
    DEVICE u64 withdrawal() const { return headers() - HEADER_BYTES; }
};

// The next message of a port.
struct Message {
    u64 number, header, payload, lines, counter;
    u32 slots, tag, peer;

    DEVICE explicit Message(Port port) {
        const u64 shape = port.shape(), first_lines = port.lines();
        number = block.positions[port.index];
        tag = number + 1;
        peer = (u16)(shape >> 32);
        slots = shape >> 48 & 0x7fff;
        const u32 slot = number & (slots - 1);
        header = port.headers() + slot * HEADER_BYTES;
        payload = port.payload() + (u64)slot * (u32)shape;
        lines = first_lines ? first_lines + slot * 2 * SMALL_BYTES : 0;
        counter = port.counter();
    }

    // Whether fewer than `limit` messages are unconsumed. A remembered count was acquired by this
    // block, or by a kernel that ended before this one began.
    DEVICE bool has_room(u32 &credit, u32 limit) const {
        if ((u32)number - credit >= limit) credit = load_acquire(counter);
        return (u32)number - credit < limit;
    }

    DEVICE bool has_message(Label &label) const {
        if (!lines) {
            if (load_acquire(header) != number + 1) return false;
            const u64 length = load_relaxed(header + HEADER_LENGTH);
            label = {load_pair(header + HEADER_SIGNATURE), (u32)length, (u32)(length >> 32) & LANDED};
            return true;
        }
        const Pair a = load_pair(header + HEADER_TAGGED_SIGNATURE), b = load_pair(header + HEADER_TAGGED_SIGNATURE + 16);
        const u64 stamp = load_acquire(header), expected = tagged(tag, 0);
        label = {{tagged(a.high, a.low), tagged(b.high, b.low)}, (u32)stamp & ~STAMP_LENT, stamp & STAMP_LENT ? LENT : 0};
        return ((stamp ^ expected) | (a.low ^ expected) | (a.high ^ expected) | (b.low ^ expected) | (b.high ^ expected)) >> 32 == 0;
    }

    // Writes all of the header but the stamp, which it returns. Doing so twice is harmless.
    DEVICE u64 write_header(Label label) const {
        const Pair signature = label.signature;
        if (!lines) {
            store_relaxed(header + HEADER_LENGTH, tagged(label.form, label.bytes));
            store_pair(header + HEADER_SIGNATURE, signature.low, signature.high);
            return number + 1;
        }
        store_pair(header + HEADER_TAGGED_SIGNATURE, tagged(tag, signature.low), tagged(tag, signature.low >> 32));
        store_pair(header + HEADER_TAGGED_SIGNATURE + 16, tagged(tag, signature.high), tagged(tag, signature.high >> 32));
        if (number >= REFRESH_PERIOD && number % REFRESH_PERIOD < slots) {
            const u32 used = label.bytes <= SMALL_BYTES ? (label.bytes + 7) / 8 : 0;
            ROLLED for (u32 line = used; line < SMALL_BYTES / 8; line++) store_pair(lines + line * 16, tagged(tag, 0), tagged(tag, 0));
        }
        return tagged(tag, label.bytes | (label.form & LENT ? STAMP_LENT : 0));
    }
};

DEVICE bool needs_fence(const Job &job) {
    return job.posts[SOURCES].any(RELEASED | BORROWED) || job.posts[TARGETS].any(RELEASED);
}

// Publishes what a finished job sent, and gives back the slots that it read. Returns false, having
// done neither, if what it read from a peer's own memory may have changed.
DEVICE bool post(const Launch &launch, const Job &job) {
    if (needs_fence(job)) fence();
    // The peer sets the word, fences, and only then changes its memory. Had we read a change, that
    // fence would synchronise with the one above, and we would see the word.
    ROLLED for (u32 s = 0; job.posts[SOURCES].any(BORROWED) && s < job.sources; s++) {
        const Port port = {launch, job.operands[SOURCES][s].port};
        if (job.posts[SOURCES].of[s] == BORROWED && load_relaxed(port.withdrawal())) {
            report_fault(launch, FAULT_WITHDRAWN, port.peer(), {}, {});
            return false;
        }
    }
    ROLLED for (u32 i = 0; i < job.targets + job.sources; i++) {
        const u32 side = i < job.targets ? TARGETS : SOURCES, index = i < job.targets ? i : i - job.targets;
        const Operand &operand = job.operands[side][index];
        if (job.posts[side].of[index]) store_relaxed(operand.post_address, operand.post_value);
    }
    return true;
}
