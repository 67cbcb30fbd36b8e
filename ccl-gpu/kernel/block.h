// What the threads of a block share.

// A block copies the head of its section to shared memory, and the rest to GPU memory.
constexpr u32 CACHED_WORDS = 768;

// How an operand meets the loops over whole, aligned packs. An unused operand is 0.
enum Form : u8 {
    IN_PLACE = 1,
    // It is misaligned or ends within a pack, so it passes through a staging area.
    SHIFTED = 2,
    // It travels in tagged lines, and passes through a staging area.
    LINES = 4,
};

// What a link needs once a step's data has moved. An operand that needs nothing is 0.
enum Post : u8 {
    RELAXED = 1,
    RELEASED = 2,
    // Released, if the peer has not withdrawn the memory that it lent.
    BORROWED = 4,
};

// A byte for each source or target, which can be tested all at once.
union Flags {
    u8 of[MAX_OPERANDS];
    u64 all;

    DEVICE bool any(u32 mask) const { return all & 0x0101010101010101ull * mask; }
};

struct Operand {
    u64 memory;
    // Where the loops over packs find it: `memory`, a staging area, or 0 if they must not touch it.
    u64 packs;
    u64 post_address, post_value;
    u16 port;
    short exponent;
    u32 tag;
};

constexpr u32 SOURCES = 0, TARGETS = 1;

// One round of one step, with every address worked out.
struct Job {
    Operand operands[2][MAX_OPERANDS];
    Flags forms[2], posts[2];
    u32 bytes, sources, targets, flags;
    u32 ends_lane;
};

struct Cursor {
    u32 phase, step;
    u64 start;
};

struct Block {
    alignas(16) u8 staging[MAX_OPERANDS][SMALL_BYTES];
    u64 words[CACHED_WORDS];
    // Per port: how many messages have passed, and the low bits of the last consumed count seen.
    u64 positions[MAX_PORTS];
    u32 credits[MAX_PORTS];
    // Those of the unfinished lanes come first.
    Cursor cursors[MAX_LANES];
    // One job is posted while the next one runs.
    Job jobs[2];
    u64 seed, launches;
};

SHARED Block block;

DEVICE u64 program_word(const Launch &launch, u32 index) {
    return launch.program ? ((const u64 *)launch.program)[index] : launch.words[index];
}

DEVICE u64 *section_address(const Launch &launch, u32 index) {
    return (index < CACHED_WORDS ? block.words : (u64 *)launch.mirror + block_index() * launch.stride) + index;
}

DEVICE u64 section_word(const Launch &launch, u32 index) {
    static_assert(INLINE_WORDS <= CACHED_WORDS, "an inline program is cached whole");
    return *section_address(launch, index);
}

// A thread that moves data.
struct Worker {
    u32 index, count;
};
