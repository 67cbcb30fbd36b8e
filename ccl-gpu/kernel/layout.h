// What the host and the kernel share. src/layout.rs mirrors it, and a test compares the constants.

// The first threads of a block wait, publish and keep count, and the rest move data. 64 is a whole
// wavefront on every GPU, so neither kind holds the other up.
constexpr u32 CONTROL_THREADS = 64;
// A block of 512 threads leaves each 128 registers.
constexpr u32 MAX_WORKERS = 448;
constexpr u32 MAX_BLOCKS = 256;
constexpr u32 MAX_OPERANDS = 8;
// Per block.
constexpr u32 MAX_LANES = 128;
constexpr u32 MAX_PORTS = 512;
// A program of this many words travels in the launch's arguments.
constexpr u32 INLINE_WORDS = 256;

// Between GPUs, a message of at most this many bytes travels in tagged lines and needs no fence.
constexpr u32 SMALL_BYTES = 4096;
// The distance between a ring's headers, as in ccl-core's `Ring`.
constexpr u32 HEADER_BYTES = 128;

// A program has one section per block, each of `stride` words, and then the ranges to spoil:
//
//   section  lanes | ports << 32, bounce buffer, each port, the index of each lane, each lane
//   port     headers, slots, consumed counter, saved position, lines or 0,
//            slot bytes | peer << 32 | slots << 48 | outgoing << 63
//   lane     each phase, 0
//   phase    slice | index of the next phase << 32, first word of the signature, each step
//   step     bytes, sources | targets << 4 | flags, count in the signature, each operand
//   operand  kind | bounce index << 3 | (scale's exponent + 16) << 6 | offset or port << 12,
//            and in a DIRECT step: key + 1 or 0, offset from the key, landing offset + 1 or 0
//   range    offset from the output, bytes
constexpr u32 SECTION_WORDS = 2;
constexpr u32 PORT_WORDS = 6;
constexpr u32 PHASE_WORDS = 2;
constexpr u32 STEP_WORDS = 3;
constexpr u32 DIRECT_OPERAND_WORDS = 4;

constexpr u32 STEP_COPIES = 256;
constexpr u32 STEP_DIVIDES = 512;
constexpr u32 STEP_WIDE_SOURCE = 1024;
constexpr u32 STEP_WIDE_TARGET = 2048;
constexpr u32 STEP_DIRECT = 4096;
// Sends nothing, but waits until all that its targets sent has been consumed.
constexpr u32 STEP_DRAINS = 8192;

constexpr u32 KIND_INPUT = 0;
constexpr u32 KIND_OUTPUT = 1;
constexpr u32 KIND_SCRATCH = 2;
constexpr u32 KIND_ACCUMULATOR = 3;
constexpr u32 KIND_LINK = 4;

constexpr u32 FAMILY_INT8 = 0;
constexpr u32 FAMILY_INT32 = 1;
constexpr u32 FAMILY_INT64 = 2;
constexpr u32 FAMILY_F16 = 3;
constexpr u32 FAMILY_BF16 = 4;
constexpr u32 FAMILY_F32 = 5;
constexpr u32 FAMILY_F64 = 6;
constexpr u32 FAMILY_E4M3 = 7;
constexpr u32 FAMILY_E5M2 = 8;
constexpr u32 FAMILY_SIGNED_MEAN = 9;
constexpr u32 FAMILY_UNSIGNED_MEAN = 10;

// A minimum is the maximum of flipped values, and a mean is a sum of scaled ones.
constexpr u32 FOLD_ADD = 0;
constexpr u32 FOLD_MULTIPLY = 1;
constexpr u32 FOLD_GREATER = 2;

// The launch uses links that the progress thread carries.
constexpr u32 LAUNCH_CARRIED = 1;
// The progress thread waits for this launch to start, to expose its output.
constexpr u32 LAUNCH_EXPOSES = 2;

struct Launch {
    // Joins the first word of every signature.
    u64 sequence;
    u64 input, output;
    // Where the program lies, or 0 if it is in `words`.
    u64 program;
    // GPU memory with room for a copy of the program.
    u64 mirror;
    u64 state, status;
    // Numbers the launches that are not part of a graph, from 1.
    u64 ticket;
    // The bits of the element from which a fold starts, unless `seed_address` says where it lies.
    u64 seed, seed_address;
    // Each element is XORed with this before and after a fold. For floats, the sign bit of an f64.
    u64 flip;
    double divisor, reciprocal;
    u32 blocks, threads, stride, spoiled_ranges;
    u32 family, fold, element_bytes, ranks;
    u32 flags, unused;
    u64 words[INLINE_WORDS];
};
static_assert(sizeof(Launch) == 2192, "as in layout.rs");

// Byte offsets in a communicator's state, in GPU memory.
constexpr u32 STATE_FAILED = 0;
constexpr u32 STATE_LAUNCHES = 8;
constexpr u32 STATE_ARRIVED = 16;
constexpr u32 STATE_REPLAYED = 24;

// Byte offsets in a communicator's status, in pinned host memory. The host writes only the first.
constexpr u32 STATUS_ABORT = 0;
// Tickets.
constexpr u32 STATUS_STARTED = 128;
constexpr u32 STATUS_FINISHED = 136;
// How many carried launches have finished as part of a graph.
constexpr u32 STATUS_REPLAYED = 144;
// cause | peer << 32, our bytes | theirs << 32, our signature, theirs.
constexpr u32 STATUS_FAULT = 256;
// Per block: (peer + 1) | episode << 16, or 0; a spare word; the signature.
constexpr u32 STATUS_WAITS = 384;
constexpr u32 WAIT_BYTES = 32;

constexpr u32 FAULT_MISMATCH = 1;
constexpr u32 FAULT_WITHDRAWN = 2;
