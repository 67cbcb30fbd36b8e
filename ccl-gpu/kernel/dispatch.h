// Turns the next round of a lane into a job. Each operand has a control thread of its own.

// Where an operand is staged: small ones in shared memory, and others in the block's bounce buffer.
// The result of a reduction replaces the first of them.
DEVICE u64 staging_area(u32 bytes, u32 source, u32 bounce_index) {
    if (bytes <= SMALL_BYTES) return (u64)block.staging[source];
    return block.words[1] + bounce_index * ((bytes + 15) / 16 * 16);
}

// What a control thread remembers between attempts.
struct Waiter {
    // Tells one wait from the next: it counts launches above, and jobs below.
    u64 episode;
    u32 spins;
    bool failed;

    DEVICE u64 record(const Launch &launch) const { return launch.status + STATUS_WAITS + block_index() * WAIT_BYTES; }

    // Tells the host's watchdog, which only reads the record once it has stood for a while.
    DEVICE void spin(const Launch &launch, u32 peer, Pair signature) {
        if (++spins % SPINS_PER_CHECK) return;
        spins = SPINS_PER_CHECK;
        store_pair(record(launch) + 16, signature.low, signature.high);
        store_relaxed(record(launch), episode << 16 | (peer + 1));
        failed = has_failed(launch);
    }

    DEVICE void end_wait(const Launch &launch) {
        if (spins >= SPINS_PER_CHECK) store_relaxed(record(launch), 0);
        spins = 0;
        episode++;
    }
};

// One round of a step, as its words describe it.
struct Round {
    const Launch &launch;
    Cursor cursor;
    u32 shape, bytes;

    DEVICE Round(const Launch &launch, Cursor cursor) : launch(launch), cursor(cursor) {
        shape = section_word(launch, cursor.step + 1);
        bytes = lesser(section_word(launch, cursor.step) - cursor.start, (u64)(u32)section_word(launch, cursor.phase));
    }

    DEVICE u32 sources() const { return shape & 15; }
    DEVICE u32 targets() const { return shape >> 4 & 15; }

    DEVICE u32 operand(u32 index) const {
        return cursor.step + STEP_WORDS + index * (shape & STEP_DIRECT ? DIRECT_OPERAND_WORDS : 1);
    }

    DEVICE Pair signature() const {
        return {section_word(launch, cursor.phase + 1) | launch.sequence, section_word(launch, cursor.step + 2)};
    }

    DEVICE u64 local_address(u64 word) const {
        const u32 kind = word & 7;
        if (kind > KIND_OUTPUT) return word >> 12;
        return (kind == KIND_INPUT ? launch.input : launch.output) + (word >> 12) + cursor.start;
    }
};

// An operand, once its link is ready.
struct Resolved {
    u64 memory;
    u32 form, post;
};

DEVICE u32 form_of(u64 address, u32 bytes) { return (address | bytes) % 16 ? SHIFTED : IN_PLACE; }

DEVICE Resolved in_slot(const Message &message, u32 bytes) {
    if (message.lines && bytes <= SMALL_BYTES) return {message.lines, LINES, RELAXED};
    return {message.payload, IN_PLACE, RELEASED};
}

DEVICE Resolved receive(const Round &round, const Message &message, Label label, Operand &operand) {
    operand.post_address = message.counter;
    operand.post_value = message.number + 1;
    if (label.form == LENT) {
        const Pair loan = load_pair(message.header + HEADER_LOAN);
        return {loan.low + loan.high, IN_PLACE, BORROWED};
    }
    if (label.form == LANDED) {
        // The receiver only stores such a message, and the step's words say where.
        const u64 landing = section_word(round.launch, round.operand(0) + 3) - 1;
        const u64 address = round.launch.output + landing + round.cursor.start;
        return {address, form_of(address, round.bytes), RELEASED};
    }
    return in_slot(message, round.bytes);
}

DEVICE Resolved send(const Round &round, const Message &message, u32 words, Operand &operand) {
    Label label = {round.signature(), round.bytes, 0};
    Resolved resolved = in_slot(message, round.bytes);
    if (round.shape & STEP_DIRECT) {
        const u64 key = section_word(round.launch, words + 1), landing = section_word(round.launch, words + 3);
        const u64 offset = section_word(round.launch, words + 2) + round.cursor.start;
        // A peer GPU reads a loan in whole packs.
        if (key && round.bytes > SMALL_BYTES && (!message.lines || form_of(offset, round.bytes) == IN_PLACE)) {
            store_pair(message.header + HEADER_LOAN, key - 1, offset);
            label.form = LENT;
            resolved = {0, 0, RELEASED};
        }
        if (landing) {
            store_relaxed(message.header + HEADER_LANDING, landing - 1 + round.cursor.start);
            label.form |= HAS_LANDING;
        }
    }
    operand.post_address = message.header;
    operand.post_value = message.write_header(label);
    return resolved;
}

// Fills in this thread's part of the job. Returns false if its link is not ready within `polls`.
DEVICE bool prepare(const Round &round, Job &job, Waiter &waiter, u32 polls) {
    const Launch &launch = round.launch;
    const u32 side = thread_index() / MAX_OPERANDS, index = thread_index() % MAX_OPERANDS;
    if (thread_index() == 0) {
        job.bytes = round.bytes;
        job.sources = round.sources();
        job.targets = round.targets();
        job.flags = round.shape;
    }
    job.forms[side].of[index] = job.posts[side].of[index] = 0;
    if (index >= (side == SOURCES ? round.sources() : round.targets())) return true;

    const u32 words = round.operand(side == SOURCES ? index : round.sources() + index);
    const u64 word = section_word(launch, words);
    Operand &operand = job.operands[side][index];
    Resolved resolved;
    if ((word & 7) == KIND_LINK) {
        const u32 port = word >> 12;
        const Message message({launch, port});
        const Label ours = {round.signature(), round.bytes, 0};
        const bool drains = round.shape & STEP_DRAINS;
        Label theirs = ours;
        while (!(side == SOURCES ? message.has_message(theirs) : message.has_room(block.credits[port], drains ? 1 : message.slots))) {
            waiter.spin(launch, message.peer, ours.signature);
            if (waiter.failed || --polls == 0) return false;
        }
        if (drains) return true;
        const bool strays = theirs.form == LANDED && !(round.shape & STEP_DIRECT && section_word(launch, words + 3));
        if (theirs.signature.low != ours.signature.low || theirs.signature.high != ours.signature.high || theirs.bytes != ours.bytes || strays) {
            report_fault(launch, FAULT_MISMATCH, message.peer, ours, theirs);
            waiter.failed = true;
            return false;
        }
        operand.port = port;
        operand.tag = message.tag;
        resolved = side == SOURCES ? receive(round, message, theirs, operand) : send(round, message, words, operand);
    } else {
        const u64 address = round.local_address(word);
        resolved = {address, (word & 7) == KIND_ACCUMULATOR ? IN_PLACE : form_of(address, round.bytes), 0};
    }

    operand.memory = resolved.memory;
    operand.exponent = (int)(word >> 6 & 31) - 16;
    if (resolved.form == IN_PLACE) operand.packs = resolved.memory;
    else if (side == SOURCES) operand.packs = staging_area(round.bytes, index, word >> 3 & 7);
    else operand.packs = round.shape & STEP_COPIES ? 0 : staging_area(round.bytes, 0, 0);
    job.forms[side].of[index] = resolved.form;
    job.posts[side].of[index] = resolved.post;
    return true;
}

// Moves to the next round with work, as ccl-core's `Cursor` does. Returns false at the lane's end.
DEVICE bool advance(const Launch &launch, Cursor &shared) {
    Cursor cursor = shared;
    const u64 phase = section_word(launch, cursor.phase);
    const u32 end = phase >> 32;
    bool wrapped = false;
    do {
        const Round round(launch, cursor);
        cursor.step = round.operand(round.sources() + round.targets());
        if (cursor.step != end) continue;
        if (wrapped) {
            shared = {end, end + PHASE_WORDS, 0};
            return section_word(launch, end) != 0;
        }
        cursor = {cursor.phase, cursor.phase + PHASE_WORDS, cursor.start + (u32)phase};
        wrapped = true;
    } while (cursor.start != 0 && section_word(launch, cursor.step) <= cursor.start);
    shared = cursor;
    return true;
}
